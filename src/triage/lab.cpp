#include "triage/lab.hpp"

#include <algorithm>

#include "probes/probe.hpp"

namespace attn {
namespace {

bool has_history(const Trial& trial) {
  return !trial.earlier.empty() || trial.stepwise || trial.same_objects || trial.interleaved;
}

/// A simpler case may let a cause be named or the mask be read, which is a gain.
bool is_strictly_alike(const Symptom& before, const Symptom& now) {
  if (before.manner != Manner::values) return true;
  if (before.cause) return before.cause == now.cause;
  const bool both_finite = before.code != Code::non_finite_output && now.code != Code::non_finite_output;
  return before.code == now.code || (both_finite && before.code == Code::mismatch);
}

Attempt compare(const Failure& failure, const Observation& observation, Likeness likeness) {
  const Symptom before = failure.symptom();
  const bool shows = observation.failed() || observation.shows(before.code);
  if (!shows) {
    const bool as_far = observation.passed() && !observation.blunt &&
                        !(observation.backward_refused && before.pass == Pass::backward);
    return as_far ? Attempt::gone : Attempt::unclear;
  }
  const Symptom now = symptom_of(observation);
  // The call now gets past the point at which it failed.
  const bool was_stopped = before.manner != Manner::values && failure.observation.figures.empty();
  const bool gets_further = now.pass > before.pass || (was_stopped && !observation.figures.empty()) ||
                            (before.manner == Manner::fault && !observation.fatal);
  if (!look_alike(before, now)) return gets_further ? Attempt::gone : Attempt::unclear;
  if (failure.stands_out && is_far_larger(before, now)) return Attempt::gone;
  return likeness == Likeness::loose || is_strictly_alike(before, now) ? Attempt::holds : Attempt::unclear;
}

}  // namespace

Lab Lab::on(Runner& runner) const {
  Lab lab = *this;
  lab.runner_ = &runner;
  return lab;
}

void Lab::learn_from(const Lab& copy) {
  is_stateful_ = is_stateful_ || copy.is_stateful_;
  shortcuts_ = copy.shortcuts_;
}

Observation Lab::examine(Trial& trial, const Observation* seen) {
  for (const Cause cause : shortcuts_) {
    if (std::ranges::count(trial.shortcuts, cause) == 0) trial.shortcuts.push_back(cause);
  }
  const auto run = [&] { return trial.judged ? attn::examine(*runner_, trial) : runner_->run(trial); };
  Observation observation = seen != nullptr ? *seen : run();
  if (observation.step) trial.subject.edits = *observation.step;
  if (observation.schedule) trial.reruns = *observation.schedule;
  const std::optional<Cause> cause = observation.finding ? observation.finding->fit : std::nullopt;
  // Beside a wrong output, gradients are no evidence of a shortcut.
  if (!cause || !is_shortcut(*cause) || std::ranges::count(shortcuts_, *cause) > 0 || trial.gradients_only)
    return observation;
  // A shortcut will excuse later errors, so every fault that could fit better must have had its turn.
  if (const double effort = trial.effort; effort < 1) {
    trial.effort = 1;
    observation = examine(trial);
    trial.effort = effort;
  } else {
    shortcuts_.push_back(*cause);
  }
  return observation;
}

Observation Lab::examine_changed(Trial& trial) {
  if (!admits(trial)) return {.outcome = Outcome::skipped};
  if (has_history(trial)) runner_->restart();
  trial.sampled = trial.sampled && bytes_of(trial) > 1 << 20;
  return examine(trial);
}

Attempt Lab::attempt(Failure& failure, Trial changed, Likeness likeness) {
  if (has_history(failure.trial)) runner_->restart();
  Observation observation = with_patience(patience_for(failure), [&] { return examine_changed(changed); });
  if (is_stateful_ && observation.failed() && !runner_->history().empty()) {
    runner_->restart();
    observation = with_patience(patience_for(failure), [&] { return examine_changed(changed); });
  }
  const Attempt result = compare(failure, observation, likeness);
  if (result != Attempt::holds) return result;
  // The wait is cut short while a hang is studied.
  if (observation.finding->code == Code::hang)
    observation.finding->message = failure.observation.finding->message;
  failure.trial = std::move(changed);
  failure.observation = std::move(observation);
  return result;
}

Attempt Lab::attempt_closely(Failure& failure, Trial changed, Likeness likeness) {
  const bool is_slight = failure.is_slight() && !changed.subject.source;
  Attempt result = attempt(failure, changed, likeness);
  for (int other = 0; other < 2 && result == Attempt::gone && is_slight; ++other) {
    ++changed.subject.recipe.seed;
    if (attempt(failure, changed, likeness) == Attempt::holds) result = Attempt::holds;
  }
  return result;
}

void Lab::simplify_soundly(Failure& failure, const std::function<void()>& simplify) {
  const Failure before = failure;
  simplify();
  if (is_stateful_ || failure.trial == before.trial || !failure.observation.failed()) return;
  runner_->restart();
  if (Failure scratch = failure; attempt(scratch, failure.trial, Likeness::loose) == Attempt::holds) return;
  is_stateful_ = true;
  failure = before;
  simplify();
}

void Lab::be_generous() { runner_->set_patience(patience_ = Patience::generous); }

Patience Lab::patience_for(const Failure& failure) const {
  return failure.symptom().manner == Manner::hang ? Patience::brief : patience_;
}

}  // namespace attn
