#pragma once

// The words for one trait or bound.

#include "trial/trial.hpp"
#include "trial/trigger.hpp"

namespace attn {

/// "causal", "a far offset in": true of every trial that has the trait.
const char* name_in_words(Trait trait);
/// With the values that this trial has: "all logits near -120". With `strides`, each tensor's follow its
/// name.
std::string describe(const Need& need, const Trial& trial, const Trigger& trigger, bool strides);
/// "more than 2,048 queries"
std::string describe(const Bound& bound);
const char* name_in_words(Dimension dimension);

/// The flag that rules out the calls with this trait or beyond this bound, or nothing.
std::string flag_against(Trait trait, const Trigger& trigger);
std::string flag_against(const Bound& bound);

}  // namespace attn
