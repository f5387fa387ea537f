#pragma once

#include "reference/reference.hpp"

namespace attn {

/// The comparisons of results that are all within their allowances, found by the screen and by the reference
/// for what that leaves in doubt. Nothing where the reference should judge the whole.
std::optional<PerRole<Comparison>> compare_by_screen(Device& device, Problem problem, const Tensors& tensors,
                                                     const ErrorModel& model);

}  // namespace attn
