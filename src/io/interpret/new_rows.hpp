#pragma once

// A saved call that appends: the cache before it, the new rows, and perhaps the cache after it.

#include "io/interpret/axes.hpp"

namespace attn {

/// Moves the entries of such a call to `fields.appended`, if it is one. Throws Inconclusive for new rows that
/// the kernel would have to convert.
void set_new_rows_apart(Fields& fields);
/// Makes the stored lengths count the new rows, once the queries' sizes are known.
void count_new_rows(const Fields& fields, Problem& problem);
/// Replaces K and V by copies that hold the new rows, and adds the caches after the call. Throws InputError.
void put_new_rows(const Fields& fields, Order queries, Order keys, SavedCase& saved);

}  // namespace attn
