#pragma once

// Learns what a kernel takes, by a fixed list of calls, so that an audit spends its cases there.

#include "commands/investigator.hpp"
#include "commands/pins.hpp"

namespace attn {

/// The problems that an audit draws from.
struct Space {
  Pins pins;
  Abilities abilities;  ///< Without what the kernel refused.
  bool gpu = false;
  Problem plain;  ///< One that it takes.
  std::vector<DType> dtypes;
  std::vector<int64_t> head_dims;
  std::vector<std::array<int64_t, 2>> dim_pairs;  ///< Where Q and V differ.
  std::vector<int64_t> page_sizes;
  bool decodes = false;   ///< It takes one query against many keys, whatever its multiple of lengths.
  int64_t longest_q = 0;  ///< If not 0, it takes only short queries.
  bool always_causal = false;
  bool packs_queries_for_pages = false;  ///< With a paged cache, it takes variable-length queries too.
};

/// A small, ordinary problem that the kernel takes. If there is none, the report says why.
std::optional<Problem> find_plain_problem(Session& session, const Pins& pins);

/// Varies one thing at a time. Failures go to `failed`. After `compile_seconds` of compiling, the remaining
/// head sizes are left out.
Space survey(Session& session, const Pins& pins, const Problem& plain, double compile_seconds,
             const std::function<void(const Trial&, const Observation&)>& failed);

}  // namespace attn
