#pragma once

#include "trial/observation.hpp"

namespace attn {

/// Says of a race which warps must be held up, and where, for it to strike.
void word_holds(Finding& finding, const Observation& observation);

}  // namespace attn
