#pragma once

#include "commands/traits.hpp"
#include "runner/supervisor.hpp"

namespace attn {

/// A trial that fails, and what is known of why.
struct Failure {
  Trial trial;
  Observation observation;          ///< As the trial gives it, before any trait has renamed it.
  std::vector<const Trait*> needs;  ///< In the order of all_traits().
  std::vector<std::string> size_needs;
  std::vector<std::string> irrelevant;
  std::optional<Role> culprit;  ///< The tensor that a large case overflows in.
  bool settled = false;         ///< It does not repeat, or is too large, so it is studied no further.
  bool nan_only = false;        ///< It needs NaN in unused slots, and finite junk there is harmless.

  const Finding& symptom() const { return observation.finding.value(); }
  bool is_needed(std::string_view trait_name) const;
  /// The needed trait that names the fault, if it is one of the call.
  const Trait* blamed() const;
  Finding conclusion() const;
  /// Whether it is only another effect of what `known` names better.
  bool follows_from(const Failure& known) const;
};

struct TriageOptions {
  bool simplify = true;        ///< Drop options of the problem too, and not only traits of the call.
  double seconds = 30;         ///< After so long, the remaining traits stay.
  std::vector<Trial> history;  ///< The calls that the worker had made before.
  const Failure* flaky =
      nullptr;  ///< A known race or dependence on history, which explains what does not repeat.
};

/// Confirms a failure in a fresh worker, and finds the traits that it needs.
Failure triage(Supervisor& supervisor, const Trial& trial, const Observation& observation,
               const TriageOptions& options);

/// Memory that was left alone holds whatever came before, which would look like a race.
Trial with_all_poison(Trial trial, Supervisor& supervisor);

/// Runs a changed trial, and takes it for the failure's own if it fails in the same way.
enum class Attempt { holds, passes, unclear };
Attempt attempt(Supervisor& supervisor, Failure& failure, const Trial& changed, bool any_symptom = false);

}  // namespace attn
