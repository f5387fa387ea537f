#pragma once

#include "io/interpret/fields.hpp"

namespace attn {

/// Completes `saved`, which holds the options and the dtype, with the sizes and tensors that the fields have
/// in one layout. Packed tensors are already split. Throws as `validate` does.
SavedCase read_in_layout(const Fields& fields, Layout layout, SavedCase saved);

}  // namespace attn
