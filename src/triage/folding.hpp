#pragma once

#include "triage/failure.hpp"

namespace attn {

/// Whether a studied failure is only another effect of the fault that `known` names at least as well.
bool folds_into(const Failure& failure, const Failure& known, const Plain& plain);

}  // namespace attn
