#pragma once

#include "explore/space.hpp"

namespace attn {

/// --probe and --skip.
struct ProbeChoice {
  std::vector<std::string> only;
  std::vector<std::string> skipped;

  bool is_requested(std::string_view name) const;
  /// `by_default` applies when none is requested.
  bool includes(std::string_view name, bool by_default = true) const;
  /// Each requested probe must judge a case.
  void require(Coverage& coverage) const;
};

/// A few trials of one probe.
using PlannedCase = std::vector<Trial>;

/// The cases that every audit of this space runs before it searches at random. Only their values depend on
/// the seed. Each probe has a case near the start, and a kernel that compiles gets few shapes.
std::vector<PlannedCase> make_plan(const Space& space, const ProbeChoice& choice, uint64_t seed);

/// Ordinary calls that have each pinned value at least once.
std::vector<Trial> pinned_trials(const Space& space, uint64_t seed);

/// What the probe may know when it has had `turn` cases.
Scope scope_for(const Space& space, const Probe& probe, const ProbeChoice& choice, int64_t turn);

}  // namespace attn
