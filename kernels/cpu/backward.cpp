// P is recomputed from LSE, tile by tile, and twice: once along the rows for dQ and once along the keys for
// dK and dV. Each gradient element thus has one writer and one order of summation. A third sweep gives dbias.
#include "kernels/cpu/scores.hpp"

namespace attn::kernels::cpu {
namespace {

class Backward {
 public:
  explicit Backward(const Job& job)
      : job_(job),
        call_(job.call),
        scores_(job),
        q_pitch_(padded(call_.head_dim, kLanes)),
        v_pitch_(padded(call_.v_dim, kLanes)),
        dout_(call_.v_dim * kTile),
        operand_(std::max(q_pitch_, v_pitch_) * kTile),
        qk_gradient_(q_pitch_ * kTile),
        v_gradient_(v_pitch_ * kTile) {}

  /// dQ of one block of rows. Leaves their D = rowsum(dO * O) in the workspace.
  void query_block(int64_t task) {
    const int64_t blocks = tiles_of(call_.q_len, kTile);
    const Head head = job_.head(task / blocks / call_.heads, task / blocks % call_.heads);
    const Range rows = block_from(task % blocks * kTile, head.queries);
    if (rows.size() <= 0) return;
    load_rows(head, rows);
    const int64_t width = scores_.width;
    for (int64_t i = 0; i < rows.size(); ++i) {
      job_.out.read(head.query(rows.begin + i), operand_.data());
      double sum = 0;
      for (int64_t c = 0; c < call_.v_dim; ++c) sum += double{operand_[c]} * dout_[c * width + i];
      deltas()[i] = static_cast<float>(sum);
    }
    std::fill_n(qk_gradient_.begin(), call_.head_dim * width, 0.F);
    const Range visible = scores_.visible_keys(head, rows);
    for (int64_t key = visible.begin; key < visible.end; key += kTile) {
      differentiate({key, std::min(key + kTile, visible.end)});
      multiply_add(qk_gradient_.data(), {scores_.k.data(), 1, scores_.k_pitch}, ds_.data(), call_.head_dim,
                   scores_.keys.size(), width);
    }
    for (int64_t i = 0; i < rows.size(); ++i) {
      job_.dq.write(head.query(rows.begin + i), &qk_gradient_[i], width, head.scale);
    }
  }

  /// dK and dV of one tile of keys, summed over the heads that share them.
  void key_block(int64_t task) {
    const int64_t blocks = tiles_of(call_.kv_len, kTile);
    const int64_t group = call_.heads / call_.kv_heads;
    const int64_t sequence = task / blocks / call_.kv_heads;
    const int64_t kv_head = task / blocks % call_.kv_heads;
    const auto member = [&](int64_t i) {
      return job_.head(sequence,
                       job_.has(Defect::head_modulo) ? i * call_.kv_heads + kv_head : kv_head * group + i);
    };
    const Head head = member(0);
    const Range keys = block_from(task % blocks * kTile, head.keys);
    if (keys.size() <= 0) return;
    std::fill_n(qk_gradient_.begin(), keys.size() * q_pitch_, 0.F);
    std::fill_n(v_gradient_.begin(), keys.size() * v_pitch_, 0.F);
    for (int64_t i = job_.has(Defect::group_not_summed) ? group - 1 : 0; i < group; ++i)
      add_head(member(i), keys);
    for (int64_t j = 0; j < keys.size(); ++j) {
      const RowIndex index = job_.key(head, keys.begin + j);
      job_.dk.write(index, &qk_gradient_[j * q_pitch_], 1, head.scale);
      job_.dv.write(index, &v_gradient_[j * v_pitch_], 1, job_.kept_scale);
    }
  }

