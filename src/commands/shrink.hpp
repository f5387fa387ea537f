#pragma once

#include <span>

#include "commands/triage.hpp"

namespace attn {

/// Makes the failure's sizes smaller while it holds, for up to so long, and notes which of them it needs.
/// It keeps to `head_dims`, if there are any: at others the kernel may be wrong for another reason.
void shrink(Supervisor& supervisor, Failure& failure, double seconds, std::span<const int64_t> head_dims);

}  // namespace attn
