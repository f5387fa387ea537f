#pragma once

// A cache that a call appends to must hold the old rows with the new ones, bit for bit.

#include "stage/stage.hpp"
#include "trial/finding.hpp"

namespace attn {

/// Says where a cache differs from that, after a call on the stage. Writes the inputs anew.
void explain_cache(Device& device, Stage& stage, const Trial& trial, Role role, Finding& finding);
/// For a saved call that has the cache as it was left. `device` reads the saved views.
std::optional<Finding> judge_saved_cache(Device& device, const SavedCase& saved, Role role);

}  // namespace attn
