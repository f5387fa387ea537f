#pragma once

// What a lane knows of its two owner rows, and how it judges them once their sums are in.

#include "core/thresholds.hpp"
#include "screen/bounds.cuh"

namespace attn::screening {

/// What all lanes of a block share. One thread works it out.
struct Task {
  Unit unit;
  int head;
  int first_row;
  int first_tile[2];  ///< Of the head, in the batch's arrays.
  int first_step, steps;
  float largest_norm[2][2], least_norm[2];

  __device__ static Task of(const Call& call, const Job& job, bool keys) {
    const Work work = job.work[keys][blockIdx.x / (2 * kBlockRows / blockDim.x)];
    const Head head = job.heads[work.head];
    const int rows = static_cast<int>(blockDim.x) / 2;
    Task task{Unit(call, head.sequence, head.kv_head),
              work.head,
              work.first_row + static_cast<int>(blockIdx.x) * rows % kBlockRows,
              {head.first_tile[0], head.first_tile[1]}};
    const Range owners = Range{task.first_row, task.first_row + rows}.within(task.unit.count(call, keys));
    const Range met = owners.size() > 0 ? task.unit.met_by(call, keys, owners) : Range{};
    task.first_step = static_cast<int>(met.begin / kTile);
    task.steps = met.size() > 0 ? static_cast<int>(ceil_div(met.end, kTile)) - task.first_step : 0;
    const HeadFacts& facts = job.head_facts[work.head];
    for (int i = 0; i < 4; ++i)
      task.largest_norm[i / 2][i % 2] = __uint_as_float(facts.largest_norm[i / 2][i % 2]);
    for (int i = 0; i < 2; ++i)
      task.least_norm[i] = facts.least_norm[i] == 0 ? 0 : __uint_as_float(~facts.least_norm[i]);
    return task;
  }
};

/// One element's sums. `squares` is of the kernel's errors, and `sizes` of the screen's own.
struct ElementSums {
  float value, squares, sizes;
  float mean_key;  ///< P @ K, for dq.
};

/// What the stages find of one row beside its elements.
struct RowSums {
  float log_sum = 0;
  float floor = 0;       ///< Of P.
  float normaliser = 1;  ///< Takes the sum of the values to the result's scale, but for the call's factors.
  float error_squares = 0;
  float residue = 0, gradient_sizes = 0;  ///< Of dS, whose true sum is 0.
};

template <Target kPass, class T, int kWidth>
class Owners {
 public:
  static constexpr bool kKeysOwn = keys_own(kPass);
  static constexpr bool kByGap = weighs_by_ds(kPass);

  __device__ Owners(const Call& call, const Job& job, const Task& task)
      : call_(call), job_(job), task_(task) {}

  __device__ int number(int half) const {
    return task_.first_row + static_cast<int>(threadIdx.x) / 32 * 16 + lane() / 4 + 8 * half;
  }
  __device__ bool exists(int half) const { return number(half) < task_.unit.count(call_, kKeysOwn); }
  __device__ Range met(int half) const {
    return exists(half) ? task_.unit.met_by(call_, kKeysOwn, {number(half), number(half) + 1}) : Range{};
  }
  __device__ QueryFacts& facts(int half) const {
    return job_.query_facts[task_.first_tile[0] * kTile + number(half)];
  }
  __device__ QueryNotes& notes(int half) const {
    return job_.query_notes[task_.first_tile[0] * kTile + number(half)];
  }

  __device__ Bounds bounds(int half) const {
    const auto scale = static_cast<float>(task_.unit.scale);
    const float least_query = kKeysOwn ? task_.least_norm[0] : notes(half).norm[kMain];
    const auto key_tiles = static_cast<int>(ceil_div(task_.unit.count(call_, true), kTile));
    Bounds found = Bounds::of<T>(call_, kPass, scale * query_norm(half, kMain) * task_.largest_norm[1][kMain],
                                 scale * least_query * task_.least_norm[1], task_.steps,
                                 kKeysOwn ? key_tiles : task_.steps + 2);
    found.holds = found.holds && scale > 0x1p-100F;
    return found;
  }
  /// No weight is larger.
  __device__ float largest_weight(int half) const {
    return kByGap ? 2 * query_norm(half, kPartner) * task_.largest_norm[1][kPartner] : 1;
  }
  /// The screen's error in dP.
  __device__ float product_error(int half) const { return kRowProduct / 2 * largest_weight(half); }
  /// Its error in D, once the residue is added.
  __device__ float delta_error(int half, const RowSums& row) const {
    const Bounds b = bounds(half);
    return 2 * (b.score + b.sum) * row.gradient_sizes + product_error(half);
  }

