#pragma once

// Learns what a kernel takes, by a fixed list of calls, so that an audit spends its cases there.

#include <functional>

#include "explore/space.hpp"

namespace attn {

/// Makes one call of the survey. It also sees to the call's refusal or failure.
using SurveyCall = std::function<Observation(const Trial&)>;

/// A small, ordinary problem that the kernel takes. If there is none, the report says why.
std::optional<Problem> find_plain_problem(Runner& runner, const Pins& pins, const SurveyCall& call,
                                          Report& report);

/// Varies one thing at a time. The report's plan gets each declared dtype and feature that the kernel
/// refuses. `expect` first hears of the calls that will be made if the kernel takes them all.
Space survey(Runner& runner, const Pins& pins, const Problem& plain, const SurveyCall& call, Report& report,
             const std::function<void(const Trial&)>& expect = {});

}  // namespace attn
