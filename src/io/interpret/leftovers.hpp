#pragma once

// Entries whose names say nothing certain: further results, and options that are not understood.

#include "io/interpret/fields.hpp"
#include "io/interpret/items.hpp"

namespace attn {

/// Adds an item that has no part in the call by its name. `shared` says that other calls get it too.
void add_leftover(const Item& item, bool shared, Fields& fields);

/// The views that an array has as each result. Absent where its shape does not fit.
using ResultViews = std::function<Tensors(const Field&)>;

/// Sorts the leftovers of one reading into other results, unknown options and the sentence "not used".
void place_leftovers(const Fields& fields, const ResultViews& views_of, SavedCase& saved);

}  // namespace attn
