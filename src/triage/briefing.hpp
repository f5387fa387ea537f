#pragma once

#include "triage/failure.hpp"
#include "trial/runner.hpp"

namespace attn {

/// A trial that another worker has had ahead of its turn.
struct Examined {
  Trial trial;  ///< As it was asked for.
  Outcome outcome = Outcome::called;
  std::optional<Observation> observation;  ///< Absent if the trial is left to the leading worker.
  std::vector<Cause> shortcuts;            ///< These two are as it was judged.
  double effort = 1;
  std::vector<Trial> history;  ///< Of a finding.
};

/// What a casebook knows that bears on the next trial. It is a copy, which any thread may use.
struct Briefing {
  Plain plain;
  std::vector<Cause> shortcuts;
  double effort = 1;
  std::vector<Failure> fatal;  ///< The known hangs and device faults.

  /// The known hang, or with `or_fault` device fault, that the trial would only meet again.
  const Failure* doom_of(const Trial& trial, bool or_fault) const;
  Examined examine_ahead(Runner& runner, const Trial& trial, bool spares_workers) const;
};

}  // namespace attn
