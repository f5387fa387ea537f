#pragma once

// Saved tensors that have the shape of a result, but not its name.

#include "judge/stored.hpp"

namespace attn {

/// The case with this tensor as `role`, and no other result.
SavedCase with_result(const SavedCase& saved, const OtherResult& other, Role role);

/// Judges each of `saved.other_results` as the result that it is nearest to, and sets its `role`.
void judge_other_results(Device& device, SavedCase& saved, const StoredOptions& options, Report& report);

}  // namespace attn
