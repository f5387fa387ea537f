#pragma once

#include "plugin/attn_check.h"
#include "trial/finding.hpp"
#include "trial/trial.hpp"

namespace attn {

/// The finding for a pass that ended with this status and message. Nothing if it counts as a refusal, as an
/// accident does in the forward pass of any call but plain self-attention, which no kernel may stumble on.
std::optional<Finding> failure_of(const Trial& trial, Pass pass, AttnStatus status,
                                  const std::string& message);

}  // namespace attn
