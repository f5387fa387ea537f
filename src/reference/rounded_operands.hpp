#pragma once

// What the roundings of `computes_of` add to the error model. docs/serving.md derives the terms.

#include "reference/reference.hpp"

namespace attn::reference {

/// The terms that follow from the formats alone.
void allow_for_formats(const Problem& problem, ErrorModel& model);
/// Those that follow from the largest elements of the inputs.
void allow_for_peaks(Device& device, const Problem& problem, const Tensors& inputs, ErrorModel& model);

}  // namespace attn::reference
