#pragma once

#include <algorithm>

#include "explore/pins.hpp"
#include "probes/probe.hpp"

namespace attn {

/// The problems that an audit draws from.
struct Space {
  Pins pins;
  Abilities declared;
  Abilities abilities;  ///< Without what the kernel refused.
  bool gpu = false;
  int64_t free_memory = 0;
  bool compiles = false;  ///< A new shape costs it seconds.
  Problem plain;          ///< One that it takes.
  Problem usual;          ///< Likewise, with as much as it takes of tails, causality, groups and gradients.
  std::vector<DType> dtypes;
  std::vector<int64_t> head_dims;
  std::vector<std::array<int64_t, 2>> dim_pairs;  ///< Where Q and V differ.
  std::vector<int64_t> page_sizes;
  std::vector<std::string> codings;  ///< Of a cache, for a plug-in that takes codes.
  bool decodes = false;           ///< It takes one query against many keys, whatever its multiple of lengths.
  int64_t longest_q = 0;          ///< If not 0, it takes only short queries.
  int64_t backward_multiple = 1;  ///< Of the lengths for which it gives gradients.
  bool always_causal = false;
  uint64_t only_with_causal = 0;         ///< Features that it refuses without a causal mask.
  bool packs_queries_for_pages = false;  ///< With a paged cache, it takes variable-length queries too.
  bool alignment_unknown = false;        ///< It fits neither, so no result is judged by one.

  /// Whether the trial lies within the pins and the declared limits. Its earlier calls differ from it on
  /// purpose, but keep to the pinned dtypes: a library may compile for minutes for another.
  bool admits(const Trial& trial) const {
    const auto has_pinned_dtype = [&](const Trial& call) { return pins.allow(call.problem().dtype); };
    return pins.allow(trial.problem()) && std::ranges::all_of(trial.earlier, has_pinned_dtype) &&
           !broken_limit(declared, trial) && !(alignment_unknown && trial.problem().alignment_matters());
  }
};

}  // namespace attn
