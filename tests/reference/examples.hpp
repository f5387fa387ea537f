#pragma once

#include "reference/reference.hpp"

namespace attn::testing {

/// The arguments of compute_reference, with the inputs in host memory.
struct Example {
  Problem problem;
  ErrorModel model;
  Tensors inputs;
  PerRole<std::vector<std::byte>> memory;
};

// The functions that examples have, written a second time as plain code.
bool example_mask(int64_t batch, int64_t head, int64_t row, int64_t key);
/// What the score function adds, or multiplies by in odd heads.
double example_term(int64_t head, int64_t row, int64_t key);
void add_mask_function(Problem& problem);
void add_score_function(Problem& problem);

/// Normal inputs, each laid out in its own way, with NaN in the gaps and in the slots of no sequence.
/// With an even seed the rows are dense and aligned, as the GPU's lean kernels need.
Example example_of(const Problem& problem, uint64_t seed);
/// A small problem with any of the options and error models.
Example random_example(uint64_t seed);
/// Multiplies an input, and rounds it again.
void scale_input(Example& example, Role role, double factor);

}  // namespace attn::testing
