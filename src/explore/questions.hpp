#pragma once

// The questions that trials put to a kernel. A trial answers only those that it really asked.

#include "explore/pins.hpp"
#include "trial/observation.hpp"
#include "trial/trial.hpp"

namespace attn {

/// Puts in the plan what the trial asks about: its probe, passes, results, dtype and options.
void pose_questions(const Trial& trial, Coverage& coverage);
/// Each pinned value must be judged.
void require_pins(const Pins& pins, Coverage& coverage);
void require_probe(const std::string& name, Coverage& coverage);
void require_pass(Pass pass, Coverage& coverage);

void answer_questions(const Trial& trial, const Observation& observation, Coverage& coverage);
/// For a call of the survey that was not taken: it speaks only of what sets it apart from the `plain`
/// problem.
void answer_by_refusal(const Trial& trial, const Problem& plain, const Observation& observation,
                       Coverage& coverage);

}  // namespace attn
