#pragma once

#include "io/interpret/fields.hpp"
#include "io/interpret/items.hpp"

namespace attn {

/// Sorts items into calls, one for each place that holds a Q; every other item goes to the calls nearest to
/// it. Loads the items that have a meaning. Throws InputError; `source` stands for all the files together.
std::vector<Fields> group_calls(const std::vector<Item>& items, const std::string& source, bool is_latent);

}  // namespace attn
