#pragma once

// Forms in which a correct kernel may give its LSE, brought to that of the reference.

#include "reference/reference.hpp"

namespace attn {

/// The reference's allowances are those of an LSE in fp32. This gives a copy of one that was kept in `dtype`,
/// with each element moved toward the reference by as much as that may have cost it.
Tensor unround_lse(Device& device, Problem problem, const Tensors& inputs, const TensorView& lse,
                   DType dtype);

/// Under a causal mask, ALiBi may add slope * key in place of -slope * distance. Out is the same, and each
/// row's LSE is larger by slope * the key on its diagonal.
bool counts_alibi_by_key(Device& device, const Problem& problem, const Tensors& tensors,
                         const Reference& reference);
/// A copy of such an LSE without that term.
Tensor lse_by_distance(Device& device, const Problem& problem, const Tensors& tensors);

}  // namespace attn
