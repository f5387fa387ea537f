#pragma once

#include "judge/assess.hpp"

namespace attn {

inline constexpr const char* kMeanDoubt =
    "these inputs cannot tell out from a mean of V, which ignores Q and K; use inputs whose logits differ "
    "more, "
    "such as those of randn";

/// Whether out would pass as well for a mean of V, in which Q and K play no part, although attention is no
/// such mean here. The inputs then cannot show that the kernel used them.
bool passes_as_mean(Device& device, const Problem& problem, const Tensors& tensors, bool on_device);

}  // namespace attn
