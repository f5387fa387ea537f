#pragma once

#include "reference/reference.hpp"

namespace attn {

/// Partial results may be merged by interpolation, as `a - t * (a - b)`. That leaves a few fp32 roundings of
/// a partial result behind, however little it weighs. The term is next to nothing and needs a pass over V, so
/// it is added only to a comparison of out that it can change.
void allow_for_merges(Device& device, Problem problem, const Tensors& tensors, ErrorModel model,
                      Comparison& comparison);

}  // namespace attn
