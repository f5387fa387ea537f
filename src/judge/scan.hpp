#pragma once

#include "attention/problem.hpp"
#include "device/device.hpp"
#include "io/saved_case.hpp"
#include "trial/report.hpp"

namespace attn {

/// A finding if the live part of the tensor holds NaN or Inf. -inf in a bias or a sink does not count,
/// nor does an infinite LSE.
std::optional<Finding> scan_tensor(Device& device, const Problem& problem, Role role,
                                   const TensorView& tensor);

/// The same for a tensor on the host that is part of no call. One with no role may be a mask, so it may hold
/// -inf.
std::optional<Finding> scan_named(Device& host, const NamedTensor& tensor);

/// "[1, 70, 5]": an index into the tensor's view, as its file has the axes.
std::string saved_position(const NamedTensor& tensor, Dims index);

}  // namespace attn
