#pragma once

#include "judge/assess.hpp"

namespace attn {

/// Whether Q, K, V and dO look like independent draws with a mean of zero, under the head in which the
/// assessment found its excess. The typical allowance holds only for such inputs.
bool looks_independent(Device& device, const Assessment& assessment, const Tensors& tensors, bool on_device);

}  // namespace attn
