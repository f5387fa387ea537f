#pragma once

// The steps from a failing trial to a finding that can be believed, in their order.

#include "triage/lab.hpp"

namespace attn {

/// Tells a hang from a slow kernel or machine, in a fresh process with more time. Returns what the trial
/// comes to: the hang, or its results.
Observation confirm_hang(Lab& lab, Trial& trial, const Observation& hang);

/// Repeats the failure in a fresh process, where it may be settled as a race. Returns the rerun if the
/// failure does not show in it.
std::optional<Observation> repeat(Lab& lab, Failure& failure);
/// What the trial gives in a fresh process, if it passes there.
std::optional<Observation> passes_afresh(Lab& lab, Trial trial);

/// What other kernels leave in shared memory changes from run to run, where a true race would show among
/// zeros too. Returns the trial as it fails under poison, if that is all there is to it.
std::optional<Failure> shows_stale_read(Lab& lab, Trial trial);

/// For a failure that did not show in `rerun`: whether it repeats after some of the calls in `history`. If
/// not, it is settled as a race or as unrepeatable.
bool repeats_after_history(Lab& lab, Failure& failure, std::vector<Trial> history, const Observation& rerun);

/// Takes from the trial each trait that the failure does not need, and lists those that it does.
void isolate(Lab& lab, Failure& failure);

/// Keeps the failure's cause only if it fits a second case, large enough that it cannot fit by chance.
void confirm_cause(Lab& lab, Failure& failure);

/// Makes the failure's sizes smaller while it holds, for up to so long, and notes which of them it needs. It
/// takes on none of the `foreign` sets of traits, which bring out other faults.
void shrink(Lab& lab, Failure& failure, double seconds, const std::vector<std::vector<Trait>>& foreign);

/// Memory that was left alone holds whatever came before, which would look like a race.
Trial with_all_poison(Trial trial, Runner& runner);

}  // namespace attn
