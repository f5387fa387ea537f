#pragma once

// The forms in which serving engines hold K and V.

#include "attention/option.hpp"
#include "io/interpret/fields.hpp"

namespace attn {

/// Makes q and k of a latent call's split tensors, and v of k's first columns where there is none.
void unfold_latent(Fields& fields, const ProblemFlags& flags);
/// Turns lists of slots for each query into sequences with pages of one key.
void unfold_index_lists(Fields& fields);

}  // namespace attn
