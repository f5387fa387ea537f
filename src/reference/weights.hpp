#pragma once

// What happens between one query and one key: the score, its weight, and the error that a correct kernel may
// make in each. docs/verdicts.md derives the terms.

#include <limits>
#include <numbers>

#include "reference/call.hpp"

namespace attn::reference {

using arithmetic::kInfinity;
inline constexpr double kSingleRoundoff = 0x1p-24;    ///< w
inline constexpr double kLargestScoreError = 0x1p60;  ///< Keeps P * g at 0 where P is 0.
inline constexpr double kMeanKeyRoundoff = 0x1p-7;    ///< Of a product of two bf16 numbers.
inline constexpr double kLargestRel = 4;              ///< Keeps the squares of unchecked rows finite.
inline constexpr double kLeastLog = -300;  ///< Smaller weights count as 0, so that no square is subnormal.
inline constexpr double kLog2E = std::numbers::log2e;
inline constexpr double kLn2 = std::numbers::ln2;

/// lesser() for sizes of errors, which are not negative and need few digits. The GPU compares their upper
/// halves as integers, to spare its fp64 unit.
ATTN_HD inline double lesser_size(double a, double b) {
#ifdef __CUDA_ARCH__
  return __hiloint2double(static_cast<int>(umin(__double2hiint(a), __double2hiint(b))), __double2loint(a));
#else
  return lesser(a, b);
#endif
}

/// exp(x) for x <= 0, to 1e-14, without branches.
ATTN_HD inline double exp_negative(double x) {
  constexpr double kRounder = 0x1.8p52;
  const double rounded = x * kLog2E + kRounder;
  const double power = rounded - kRounder;
  const double r = x - power * kLn2;
  double sum = 1.0 / 39916800;
  sum = sum * r + 1.0 / 3628800;
  sum = sum * r + 1.0 / 362880;
  sum = sum * r + 1.0 / 40320;
  sum = sum * r + 1.0 / 5040;
  sum = sum * r + 1.0 / 720;
  sum = sum * r + 1.0 / 120;
  sum = sum * r + 1.0 / 24;
  sum = sum * r + 1.0 / 6;
  sum = sum * r + 0.5;
  sum = sum * r + 1;
  sum = sum * r + 1;
  const double value = sum * bits_as<double>((bits_as<uint64_t>(rounded) + 1023) << 52);
  return x < kLeastLog ? 0 : value;
}

/// What to subtract from the scores of a row whose largest is `top`.
ATTN_HD inline double shift_for(double top) { return top == -kInfinity ? 0 : top; }

struct Score {
  double value;      ///< -inf where masked.
  double error;      ///< g, without the part that the whole row shares.
  double slope = 1;  ///< Its derivative by the scaled product.
  double slope_error = 0;
  double keep = 1;  ///< 0 where dropped.
};

/// `dot_error` bounds the error of the scaled product.
ATTN_HD inline Score plain_score(double scaled_dot, double dot_error, bool in_band) {
  return {in_band ? scaled_dot : -kInfinity, lesser_size(dot_error, kLargestScoreError)};
}

/// From the result of the call's program for a pair that its band and mask show.
ATTN_HD inline Score score_of(const Call& call, const arithmetic::Estimate& logit) {
  if (logit.value == -kInfinity) return {-kInfinity, 0};
  return {logit.value, lesser(logit.error + call.model.score * std::abs(logit.value), kLargestScoreError),
          logit.slope, lesser(logit.slope_error, kLargestScoreError)};
}

ATTN_HD inline double keep_of(const Call& call, const Unit& unit, const Pair& pair) {
  const TensorView& keep = call.inputs[Role::dropout_keep];
  return keep ? keep.at({unit.index, pair.head, pair.row, pair.key}) : 1;
}

/// A weight with its errors: e or f, and E or F.
struct Weight {
  double value;
  double random;
  double bound;
};

/// e, for a probability p that underflows below `floor`.
ATTN_HD inline double probability_error(double p, double rel, double floor) {
  return p * lesser_size(rel, kLargestRel) + lesser_size(p, floor);
}

/// The weight of the out and dv passes, without 1 / (1 - dropout).
ATTN_HD inline Weight weigh_probability(double p, double error, const Score& score, double one_sided) {
  return {p * score.keep, error * score.keep, (error + one_sided * p) * score.keep};
}

/// The weight of the dq and dk passes. `gap` is dP - D.
ATTN_HD inline Weight weigh_gradient(double p, double error, const Score& score, double gap, double gap_error,
                                     double floor, double one_sided) {
  const double value = p * gap * score.slope;
  const double size = std::abs(value);
  double random = (error * std::abs(gap) + p * gap_error) * std::abs(score.slope) + lesser_size(size, floor);
  if (score.slope_error != 0) random += p * std::abs(gap) * score.slope_error;
  return {value, random, random + one_sided * size};
}

/// Adds what the error of D does to dS. `p` includes the score's slope. In dq that error is the same
/// for all keys and is counted through P @ K; what is left here is the rounding of a dS that holds it, and
/// of P @ K itself. That product leaves out the keys whose score falls.
ATTN_HD inline void add_delta_error(Weight& weight, Target pass, double p, double delta_rss,
                                    double delta_sum) {
  const double share = pass == Target::dq && p >= 0 ? kMeanKeyRoundoff * p : std::abs(p);
  weight.random += share * delta_rss;
  weight.bound += share * delta_sum;
}

}  // namespace attn::reference
