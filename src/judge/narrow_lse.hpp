#pragma once

#include "core/problem.hpp"
#include "device/device.hpp"

namespace attn {

/// The reference's allowances are those of an LSE in fp32. This gives a copy of one that was kept in `dtype`,
/// with each element moved toward the reference by as much as that may have cost it.
Tensor unround_lse(Device& device, Problem problem, const Tensors& inputs, const TensorView& lse,
                   DType dtype);

}  // namespace attn
