#pragma once

// Puts an assessment into words.

#include <functional>

#include "judge/assess.hpp"
#include "trial/observation.hpp"

namespace attn {

/// The finding for a grade other than `within`, with no cause.
Finding finding_for(const Assessment& assessment, const Problem& problem);

/// Sets the observation's finding, with a cause if one fits. A shortcut makes it a warning: one that the
/// diagnosis finds, or those that the kernel is known to take, if they can make every error of this case.
void explain(Device& device, const Assessment& assessment, const Problem& problem, const Tensors& tensors,
             bool on_device, Observation& observation, const std::vector<Cause>& shortcuts = {},
             double effort = 1);

/// A warning if out is within its allowance, yet too small on average, as truncation makes it.
std::optional<Finding> find_shrinkage(Device& device, const Assessment& assessment, const Problem& problem,
                                      const Tensors& tensors, bool on_device);

/// "rows 384 to 511 of 2 of 8 heads". `rows` flags each (batch, head, row) of a tensor of this size, and
/// `locate` says where its elements lie in a larger one.
using Locate = std::function<Dims(const Dims&)>;
std::string describe_rows(const std::vector<uint8_t>& rows, const Dims& size,
                          const Locate& locate = std::identity{});

/// A diagnosis takes the layout in use for bhsd. Where it is bshd, this makes the advice name the other.
void advise_from_bshd(Observation& observation);

}  // namespace attn
