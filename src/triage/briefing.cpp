#include "triage/briefing.hpp"

#include <algorithm>

#include "probes/probe.hpp"

namespace attn {

const Failure* Briefing::doom_of(const Trial& trial, bool or_fault) const {
  const auto known = std::ranges::find_if(fatal, [&](const Failure& failure) {
    const std::optional<Trait> blamed = failure.blamed();
    if (!has_all(trial, failure.needs, plain)) return false;
    if (failure.symptom().manner == Manner::hang) return true;
    if (!or_fault || !blamed) return false;
    const std::vector<Role> holders = holders_of(*blamed, trial, plain);
    return failure.culprits.empty() || std::ranges::find_first_of(holders, failure.culprits) != holders.end();
  });
  return known == fatal.end() ? nullptr : &*known;
}

Examined Briefing::examine_ahead(Runner& runner, const Trial& trial, bool spares_workers) const {
  if (doom_of(trial, spares_workers) != nullptr) return {trial, Outcome::skipped};
  if (bytes_of(trial) > kLargeTrialBytes) return {trial};
  Trial briefed = trial;
  briefed.shortcuts = shortcuts;
  briefed.effort = effort;
  // A race's bad run stays with the worker that met it, so this one only compiles for it.
  if (trial.reruns.count > 0) {
    briefed.reruns = {};
    briefed.judged = false;
    return {trial, runner.run(briefed).outcome};
  }
  const Observation seen = trial.judged ? examine(runner, briefed) : runner.run(briefed);
  if (seen.outcome == Outcome::undecided) return {trial, seen.outcome};
  return {trial,     seen.outcome, seen,
          shortcuts, effort,       seen.finding ? runner.history() : std::vector<Trial>{}};
}

}  // namespace attn
