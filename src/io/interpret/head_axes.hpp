#pragma once

#include "io/interpret/fields.hpp"

namespace attn {

/// Gives the heads one axis of their own, where they share the last one with the columns, as in ONNX, or have
/// two, as (KV head, member of its group). Returns the layout if it changed anything.
std::optional<Layout> give_heads_one_axis(Fields& fields);

}  // namespace attn
