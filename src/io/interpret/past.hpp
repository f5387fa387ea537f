#pragma once

#include "io/interpret/fields.hpp"

namespace attn {

/// Puts `past_key` and `past_value`, as (batch, head, row, column), before K and V. The diagonal of row 0 is
/// then the first new key, as in ONNX.
void join_past(Fields& fields);

}  // namespace attn
