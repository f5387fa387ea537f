#pragma once

#include "trial/runner.hpp"

namespace attn {

/// The share of its delayed runs that went wrong. The same call was sound with no holds, so a fault counts.
double strike_rate(const Observation& observation);
/// From this rate on, a schedule is taken to force the race.
inline constexpr double kReliableStrike = 0.5;

/// A trial of the race probe that tries so many schedules of delays on the case, or as many as fit into
/// `seconds`.
Trial with_delays(Trial trial, int64_t schedules, double seconds, uint64_t seed);

/// Judges such a trial. It tries the trial's own holds first, if it has any. A race comes back with the
/// fewest holds that bring it out, as `schedule`, and the trial with that schedule is the last to have run.
/// Where delays cannot be tried, the trial is skipped with a remark.
Observation examine_delays(Runner& runner, const Trial& trial);

}  // namespace attn
