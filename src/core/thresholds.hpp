#pragma once

// The numbers that decide between an error, a warning and a pass, or between one finding and two.

namespace attn::threshold {

/// A failure that needs logits beyond this is extreme, and so a warning. The largest that we measured in six
/// trained models was 302.
inline constexpr double kEdgeLogit = 1000;

/// A failure is another fault than a known one if its error falls this many times once its own traits are
/// dropped. Rounding alone gives 0.3% of the norm in bf16, and the slightest planted fault 0.6%.
inline constexpr double kFarLarger = 5;

/// A baseline's finding has grown if its error, or its share of wrong elements, is this many times the stored
/// one. Both are measured on the same case, where an unchanged kernel gives a ratio of 1.
inline constexpr double kGrown = 4;

/// An error below so many typical allowances comes and goes with the values, so a case without it passes only
/// if it does so under several seeds. Correct kernels reach 0.76.
inline constexpr double kSlightError = 4;

}  // namespace attn::threshold
