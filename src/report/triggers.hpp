#pragma once

#include "trial/finding.hpp"
#include "trial/trial.hpp"
#include "trial/trigger.hpp"

namespace attn {

/// Gives a finding the headline that holds its fault and its trigger, and the lines `needs`, `case` and
/// `declare`. Its message so far says what was seen, and its code is the final one.
void word_trigger(Finding& finding, const Trial& trial, const Trigger& trigger, bool fatal);

/// For a failure that was seen once, with what its rerun in a fresh process gave instead, if not a pass.
void word_unrepeatable(Finding& finding, const std::string& instead);

void word_also_faults(Finding& finding);

}  // namespace attn
