#pragma once

#include "commands/investigator.hpp"
#include "commands/pins.hpp"

namespace attn {

/// --probe and --skip.
struct ProbeChoice {
  std::vector<std::string> only;
  std::vector<std::string> skipped;

  bool is_requested(std::string_view name) const;
  /// `by_default` applies when none is requested.
  bool includes(std::string_view name, bool by_default) const;
  /// Doubts the report for each requested probe that judged nothing.
  void require_reached(Report& report) const;
};

struct AuditOptions {
  Pins pins;
  ProbeChoice probes;
  uint64_t seed = 0;
  double budget = 60;
  std::optional<int64_t> cases;  ///< Takes the budget's place.
  bool fail_fast = false;        ///< Stops at the first error.
  Shard shard;
  bool for_sanitizer = false;        ///< Small ordinary cases, which are called and not judged.
  std::vector<std::string> command;  ///< As typed, to be repeated with a correction.
};

void audit(Session& session, const AuditOptions& options);

}  // namespace attn
