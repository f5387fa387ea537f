#pragma once

#include "commands/investigator.hpp"
#include "explore/plan.hpp"

namespace attn {

struct AuditOptions {
  Pins pins;
  std::vector<Case> workloads;  ///< A task's own. Each must be judged.
  ProbeChoice probes;
  uint64_t seed = 0;
  /// Without either of these two the plan is finished, and what is left of a minute goes to random cases.
  std::optional<double> budget;
  std::optional<int64_t> cases;
  std::optional<int64_t> jobs;  ///< On each device. By default, as many as suit the machine.
  int64_t devices = 1;          ///< They share its cores.
  bool fail_fast = false;       ///< Stops at the first error.
  Shard shard;
  std::vector<std::string> command;  ///< As typed, to be repeated with a correction.
};

void audit(Session& session, const AuditOptions& options);

/// Calls the kernel on small ordinary cases and judges nothing, for a sanitizer to watch.
void exercise(Session& session, const AuditOptions& options);

}  // namespace attn
