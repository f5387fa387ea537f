#pragma once

// What each shortcut does to a reading: a rounding that can be repeated, or a bound on one that cannot.

#include "diagnose/refit.hpp"

namespace attn::diagnosis {

struct Rounding {
  Diagnosis cause;
  Change apply;  ///< A late change.
};

/// The ways in which kernels round their operands, for the problem's dtype.
std::vector<Rounding> operand_roundings(const Problem& problem);

/// A late change. The backward pass rounds by `backward`, and takes out and the LSE from a forward pass that
/// rounded by `forward`, so that its weights no longer add up to 1. Not for a score that bends.
void round_passes_differently(Reading& reading, const Change& forward, const Change& backward);

/// For scores that are rounded up to three times on their way to the softmax.
void allow_rounded_scores(Reading& reading);
/// For sums that are rounded after every 32 terms, which is as often as tiled kernels store one.
void allow_narrow_sums(Reading& reading, Inputs inputs);
/// A late change, for a dP that is rounded to `dtype`. It keeps only dq and dk.
void allow_rounded_dp(Reading& reading, DType dtype, Inputs inputs);

/// Rounds `role` times `factor` to the problem's dtype, and takes the factor out of the scale. `used` is the
/// factor as the kernel holds it.
void round_scaled(Reading& r, Role role, double factor, double used);

}  // namespace attn::diagnosis