  /// The gradient of one matrix of the bias, summed over all that share it.
  void bias_matrix(int64_t task) {
    const Rows dbias(call_.dbias, job_.defect);
    const auto place = [&](int axis, int64_t index) { return dbias.size(axis) == 1 ? 0 : index; };
    const int64_t batch = task / dbias.size(1);
    const int64_t index = task % dbias.size(1);
    std::vector<float> sums(dbias.size(2) * dbias.size(3));
    for (int64_t i = 0; i < call_.batch * call_.heads; ++i) {
      if (place(0, i / call_.heads) != batch || place(1, i % call_.heads) != index) continue;
      if (job_.has(Defect::dbias_not_summed)) std::ranges::fill(sums, 0.F);
      for_each_logit_gradient(job_.head(i / call_.heads, i % call_.heads),
                              [&](int64_t row, int64_t key, float term) {
                                sums[place(2, row) * dbias.size(3) + place(3, key)] += term;
                              });
    }
    for (int64_t row = 0; row < dbias.size(2); ++row)
      dbias.write({batch, index, row}, sums.data() + row * dbias.size(3), 1, 1);
  }

  /// A sink is a key whose dP is 0.
  void sink(int64_t index) {
    const double logit = Rows(call_.sinks, job_.defect).get({0, index, 0});
    double sum = 0;
    for (int64_t sequence = 0; sequence < call_.batch && logit != kMasked; ++sequence) {
      const Head head = job_.head(sequence, index);
      for (int64_t first = 0; first < head.queries.length; first += kTile) {
        load_rows(head, block_from(first, head.queries));
        for (int64_t i = 0; i < scores_.rows.size(); ++i) sum -= std::exp(logit - lse_[i]) * deltas()[i];
      }
    }
    if (job_.has(Defect::sink_ignored)) sum = 0;
    Rows(call_.dsinks, job_.defect)
        .set({0, index, 0}, 0, static_cast<float>(job_.has(Defect::dsinks_sign) ? -sum : sum));
  }

 private:
  template <class Add>
  void for_each_logit_gradient(const Head& head, const Add& add) {
    for (int64_t first = 0; first < head.queries.length; first += kTile) {
      load_rows(head, block_from(first, head.queries));
      const Range visible = scores_.visible_keys(head, scores_.rows);
      const int64_t end = std::min(visible.end, head.keys.length);
      for (int64_t key = visible.begin; key < end; key += kTile) {
        differentiate({key, std::min(key + kTile, end)}, false);
        for (int64_t j = 0; j < scores_.keys.size(); ++j) {
          for (int64_t i = 0; i < scores_.rows.size(); ++i)
            add(first + i, key + j, ds_[j * scores_.width + i]);
        }
      }
    }
  }

  static Range block_from(int64_t first, Extent extent) {
    return {first, std::min(first + kTile, extent.length)};
  }

  /// D of the loaded rows.
  float* deltas() const {
    const RowIndex index = scores_.head.query(scores_.rows.begin);
    return static_cast<float*>(call_.workspace) + (index.batch * call_.heads + index.head) * job_.q.size(2) +
           index.row;
  }

  void load_rows(const Head& head, Range rows) {
    scores_.load_queries(head, rows);
    scores_.read_transposed(job_.dout, dout_.data());
    lse_.fill(0);
    for (int64_t i = 0; i < rows.size(); ++i) {
      const float lse = job_.lse.get(head.query(rows.begin + i));
      if (lse != kMasked) lse_[i] = job_.has(Defect::lse_base_2) ? static_cast<float>(lse * M_LN2) : lse;
    }
  }

  /// Fills `p_`, after dropout, and `ds_`, without the scale: by the products, or else by the logits.
  void differentiate(Range keys, bool by_products = true) {
    scores_.compute(keys);
    const int64_t width = scores_.width;
    exp_shifted(p_.data(), scores_.values.data(), lse_.data(), keys.size(), width);
    std::fill_n(ds_.begin(), keys.size() * width, 0.F);
    multiply_add(ds_.data(), {scores_.v.data(), call_.v_dim, 1}, dout_.data(), keys.size(), call_.v_dim,
                 width);
    scores_.drop(ds_.data());
    const float* delta = deltas();
    const int64_t rows = scores_.rows.size();
    for (int64_t j = 0; j < keys.size(); ++j) {
      for (int64_t i = 0, at = j * width; i < rows; ++i, ++at) {
        const float slope = by_products && job_.bends_scores() ? scores_.slopes[at] : 1;
        ds_[at] = scores_.values[at] == kMasked ? 0 : p_[at] * (ds_[at] * job_.kept_scale - delta[i]) * slope;
      }
    }
    scores_.drop(p_.data());
  }

