#pragma once

#include "io/interpret/fields.hpp"

namespace attn {

/// Finds the dtype that the kernel worked in, which may be narrower than the one stored, and sets
/// `problem.dtype` and `problem.bias`. Afterwards every tensor of the fields is an Array that has a DType.
/// Throws InputError, or Inconclusive for a mix of types that is not modelled.
void settle_precision(Fields& fields, std::optional<DType> stated, Problem& problem);

}  // namespace attn