  /// The whole warp calls it. sums(i) gives element i of the lane's fragments.
  template <class Sums>
  __device__ __forceinline__ void judge(const RowSums (&rows)[2], const Sums& sums) const {
    Tally tally;
    Tally lse;
    judge_row<0>(rows[0], sums, tally);
    judge_row<1>(rows[1], sums, tally);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (kPass == Target::out && job_.results[kLse] && exists(half) && lane() % 4 == 0)
        judge_lse(half, rows[half], lse);
    }
    int doubts = tally.finish(job_.totals[static_cast<int>(kPass)]);
    if (kPass == Target::out && job_.results[kLse]) doubts |= lse.finish(job_.totals[kLse]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if ((doubts >> half & 1) == 0 || lane() % 4 != 0) continue;
      const bool may_look = kPass == Target::out && bounds(half).holds && met(half).size() > 0;
      const int place = may_look ? atomicAdd(job_.doubt_count, 1) : job_.most_doubts;
      if (place < job_.most_doubts) {
        job_.doubts[place] = {task_.head, number(half), rows[half].floor};
      } else {
        job_.head_facts[task_.head].doubtful = 1;
      }
    }
  }

 private:
  __device__ float query_norm(int half, int part) const {
    return kKeysOwn ? task_.largest_norm[0][part] : notes(half).norm[part];
  }

  /// A row of a tensor that may be absent.
  struct Row {
    const uint16_t* data;
    int64_t step;
    int columns;

    /// The lane's pairs of it, with zeros past its end.
    __device__ __forceinline__ void load(uint32_t (&pairs)[kWidth / 8]) const {
      const uint16_t* next = data + lane() % 4 * 2 * step;
      const int left = columns - lane() % 4 * 2;
#pragma unroll
      for (int i = 0; i < kWidth / 8; ++i, next += 8 * step)
        pairs[i] = (8 * i < left ? __ldg(next) : 0U) | (8 * i + 1 < left ? __ldg(next + step) : 0U) << 16;
    }
  };
  __device__ Row row_of(const TensorView& tensor, int half) const {
    if (!tensor || !exists(half)) return {nullptr, 0, 0};
    return {static_cast<const uint16_t*>(tensor.data) +
                tensor.offset(task_.unit.position(call_, kKeysOwn, number(half))),
            tensor.stride[kColumn], static_cast<int>(tensor.size[kColumn])};
  }

  /// What turns an element's sums into its allowances and the screen's error.
  struct Factors {
    float value, rss, bound, own;
    float own_of_value, lost;
    float delta_rss, delta_sum, delta_error, mean_key_error;  ///< For dq.
  };
  __device__ Factors factors(int half, const RowSums& row, const Bounds& b) const {
    const float signed_scale = static_cast<float>(kByGap ? call_.scale : kKeysOwn ? 1 : task_.unit.v_scale);
    const float scale = fabsf(signed_scale);
    const float one_sided = b.rel + static_cast<float>(call_.model.one_sided_sum);
    const float operand = task_.largest_norm[kKeysOwn ? 0 : 1][kByGap ? kMain : kPartner];
    // The largest p of a row of out is at least half of 2^kLift.
    const float lost = static_cast<float>(met(half).size()) * operand * largest_weight(half) *
                       Halves<T>::kLost * (kPass == Target::out ? 2 : 1);
    Factors f{.value = signed_scale * row.normaliser,
              .rss = scale * b.rel,
              .bound = scale * one_sided,
              .own = scale * kRoughSum * b.weight,
              .own_of_value = b.sum + (kPass == Target::out ? b.score : 0),
              .lost = scale * lost};
    if constexpr (!kByGap) return f;
    // The weights of the screen's error are P * (weight * |gap| + an error of the gap). Each of the two has a
    // term in the worst-case allowance that is some times as large.
    float share = __uint_as_float(~job_.head_facts[task_.head].least_delta_share);
    if constexpr (kPass == Target::dq) {
      constexpr auto kRounding = static_cast<float>(reference::kMeanKeyRoundoff);
      const float error = fmaxf(product_error(half), 0x1p-120F);
      share = kRounding * notes(half).delta_sum / error;
      f.delta_rss = scale * facts(half).delta_rss;
      f.delta_sum = scale * notes(half).delta_sum;
      f.delta_error = scale * (fabsf(row.residue) + delta_error(half, row));
      f.mean_key_error = 2 * kRounding / error;
    }
    f.rss = scale;
    f.bound = scale * fminf(one_sided / b.weight, share);
    f.own = scale * kRoughSum;
    return f;
  }

