#pragma once

#include "commands/investigator.hpp"

namespace attn {

struct SweepOptions {
  int64_t seeds = 10;
  /// Reruns for each seed. By default 20, or as many more as fit into half a second, up to 2,000.
  std::optional<int64_t> repeats;
  uint64_t seed = 0;
  bool disturb = true;
  Shard shard;
};

/// Judges the trial under each seed, reruns it, and says of each result whether it is bit-exact, drifts
/// within its allowance, or races. On saved tensors the seeds vary only the disturbance.
void sweep(Session& session, const Trial& trial, const SweepOptions& options);

}  // namespace attn
