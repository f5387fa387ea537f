#pragma once

#include "io/interpret/fields.hpp"

namespace attn {

/// Sets the options and tables of `saved.problem`, which need no layout, from the fields and then the flags.
/// Throws InputError, or Inconclusive for an option that is not modelled.
void read_stored_options(const Fields& fields, const ProblemFlags& flags, SavedCase& saved);

/// The layout that the file states, if any.
std::optional<Layout> stored_layout(const Fields& fields);

}  // namespace attn
