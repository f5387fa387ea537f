#pragma once

#include <map>

#include "tests/kernels/plain.hpp"

namespace attn::kernels::test {

/// Runs something on a kernel, and says whether it behaved.
using Witness = std::function<bool(const Plugin&)>;

inline bool runs_right(Call& call, const std::function<void(AttnCall&)>& edit = [](AttnCall&) {}) {
  return call.run(edit) == ATTN_OK && differences_from_plain(call).empty();
}

/// For the defects of codes, new rows, lists and merges, by their names.
std::map<std::string, Witness> serving_witnesses();

}  // namespace attn::kernels::test
