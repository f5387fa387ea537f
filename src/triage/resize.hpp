#pragma once

#include "trial/trial.hpp"
#include "trial/trigger.hpp"

namespace attn {

/// 0 where the problem has no such size, as a ragged one has no single length.
int64_t size_along(const Problem& problem, Dimension dimension);
/// Earlier calls of the same size change along with it.
Trial resized(Trial trial, Dimension dimension, int64_t size);
/// Brings a planted NaN back into tensors that have become smaller.
void keep_nan_inside(Trial& trial);

std::vector<SequenceChoice> sequences_of(const Problem& problem);
/// At most so many sequences, of at most these lengths. A length that is cut keeps its last partial tile.
void cut_sequences(Problem& problem, int64_t batch, int64_t queries, int64_t keys);

}  // namespace attn
