#pragma once

#include "trial/observation.hpp"
#include "trial/trial.hpp"

namespace attn {

/// Enters a trial in the report: its counts, its answers to the plan, and whatever kept it from being judged.
void tally(const Trial& trial, const Observation& observation, Report& report);

/// The same for all refusals that differ only in their numbers.
std::string reason_class(const std::string& reason);

}  // namespace attn