  void add_head(const Head& head, Range keys) {
    for (int64_t first = 0; first < head.queries.length; first += kTile) {
      const Range rows = block_from(first, head.queries);
      const Range visible = scores_.visible_keys(head, rows);
      if (keys.begin < visible.begin || keys.begin >= visible.end) continue;
      load_rows(head, rows);
      differentiate({keys.begin, std::min(keys.end, visible.end)});
      round_all(p_.data(), scores_.keys.size() * scores_.width, job_.q.dtype());
      add_product(qk_gradient_.data(), ds_, job_.q, q_pitch_);
      add_product(v_gradient_.data(), p_, job_.dout, v_pitch_);
    }
  }

  /// gradient (key, pitch) += tile (key, row) times the loaded rows of `tensor`.
  void add_product(float* gradient, const TileValues& tile, const Rows& tensor, int64_t pitch) {
    const Range rows = scores_.rows;
    for (int64_t i = 0; i < rows.size(); ++i)
      tensor.read(scores_.head.query(rows.begin + i), &operand_[i * pitch]);
    multiply_add(gradient, {tile.data(), scores_.width, 1}, operand_.data(), scores_.keys.size(), rows.size(),
                 pitch);
  }

  const Job& job_;
  const AttnCall& call_;
  Scores scores_;
  int64_t q_pitch_, v_pitch_;
  std::vector<float> dout_;  ///< (v_dim, row)
  std::vector<float> operand_;
  std::vector<float> qk_gradient_;  ///< dQ as (head_dim, row), or dK as (key, q_pitch_).
  std::vector<float> v_gradient_;   ///< (key, v_pitch_)
  TileValues p_{}, ds_{};
  PerRow lse_{};
};

void clear_unowned_rows(const Job& job, const Rows& gradient, const Packing& packing) {
  if (packing.offsets == nullptr && packing.used == nullptr) return;
  const bool stops_early = job.has(Defect::varlen_tail_unwritten) && packing.offsets != nullptr;
  const int64_t rows = stops_early ? packing.offsets[job.call.batch] : gradient.size(2);
  const float zero = 0;
  for (int64_t batch = 0; batch < gradient.size(0); ++batch) {
    for (int64_t row = 0; row < rows; ++row) {
      if (packing.owns(job.call.batch, batch, row)) continue;
      for (int64_t head = 0; head < gradient.size(1); ++head) gradient.write({batch, head, row}, &zero, 0, 1);
    }
  }
}

}  // namespace

size_t backward_workspace(const AttnCall& call) {
  return padded(call.q->size[0] * call.heads * call.q->size[2], kLanes) * sizeof(float);
}

void run_backward(const Job& job) {
  const AttnCall& call = job.call;
  const int64_t workers = count_workers(Defect::none, call);
  const auto run_all = [&](void (Backward::*step)(int64_t), int64_t tasks) {
    run_workers(workers, [&](int64_t worker) {
      Backward backward(job);
      for (int64_t task = worker; task < tasks; task += workers) (backward.*step)(task);
    });
  };
  run_all(&Backward::query_block, call.batch * call.heads * tiles_of(call.q_len, kTile));
  run_all(&Backward::key_block, call.batch * call.kv_heads * tiles_of(call.kv_len, kTile));
  if (call.dbias != nullptr) run_all(&Backward::bias_matrix, call.dbias->size[0] * call.dbias->size[1]);
  if (call.dsinks != nullptr) run_all(&Backward::sink, call.heads);
  clear_unowned_rows(job, job.dq, Packing::queries(call));
  clear_unowned_rows(job, job.dk, Packing::keys(call));
  clear_unowned_rows(job, job.dv, Packing::keys(call));
}

}  // namespace attn::kernels::cpu
