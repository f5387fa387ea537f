#pragma once

#include "trial/runner.hpp"

namespace attn {

/// A trial of the race probe that tries so many schedules of delays on the case, or as many as fit into
/// `seconds`.
Trial with_delays(Trial trial, int64_t schedules, double seconds, uint64_t seed);

/// Judges such a trial. It tries the trial's own holds first, if it has any. A race comes back with the
/// fewest holds that bring it out, as `schedule`, and the trial with that schedule is the last to have run.
/// Where delays cannot be tried, the trial is skipped with a remark.
Observation examine_delays(Runner& runner, const Trial& trial);

}  // namespace attn
