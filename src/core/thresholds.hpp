#pragma once

// The numbers that decide between an error, a warning and a pass, or between one finding and two.
// docs/verdicts.md has the measurements that their margins come from.

namespace attn::threshold {

/// A failure that needs logits beyond this is extreme, and so a warning. The largest that we measured in six
/// trained models was 302.
inline constexpr double kEdgeLogit = 1000;

/// An excess below this many typical allowances, in at most so many elements, may be chance, and is tried
/// again with other values. Correct kernels reach 0.76.
inline constexpr double kMarginalError = 1.25;
inline constexpr int kMarginalElements = 4;

/// An error below so many typical allowances comes and goes with the values, so a case without it passes only
/// if it does so under several seeds.
inline constexpr double kSlightError = 4;

/// A rerun is wrong, and no drift, if it is beyond so many typical allowances, and so many times as far off
/// as the best run. On some inputs a correct kernel is beyond the typical allowance, but then it is so in
/// every run.
inline constexpr double kWrongRerun = 1.5;
inline constexpr double kWorseRerun = 2;

/// How far a shortcut's errors may exceed the typical allowance that stands for them.
inline constexpr double kRoughModel = 2;

/// Out is truncated if it is too small by this many unit roundoffs on average. Truncation loses 0.72, and
/// less in rows that copy one key. Rounding to nearest loses nothing.
inline constexpr double kShrinkage = 0.45;

/// Chance takes a dropout mask's statistics past so many standard errors once in 10^11 times.
inline constexpr double kDropoutDeviations = 7;

/// In a mask that is read out, a key counts as seen if it has this share of its row's largest weight. All
/// keys that a row should see weigh the same there.
inline constexpr double kSeenWeight = 1.0 / 1024;

/// A finite LSE at or below this stands for the -inf of a row that sees no key. FlashInfer writes -50,000.
inline constexpr double kEmptyRowLse = -1e4;

/// A failure is another fault than a known one if its error falls this many times once its own traits are
/// dropped. Rounding alone gives 0.3% of the norm in bf16, and the slightest planted fault 0.6%.
inline constexpr double kFarLarger = 5;

/// A baseline's finding has grown if its error, or its share of wrong elements, is this many times the stored
/// one. Both are measured on the same case, where an unchanged kernel gives a ratio of 1.
inline constexpr double kGrown = 4;

}  // namespace attn::threshold
