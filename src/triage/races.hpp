#pragma once

// What can be learned of a race that struck by itself.

#include "triage/lab.hpp"

namespace attn {

/// The smallest case on which the race was seen to strike again.
Trial smallest_racing_case(Lab& lab, const Failure& race);

/// Tries delays on that case. If some bring the race out, the failure becomes theirs. Otherwise it gets a
/// note on what that suggests.
void locate_race(Lab& lab, Failure& race, const Trial& smallest);

}  // namespace attn
