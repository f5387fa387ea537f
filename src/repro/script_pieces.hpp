#pragma once

// The parts of a standalone script, as Python source. Tensors are named as their roles, and have four axes.

#include "core/trial.hpp"

namespace attn::script {

/// As a Python literal.
std::string quoted(const std::string& text);

/// The function `place`, which the inputs call for a tensor that is not contiguous.
std::string place_source();
/// Binds each input. Generated ones have the trial's distribution, and PyTorch's random numbers.
std::string inputs_source(const Trial& trial, const std::string& case_file);
/// ", bias=bias", and whatever else `attention` takes after q, k and v.
std::string further_arguments(const Problem& problem);

/// The function `reference(q, k, v)`, with only the terms that the problem has. It reads `keep` for dropout.
std::string reference_source(const Problem& problem);
/// For a ragged problem: `rows_of(x, i)` and `keys_of(x, i)` cut out sequence i, and `unused(x, cut)` marks
/// the rows of no sequence.
std::string sequences_source(const Problem& problem);

}  // namespace attn::script
