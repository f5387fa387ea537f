#pragma once

#include "reference/reference.hpp"

namespace attn::testing {

struct PlainResult {
  std::vector<double> value, typical, worst;
  /// The most that the allowances of dq can move when P @ K, which may cancel, is computed in bf16.
  std::vector<double> typical_blur, worst_blur;
};

/// The formulas of docs/verdicts.md as loops over whole score matrices. It shares no code with the
/// reference. The inputs are in host memory.
PerRole<PlainResult> plain_attention(const Problem& problem, const Tensors& inputs, const ErrorModel& model);

}  // namespace attn::testing