  template <int kHalf, class Sums>
  __device__ __forceinline__ void judge_row(const RowSums& row, const Sums& sums, Tally& tally) const {
    const ErrorModel& model = call_.model;
    const bool summed = kKeysOwn && call_.group > 1;
    const auto u = static_cast<float>(model.output * (summed ? 2 : 1));
    const auto t = static_cast<float>(model.output_underflow * static_cast<double>(summed ? call_.group : 1));
    const auto a = static_cast<float>(model.random_sum);
    const Bounds b = bounds(kHalf);
    const Factors f = factors(kHalf, row, b);
    const Row actual = row_of(job_.results[static_cast<int>(kPass)], kHalf);
    const Row dout = kPass == Target::out ? row_of(call_.inputs[Role::dout], kHalf) : Row{};
    if (!b.holds && exists(kHalf)) tally.doubt(kHalf);

    constexpr int kCount = kWidth / 4;
    const auto element = [](int i) { return i / 2 * 4 + 2 * kHalf + i % 2; };
    uint32_t given[kCount / 2], douts[kCount / 2] = {};
    actual.load(given);
    if (dout.columns > 0) dout.load(douts);
    const auto value_in = [](const uint32_t* pairs, int i) {
      return i % 2 == 0 ? unpack<T>(pairs[i / 2]).x : unpack<T>(pairs[i / 2]).y;
    };
    float delta = 0, delta_squares = 0, delta_sum = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int column = Fragment<kWidth>::column_of(element(i));
      const ElementSums s = sums(element(i));
      const float value = s.value * f.value;
      const float size = fabsf(value);
      float rss = f.rss * rough_root(s.squares);
      float sum = fmaxf(rss, f.bound * s.sizes);
      float own = f.own * s.sizes + f.own_of_value * size + f.lost;
      if constexpr (kPass == Target::out) rss += a * size;
      if constexpr (kPass == Target::dq) {
        const float blur = f.mean_key_error * s.sizes;
        const float mean_key = fmaxf(fabsf(s.mean_key) - blur, 0);
        rss += f.delta_rss * mean_key;
        sum += f.delta_sum * mean_key;
        own += f.delta_error * (fabsf(s.mean_key) + blur);
      }
      const float rounding = u * size + t;
      const bool is_given = column < actual.columns;
      tally.add(kHalf, is_given ? value_in(given, i) : value, value, is_given ? own : 0,
                rounding + 4 * (a * size + rss), rounding + 2 * sum);
      if constexpr (kPass != Target::out) continue;
      const float weight = value_in(douts, i);
      const float r = u * size + fminf(size, t);
      delta += weight * value;
      delta_squares += weight * weight * (r * r + rss * rss);
      delta_sum += fabsf(weight) * (r + sum);
    }
    if constexpr (kPass == Target::out) {
      // Each of these sums is as rough as the ones that they will be added to.
      const QueryFacts found{row.log_sum, sum_of_lanes<4>(delta),
                             kMargin * sqrtf(sum_of_lanes<4>(delta_squares))};
      delta_sum = kMargin * sum_of_lanes<4>(delta_sum);
      if (lane() % 4 == 0) facts(kHalf) = found, notes(kHalf).delta_sum = delta_sum;
    }
    if (kPass == Target::dq && lane() % 4 == 0) {
      const float gap_error = delta_error(kHalf, row) + product_error(kHalf);
      facts(kHalf).delta += row.residue;
      facts(kHalf).gap_error = gap_error;
      if (met(kHalf).size() > 0 && gap_error > 0)
        atomicMax(&job_.head_facts[task_.head].least_delta_share,
                  ~__float_as_uint(fabsf(notes(kHalf).delta_sum / gap_error)));
    }
  }

  __device__ void judge_lse(int half, const RowSums& row, Tally& tally) const {
    const TensorView& lse = job_.results[kLse];
    const float actual =
        static_cast<const float*>(lse.data)[lse.offset(task_.unit.position(call_, false, number(half)))];
    if (met(half).size() == 0) {
      if (!(isinf(actual) || actual <= threshold::kEmptyRowLse)) tally.doubt(half);
      return;
    }
    const Bounds b = bounds(half);
    const auto unit = static_cast<float>(call_.lse_unit);
    const float value = row.log_sum * static_cast<float>(reference::kLn2);
    const float rounding = 4 * kW * fabsf(value);
    const float shared = (b.rel - static_cast<float>(reference::base_rel(call_))) / 2;
    const float typical =
        rounding + 4 * (static_cast<float>(call_.model.random_sum) + b.rel * sqrtf(row.error_squares)) +
        shared;
    tally.add(half, actual, unit * value, unit * (b.score + b.sum + rounding), unit * typical,
              unit * (rounding + 2 * b.rel));
  }

  __device__ static float rough_root(float x) {
    asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }

  const Call& call_;
  const Job& job_;
  const Task& task_;
};

}  // namespace attn::screening
