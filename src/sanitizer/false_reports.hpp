#pragma once

#include "sanitizer/tool_run.hpp"
#include "trial/finding.hpp"

namespace attn::sanitizer {

/// Turns the finding into a warning if NVIDIA's release notes list false reports of its kind, for that
/// version and for instructions that the program was seen to use.
void doubt_if_listed_as_false(Finding& finding, const std::string& version, const Outcome& run);

}  // namespace attn::sanitizer
