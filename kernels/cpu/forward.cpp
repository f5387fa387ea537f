// Unlike plain attention, it never holds a whole row of scores: each tile of keys updates a running maximum,
// a running sum and an unnormalised output, which lies in the workspace.
#include <chrono>
#include <thread>

#include "kernels/cpu/scores.hpp"

namespace attn::kernels::cpu {
namespace {

int64_t accumulator_size(const AttnCall& call) { return call.v_dim * kTile; }

/// Stands still now and then, as a thread that loses its core does, so that a race shows on any machine.
void stall_at_random() {
  const auto noise = std::chrono::steady_clock::now().time_since_epoch().count() / 64 % 251;
  if (noise % 2 == 0) std::this_thread::sleep_for(std::chrono::microseconds(noise));
}

class Forward {
 public:
  Forward(const Job& job, float* accumulator) : job_(job), scores_(job), accumulator_(accumulator) {
    if (!job.has(Defect::dirty_workspace)) std::fill_n(accumulator_, accumulator_size(job.call), 0.F);
  }

  /// Needs an accumulator of zeros, and leaves one.
  void run(int64_t task) {
    const AttnCall& call = job_.call;
    const int64_t blocks = tiles_of(call.q_len, kTile);
    const Head head = head_of(task / blocks / call.heads, task / blocks % call.heads);
    const int64_t first = task % blocks * kTile;
    if (first >= head.queries.length) return;
    scores_.load_queries(head, {first, std::min(first + kTile, head.queries.length)});
    start_rows();
    const Range visible = scores_.visible_keys(head, scores_.rows);
    int64_t step = job_.has(Defect::batch_split) && call.batch < 4 ? 16 * call.batch : kTile;
    if (job_.has(Defect::decode_split) && head.queries.length <= 8) step = 16;
    for (int64_t key = visible.begin; key < visible.end; key += step) {
      scores_.compute({key, std::min(key + step, visible.end)});
      add_tile();
    }
    if (job_.has(Defect::page_stale_slots) && call.block_table != nullptr) add_stale_slots();
    if (job_.has(Defect::thread_race) && task < 16) stall_at_random();
    for (int64_t i = 0; i < scores_.rows.size(); ++i) store_row(i);
    std::fill_n(accumulator_, call.v_dim * scores_.width, 0.F);
  }

 private:
  Head head_of(int64_t sequence, int64_t index) const {
    Head head = job_.head(sequence, index);
    if (job_.has(Defect::varlen_empty) && sequence > 0 && job_.call.cu_seqlens_q != nullptr) {
      const Head before = job_.head(sequence - 1, index);
      if (before.queries.length == 0 || before.keys.length == 0) {
        head.keys = before.keys;
        head.key_end = before.key_end;
      }
    }
    return head;
  }

  /// A sink is a key that came first, and has no value.
  void start_rows() {
    float sink = kMasked;
    if (job_.call.sinks != nullptr && !job_.has(Defect::sink_ignored)) {
      sink = Rows(job_.call.sinks, job_.defect).get({0, scores_.head.head, 0});
    }
    const float start = job_.has(Defect::max_starts_at_zero) ? std::max(sink, 0.F) : sink;
    max_.fill(start);
    sum_.fill(sink == kMasked ? 0 : std::exp(sink - start));
  }

  void add_tile() {
    const int64_t width = scores_.width;
    const int64_t keys = scores_.keys.size();
    const int64_t v_dim = job_.call.v_dim;
    float* tile = scores_.values.data();
    const PerRow old_max = max_;
    PerRow shift;
    PerRow shrink;
    PerRow tile_sum;
    column_max(max_.data(), tile, keys, width);
    for (int64_t i = 0; i < width; ++i) shift[i] = max_[i] == kMasked ? 0 : max_[i];
    exp_shifted(shrink.data(), old_max.data(), shift.data(), 1, width);
    exp_shifted(tile, tile, shift.data(), keys, width);
    column_sum(tile_sum.data(), tile, keys, width);
    for (int64_t i = 0; i < width; ++i) {
      if (old_max[i] == kMasked) shrink[i] = 1;
      sum_[i] = sum_[i] * shrink[i] + tile_sum[i];
    }
    scores_.drop(tile);
    round_all(tile, keys * width, job_.out.dtype());
    scale_columns(accumulator_, shrink.data(), v_dim, width);
    multiply_add(accumulator_, {scores_.v.data(), 1, v_dim}, tile, v_dim, keys, width);
    if (job_.has(Defect::fp16_accumulator) && size_of(job_.q.dtype()) == 2) {
      round_all(accumulator_, v_dim * width, DType::f16);
    }
  }

  void add_stale_slots() {
    const PerRow zeros{};
    for (int64_t key = scores_.head.keys.length; key % job_.v.size(2) != 0; ++key) {
      job_.read_value(job_.key(scores_.head, key), scores_.v.data());
      multiply_add(accumulator_, {scores_.v.data(), 1, 1}, zeros.data(), job_.call.v_dim, 1, scores_.width);
    }
  }

  void store_row(int64_t i) const {
    const Head& head = scores_.head;
    const RowIndex index = head.query(scores_.rows.begin + i);
    const bool empty = sum_[i] == 0 && !job_.has(Defect::masked_row_nan);
    const float factor = static_cast<float>(double{job_.kept_scale} * head.v_descale / sum_[i]);
    const bool ends_partial_tile = i + 1 == scores_.rows.size() && i + 1 < kTile;
    if (job_.lse.present()) {
      const double lse = max_[i] + std::log(double{sum_[i]});
      job_.lse.set(index, 0, static_cast<float>(job_.has(Defect::lse_base_2) ? lse * M_LOG2E : lse));
    }
    if (job_.has(Defect::unwritten_rows) && ends_partial_tile) return;
    for (int64_t column = 0; column < job_.call.v_dim; ++column) {
      const float value = empty ? 0 : accumulator_[column * scores_.width + i] * factor;
      job_.out.set(index, column, job_.has(Defect::nan_swallowed) && std::isnan(value) ? 0 : value);
    }
    if (job_.has(Defect::write_past_end) && ends_partial_tile && index.batch + 1 == job_.out.size(0) &&
        index.head + 1 == job_.out.size(1) && index.row + 1 == job_.out.size(2)) {
      job_.out.write({index.batch, index.head, index.row + 1}, accumulator_ + i, scores_.width, factor);
    }
    if (job_.has(Defect::modifies_q)) {
      for (int64_t column = 0; column < job_.call.head_dim; ++column) {
        job_.q.set(index, column, job_.q.get(index, column) * head.scale);
      }
    }
  }

  const Job& job_;
  Scores scores_;
  float* accumulator_;  ///< (v_dim, row)
  PerRow max_{}, sum_{};
};

}  // namespace

size_t forward_workspace(Defect defect, const AttnCall& call) {
  const int64_t floats = count_workers(defect, call) * accumulator_size(call);
  return (defect == Defect::workspace_overrun ? floats - kLanes : floats) * sizeof(float);
}

void run_forward(const Job& job) {
  const AttnCall& call = job.call;
  const int64_t tasks = call.batch * call.heads * tiles_of(call.q_len, kTile);
  if (tasks == 0) return;
  const int64_t workers = count_workers(job.defect, call);
  run_workers(workers, [&](int64_t worker) {
    const int64_t slot = job.has(Defect::thread_race) ? 0 : worker;
    Forward forward(job, static_cast<float*>(call.workspace) + slot * accumulator_size(call));
    for (int64_t task = worker; task < tasks; task += workers) forward.run(task);
  });
}

}  // namespace attn::kernels::cpu
