#pragma once

// The screen's own errors, from above, and the terms of the allowances, from below. docs/screen.md derives
// them, with the letters of docs/verdicts.md.

#include "reference/allowance.hpp"
#include "screen/fragment.cuh"

namespace attn::screening {

inline constexpr float kW = 0x1p-24F;
/// The error of a product of two rows on the tensor cores, with its scaling, relative to their norms.
inline constexpr float kRowProduct = 24 * kW;
/// Tensor cores truncate, so they add only one tile's eight steps, each to 2^-21.
inline constexpr float kTileSum = 64 * kW;
/// The sums that bound the screen's error are in bf16 themselves, and truncated.
inline constexpr float kRoughSum = 1.05F;

/// A weight is held as the sum of two numbers of type T.
template <class T>
struct Halves {
  static constexpr float kError = kIsHalf<T> ? 0x1p-22F : 0x1p-16F;
  static constexpr int kLift = kIsHalf<T> ? 14 : 0;                  ///< The largest weight is 2^kLift.
  static constexpr float kLost = kIsHalf<T> ? 0x1p-39F : 0x1p-124F;  ///< To underflow, relative to that.
};

/// For the weights of one owner.
struct Bounds {
  float score;   ///< The screen's relative error in exp(S).
  float sum;     ///< The same in a sum of like terms, one from each tile.
  float weight;  ///< The same in a weight, with all that adding it up does.
  float rel;     ///< The kernel's.
  bool holds;    ///< The screen's errors are small, and the row is not unchecked.

  /// `most` and `least` bound the scale times the norms of a query and a key. `tiles` are those of the sweep,
  /// and `key_tiles` those in a row's sum of p.
  template <class T>
  __device__ static Bounds of(const Call& call, Target pass, float most, float least, int tiles,
                              int key_tiles) {
    const auto product = static_cast<float>(call.model.product);
    const auto group = keys_own(pass) ? reference::group_rel(call) : 0;
    const auto in_sum = [](int count) { return static_cast<float>(count + 24) * kW; };
    const float score = kRowProduct * most + 24 * kW;
    // Out is divided by the sum of its own weights. The other passes take it from there.
    const float normaliser = pass == Target::out ? 0 : score + in_sum(key_tiles) / 2;
    return {score, in_sum(tiles),
            score + normaliser + Halves<T>::kError + kTileSum + 2 * kW * sqrtf(static_cast<float>(tiles)),
            static_cast<float>(reference::base_rel(call) + group) + 2 * product * least,
            score < 0x1p-8F && product * most < reference::kUncheckedAbove / 2};
  }
};

/// Gathers one result's figures, and tells whether its elements are cleared.
class Tally {
 public:
  /// `own` bounds the error of `value`.
  __device__ __forceinline__ void add(int half, float actual, float value, float own, float typical,
                                      float worst) {
    const float error = actual - value;
    expected_squares_ += value * value;
    allowance_squares_ += typical * typical;
    error_dot_expected_ += error * value;
    // A NaN fails each comparison.
    const bool clears = fabsf(error) + own <= kMargin * fminf(typical, worst) && typical + worst < 0x1p60F;
    doubtful_[half] |= !clears;
    typical_[half] = fmaxf(typical_[half], __fdividef(fabsf(error), typical));
    worst_[half] = fmaxf(worst_[half], __fdividef(fabsf(error), worst));
  }
  __device__ void doubt(int half) { doubtful_[half] = true; }

  /// The whole warp calls it. Returns a bit for each of the lane's two rows that is in doubt.
  __device__ int finish(Totals& totals) const {
    int doubts = (doubtful_[0] ? 1 : 0) | (doubtful_[1] ? 2 : 0);
    doubts |= __shfl_xor_sync(~0U, doubts, 1);
    doubts |= __shfl_xor_sync(~0U, doubts, 2);
    const auto largest = [&](const float (&ratios)[2]) {
      const float ratio = fmaxf((doubts & 1) != 0 ? 0 : ratios[0], (doubts & 2) != 0 ? 0 : ratios[1]);
      return __reduce_max_sync(~0U, __float_as_uint(fminf(ratio, 1)));
    };
    const Totals sums{sum_of_lanes<32>(expected_squares_), sum_of_lanes<32>(allowance_squares_),
                      sum_of_lanes<32>(error_dot_expected_), largest(typical_), largest(worst_)};
    if (lane() != 0) return doubts;
    atomicAdd(&totals.expected_squares, sums.expected_squares);
    atomicAdd(&totals.allowance_squares, sums.allowance_squares);
    atomicAdd(&totals.error_dot_expected, sums.error_dot_expected);
    atomicMax(&totals.typical, sums.typical);
    atomicMax(&totals.worst, sums.worst);
    return doubts;
  }

 private:
  float expected_squares_ = 0, allowance_squares_ = 0, error_dot_expected_ = 0;
  float typical_[2] = {}, worst_[2] = {};
  bool doubtful_[2] = {};
};

}  // namespace attn::screening
