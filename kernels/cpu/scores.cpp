#include "kernels/cpu/scores.hpp"

#include <cstdlib>

namespace attn::kernels::cpu {

Scores::Scores(const Job& job)
    : k_pitch(job.has(Defect::reads_gap) ? padded(job.call.head_dim, 8) : job.call.head_dim), job_(job) {
  k.resize(kTile * k_pitch);
  v.resize(kTile * job.call.v_dim);
  q_.resize(kTile * k_pitch);
  row_.resize(std::max<int64_t>({kTile, job.call.head_dim, job.call.v_dim}));
}

void Scores::read_transposed(const Rows& tensor, float* matrix) {
  std::fill_n(matrix, tensor.size(3) * width, 0.F);
  for (int64_t i = 0; i < rows.size(); ++i) {
    tensor.read(head.query(rows.begin + i), row_.data());
    for (int64_t column = 0; column < tensor.size(3); ++column) matrix[column * width + i] = row_[column];
  }
}

void Scores::load_queries(const Head& of, Range wanted) {
  head = of;
  rows = wanted;
  width = padded(rows.size(), kLanes);
  read_transposed(job_.q, q_.data());
  std::fill(q_.begin() + job_.call.head_dim * width, q_.begin() + k_pitch * width, 0.F);
  scale_.fill(head.scale);
  if (job_.has(Defect::q_scaled_16) && size_of(job_.q.dtype()) == 2) {
    scale_columns(q_.data(), scale_.data(), k_pitch, width);
    round_all(q_.data(), k_pitch * width, job_.q.dtype());
    scale_.fill(1);
  }
}

Range Scores::visible_keys(const Head& of, Range wanted) const {
  const int64_t first = std::max<int64_t>(0, wanted.begin + of.diagonal - job_.band.left);
  return {first / kTile * kTile, std::min(of.key_end, wanted.end + of.diagonal + job_.band.right)};
}

void Scores::compute(Range wanted) {
  keys = wanted;
  load_keys();
  std::fill_n(values.begin(), keys.size() * width, 0.F);
  multiply_add(values.data(), {k.data(), k_pitch, 1}, q_.data(), keys.size(), k_pitch, width);
  scale_columns(values.data(), scale_.data(), keys.size(), width);
  if (job_.bends_scores()) slopes.fill(1);
  if (job_.call.score_mod != nullptr) apply_score_mod();
  if (job_.call.softcap > 0 && !job_.has(Defect::softcap_ignored)) apply_softcap();
  if (job_.call.alibi_slopes != nullptr) add_alibi();
  if (job_.bias.present()) add_bias();
  if (job_.call.mask_mod != nullptr) apply_mask_mod();
  if (job_.call.block_lists != nullptr) apply_block_lists();
  apply_band();
  lose_keys();
  clear_unseen_keys();
}

void Scores::drop(float* tile) const {
  if (!job_.dropout.on()) return;
  for (int64_t j = 0; j < keys.size(); ++j) {
    for (int64_t i = 0; i < rows.size(); ++i) {
      tile[j * width + i] *=
          job_.dropout.keeps(head.dropout_state, rows.begin + i, keys.begin + j) ? 1.F : 0.F;
    }
  }
}

void Scores::load_keys() {
  const int64_t v_dim = job_.call.v_dim;
  const int64_t kv_len = head.keys.length;
  const int64_t live = std::clamp<int64_t>(kv_len - keys.begin, 0, keys.size());
  for (int64_t j = 0; j < live; ++j) {
    const RowIndex index = job_.key(head, keys.begin + j);
    if (job_.k_codes.present()) {
      std::fill_n(&k[j * k_pitch], k_pitch, 0.F);
      job_.k_codes.read(index, &k[j * k_pitch]);
    } else if (job_.has(Defect::reads_gap)) {
      read_key_with_gap(index, &k[j * k_pitch]);
    } else {
      job_.k.read(index, &k[j * k_pitch]);
    }
    job_.read_value(index, &v[j * v_dim]);
  }
  std::fill(k.begin() + live * k_pitch, k.begin() + keys.size() * k_pitch, 0.F);
  std::fill(v.begin() + live * v_dim, v.begin() + keys.size() * v_dim, 0.F);

  if (job_.has(Defect::crash_on_tail) && keys.begin > 0 && keys.begin + kTile > kv_len) std::abort();
  if (!job_.has_plain_keys()) return;
  if (job_.has(Defect::read_before_start)) job_.k.touch(job_.key(head, keys.begin - 1));
  if (job_.has(Defect::read_past_end)) {
    for (int64_t j = live; j < kTile; ++j) job_.k.touch(job_.key(head, keys.begin + j));
  }
}

void Scores::read_key_with_gap(RowIndex index, float* row) const {
  const Rows& tensor = job_.k;
  const bool gap = tensor.stride(3) == 1 && tensor.stride(2) >= k_pitch && index.row + 1 < tensor.size(2);
  std::fill_n(row, k_pitch, 0.F);
  tensor.read(index, 0, gap ? k_pitch : tensor.size(3), row);
}

void Scores::apply_score_mod() {
  const AttnFunction* function = job_.call.score_mod;
  std::array<double, kTile> scores{};
  std::array<double, kTile> derivatives{};
  for (int64_t i = 0; i < rows.size(); ++i) {
    for (int64_t j = 0; j < keys.size(); ++j) scores[j] = values[j * width + i];
    function->evaluate(function, head.sequence, head.head, rows.begin + i, keys.begin, keys.size(),
                       scores.data(), derivatives.data());
    for (int64_t j = 0; j < keys.size(); ++j) {
      values[j * width + i] = static_cast<float>(scores[j]);
      if (!job_.has(Defect::score_mod_slope)) slopes[j * width + i] = static_cast<float>(derivatives[j]);
    }
  }
}

void Scores::apply_mask_mod() {
  const AttnFunction* function = job_.call.mask_mod;
  std::array<double, kTile> seen{};
  const auto ask = [&](int64_t row) {
    const int64_t which = job_.has(Defect::mask_mod_kv_head) ? head.kv_head : head.head;
    function->evaluate(function, head.sequence, which, row, keys.begin, keys.size(), seen.data(), nullptr);
    return seen[0] != 0 && seen[keys.size() - 1] != 0;
  };
  if (job_.has(Defect::mask_mod_corners) && ask(rows.begin) && ask(rows.end - 1)) return;
  for (int64_t i = 0; i < rows.size(); ++i) {
    ask(rows.begin + i);
    for (int64_t j = 0; j < keys.size(); ++j) {
      if (seen[j] == 0) values[j * width + i] = kMasked;
    }
  }
}

void Scores::apply_block_lists() {
  const int64_t end = std::min(keys.end, head.keys.length);
  for (int64_t i = 0; i < rows.size(); ++i) {
    const uint8_t* named = job_.blocks.of(head.sequence, head.head, rows.begin + i);
    for (int64_t key = keys.begin; key < end; ++key) {
      if (named[key / job_.call.list_keys] == 0) values[(key - keys.begin) * width + i] = kMasked;
    }
  }
}

void Scores::apply_softcap() {
  const double cap = job_.call.softcap;
  for (int64_t j = 0; j < keys.size(); ++j) {
    for (int64_t at = j * width; at < j * width + rows.size(); ++at) {
      // In fp64, since 1 - tanh^2 cancels where the cap bites.
      const double ratio = std::tanh(values[at] / cap);
      values[at] = static_cast<float>(cap * ratio);
      slopes[at] *= static_cast<float>(1 - ratio * ratio);
    }
  }
}

void Scores::add_alibi() {
  float slope = Rows(job_.call.alibi_slopes, job_.defect).get({head.sequence, head.head, 0});
  if (job_.has(Defect::alibi_sign)) slope = -slope;
  for (int64_t j = 0; j < keys.size(); ++j) {
    const int64_t distance = rows.begin + head.diagonal - (keys.begin + j);
    for (int64_t i = 0; i < rows.size(); ++i) {
      values[j * width + i] -= slope * static_cast<float>(std::abs(distance + i));
    }
  }
}

void Scores::add_bias() {
  const bool boolean = job_.bias.dtype() == DType::boolean;
  const int64_t live = std::min(keys.end, head.keys.length) - keys.begin;
  for (int64_t i = 0; i < rows.size(); ++i) {
    job_.bias.read({head.sequence, head.head, rows.begin + i}, keys.begin, live, row_.data());
    for (int64_t j = 0; j < live; ++j) {
      const float term = boolean ? (row_[j] != 0 ? 0 : kMasked) : row_[j];
      float& score = values[j * width + i];
      score = term == kMasked ? kMasked : score + term;
    }
  }
}

void Scores::hide(Range hidden_rows, int64_t key) {
  const int64_t begin = std::clamp<int64_t>(hidden_rows.begin - rows.begin, 0, width);
  const int64_t end = std::clamp<int64_t>(hidden_rows.end - rows.begin, begin, width);
  std::fill_n(values.begin() + (key - keys.begin) * width + begin, end - begin, kMasked);
}

void Scores::apply_band() {
  for (int64_t key = keys.begin; key < keys.end; ++key) {
    const int64_t row_on_diagonal = key - head.diagonal;
    hide({rows.begin, row_on_diagonal - job_.band.right}, key);
    hide({std::min(rows.end, row_on_diagonal + job_.band.left + 1), rows.begin + width}, key);
    if (const int64_t size = job_.call.chunk; size > 0) {
      const int64_t first_row = key / size * size - (job_.has(Defect::chunk_by_row) ? 0 : head.diagonal);
      hide({rows.begin, first_row}, key);
      hide({first_row + size, rows.begin + width}, key);
    }
  }
}

void Scores::lose_keys() {
  const int64_t q_len = head.queries.length;
  const int64_t middle = head.keys.length / 2;
  const Range last_block{(q_len - 1) / 128 * 128, q_len};
  for (int64_t key = keys.begin; key < keys.end; ++key) {
    const int64_t row = key - head.diagonal;
    if (job_.has(Defect::late_diagonal) && q_len >= 256 && row >= q_len - q_len / 4)
      hide({row, row + 1}, key);
    if (job_.has(Defect::lose_one_key) && key == middle) hide(last_block, key);
    if (job_.has(Defect::lose_key_tile) && middle >= 128 && key / kTile == middle / kTile)
      hide(last_block, key);
  }
}

void Scores::clear_unseen_keys() {
  const bool trusts_pages = job_.has(Defect::reads_freed_pages) && job_.call.block_table != nullptr;
  for (int64_t j = 0; j < keys.size() && !trusts_pages; ++j) {
    const float* scores = &values[j * width];
    if (std::any_of(scores, scores + rows.size(), [](float score) { return score != kMasked; })) continue;
    std::fill_n(&k[j * k_pitch], k_pitch, 0.F);
    std::fill_n(&v[j * job_.call.v_dim], job_.call.v_dim, 0.F);
  }
}

}  // namespace attn::kernels::cpu
