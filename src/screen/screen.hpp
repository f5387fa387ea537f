#pragma once

// A quick first look at results, on the 16-bit tensor cores. It only ever says that they are within their
// allowances. All that it cannot clear is left to the reference. docs/screen.md derives its bounds.

#include "reference/reference.hpp"

namespace attn {

/// One sequence under one KV head.
struct HeadId {
  int64_t sequence, kv_head;
};

/// A single head does not fill the GPU, so with more than one in so many in doubt, the whole reference is
/// quicker.
inline constexpr int64_t kHeadsPerDoubt = 4;

struct Screening {
  /// The sums are over all elements, and the ratios over those that were cleared. Both are estimates.
  PerRole<Comparison> results;
  std::vector<HeadId> doubtful;  ///< Some result of each was not cleared.
  int64_t rows_in_fp64 = 0;      ///< Of out, which needed a closer look.
};

enum class TensorCores {
  best,
  portable,  ///< Those of sm_80, also on a card that has better ones.
};

/// Whether the screen knows the problem's mathematics, dtype and sizes.
bool can_screen(const Device& device, const Problem& problem);
/// Whether the problem is so large that the screen is quicker than the reference.
bool is_worth_screening(const Problem& problem);

/// `tensors` lie on `device`, in the problem's dtypes. Absent results are passed over.
Screening screen(Device& device, const Problem& problem, const Tensors& tensors, const ErrorModel& model,
                 TensorCores cores = TensorCores::best);

}  // namespace attn
