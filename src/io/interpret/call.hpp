#pragma once

#include "io/interpret/fields.hpp"

namespace attn {

/// Every way to read the fields as an attention call. Throws as read_calls does.
SavedCall interpret_call(Fields fields, const ReadOptions& options);

}  // namespace attn
