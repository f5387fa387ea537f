#pragma once

// Findings that 0.1.0 stored have no `trigger` and no `size`. These read both from the fields that they have.

#include "trial/finding.hpp"

namespace attn {

bool has_legacy_trigger(const Finding& stored, const Finding& found);
bool has_outgrown_legacy(const Finding& stored, const Finding& found);

}  // namespace attn
