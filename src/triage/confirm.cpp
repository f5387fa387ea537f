#include <algorithm>

#include "core/stopwatch.hpp"
#include "report/triggers.hpp"
#include "triage/steps.hpp"

namespace attn {
namespace {

Trial with_reruns(Trial trial, int64_t count, double seconds) {
  trial.probe = "race";
  trial.judged = true;
  trial.launch = Launch::plain;
  trial.reruns = {.count = count, .seconds = seconds, .seed = trial.subject.recipe.seed};
  return trial;
}

/// Takes the reruns for the failure if they show a race.
bool shows_race(Runner& runner, Failure& failure, int64_t count, double seconds) {
  if (failure.trial.stepwise) return false;
  const Trial repeated = with_reruns(failure.trial, count, seconds);
  const Observation observation = runner.run(repeated);
  if (!observation.failed() || observation.finding.value().code != Code::race) return false;
  failure = {.trial = repeated, .observation = observation, .settled = true};
  return true;
}

bool strikes_elsewhere(const Observation& first, const Observation& second) {
  const auto place_of = [](const Finding& finding) {
    return std::pair(finding.index, finding.size ? finding.size->elements : 0);
  };
  return place_of(first.finding.value()) != place_of(second.finding.value());
}

Trial with_other_earlier_seeds(Trial trial) {
  const Recipe& last = trial.subject.recipe;
  for (Trial& call : trial.earlier) {
    if (call.subject.recipe != last && call.subject.recipe.seed == last.seed) ++call.subject.recipe.seed;
  }
  return trial;
}

/// Looks for one earlier call, or failing that a run of them, after which the trial fails in a fresh worker.
bool needs_history(Lab& lab, Failure& failure, std::vector<Trial> history) {
  constexpr size_t kSuspects = 6;
  constexpr size_t kLongestRun = 64;
  for (Trial& call : history)
    call = {.subject = call.subject, .natural_order = call.natural_order, .placements = call.placements};
  const int64_t most_bytes = std::max(bytes_of(failure.trial), int64_t{1} << 30);
  std::erase_if(history, [&](const Trial& call) { return bytes_of(call) > most_bytes; });
  const Trial& failing = failure.trial;
  const auto has_shape_of = [&](const Trial& call, Role role) {
    return call.problem().shape_of(role) == failing.problem().shape_of(role);
  };
  // A cache is keyed on the problem or on a shape, and holds what the first such call left, or the latest.
  std::vector<std::vector<Trial>> candidates;
  const auto add = [&](auto call, auto end) {
    if (call != end && std::ranges::count(candidates, std::vector{*call}) == 0) candidates.push_back({*call});
  };
  add(std::ranges::find_if(history, [&](const Trial& call) { return call.problem() == failing.problem(); }),
      history.end());
  std::vector<Trial> suspects(history.rbegin(), history.rend());
  std::ranges::stable_partition(suspects, [&](const Trial& call) {
    return has_shape_of(call, Role::k) || has_shape_of(call, Role::q);
  });
  for (size_t i = 0; i < std::min(suspects.size(), kSuspects); ++i)
    add(suspects.begin() + static_cast<int64_t>(i), suspects.end());
  add(std::ranges::find_if(history, [&](const Trial& call) { return has_shape_of(call, Role::k); }),
      history.end());
  if (history.size() > 1)
    candidates.emplace_back(history.end() - std::min(std::ssize(history), std::ptrdiff_t{kLongestRun}),
                            history.end());
  return std::ranges::any_of(candidates, [&](const std::vector<Trial>& earlier) {
    Trial trial = failure.trial;
    trial.earlier = earlier;
    // Other seeds come first, or the calls would be one once all have normal values. But a cache may be keyed
    // on values that they share.
    const Trial reseeded = with_other_earlier_seeds(trial);
    return lab.attempt(failure, reseeded, Likeness::loose) == Attempt::holds ||
           (reseeded != trial && lab.attempt(failure, trial, Likeness::loose) == Attempt::holds);
  });
}

void call_unrepeatable(Finding& finding, const Observation& rerun) {
  finding.lenient = finding.code == Code::hang;
  finding.code = Code::unrepeatable;
  finding.fit.reset();
  finding.cause.clear();
  finding.mask.reset();
  finding.key =
      std::string(kAnyTensor) + (finding.lenient ? "timeout" : name_of(finding.pass.value_or(Pass::forward)));
  word_unrepeatable(finding, rerun.failed() ? rerun.finding->message : rerun.reason);
}

}  // namespace

Trial with_all_poison(Trial trial, Runner& runner) {
  const auto fill = [&](Area area) {
    if (trial.poison[area] == Poison::kLeftAlone) trial.poison[area] = kNanPoison;
  };
  if (runner.on_gpu()) fill(Area::shared_memory);
  if (runner.abilities().has(ATTN_OWN_OUTPUTS)) fill(Area::own_memory);
  return trial;
}

std::optional<Failure> shows_stale_read(Lab& lab, Trial trial) {
  if (!lab.runner().on_gpu()) return std::nullopt;
  trial.alone = true;
  Failure poisoned{.trial = with_all_poison(trial, lab.runner())};
  poisoned.trial.reruns = {};
  poisoned.trial.launch = Launch::plain;  // In no other do its allocations get poison.
  poisoned.observation = lab.examine_changed(poisoned.trial);
  trial.poison[Area::shared_memory] = 0;
  trial.reruns.disturbed = false;
  if (!poisoned.observation.failed() || !lab.examine_changed(trial).passed()) return std::nullopt;
  return poisoned;
}

Observation confirm_hang(Lab& lab, Trial& trial, const Observation& hang) {
  lab.runner().restart();
  const Stopwatch watch;
  Observation again = lab.with_patience(Patience::generous, [&] { return lab.examine(trial); });
  if (again.shows(Code::hang)) return again;
  if (watch.seconds() > hang.timeout / 4) {
    lab.be_generous();
    return again;
  }
  // It was no slow call. Either the machine stood still, or the kernel deadlocks only now and then.
  const Trial repeated = with_reruns(trial, 2000, 2);
  Observation later = lab.with_patience(Patience::generous, [&] { return lab.runner().run(repeated); });
  if (later.shows(Code::hang)) trial = repeated;
  if (later.shows(Code::hang) || again.finding) return later.shows(Code::hang) ? later : again;
  call_unrepeatable(again.finding.emplace(hang.finding.value()), {});
  return again;
}

std::optional<Observation> passes_afresh(Lab& lab, Trial trial) {
  lab.runner().restart();
  const Observation rerun = lab.examine(trial);
  return rerun.passed() ? std::optional(rerun) : std::nullopt;
}

std::optional<Observation> repeat(Lab& lab, Failure& failure) {
  Runner& runner = lab.runner();
  const Trial plain = failure.trial;
  const bool of_values = failure.symptom().manner == Manner::values;
  const Trial poisoned = of_values ? with_all_poison(plain, runner) : plain;
  runner.restart();
  Trial repeated = poisoned;
  Observation rerun = lab.examine(repeated);
  // Under poison, wrong values can turn out to be unwritten ones, and with a closer look a wrong gradient a
  // wrong mask.
  const bool repeats = rerun.failed() && (look_alike(failure.symptom(), symptom_of(rerun)) ||
                                          (of_values && (rerun.finding->code == Code::unwritten_output ||
                                                         symptom_of(rerun).manner == Manner::values)));
  const bool fits_reruns = bytes_of(plain) < int64_t{4} << 30;
  if (repeats) {
    failure.wanders = !fits_reruns && strikes_elsewhere(failure.observation, rerun);
    failure.trial = repeated, failure.observation = rerun;
  }
  // Another worker, even one that is only starting, may have wiped the poison.
  if (const auto stale = of_values && rerun.passed() ? shows_stale_read(lab, plain) : std::nullopt) {
    failure.trial = stale->trial, failure.observation = stale->observation;
    return std::nullopt;
  }
  if (!repeats) runner.restart();
  if (repeats || (poisoned != plain && lab.attempt(failure, plain, Likeness::loose) == Attempt::holds)) {
    const bool may_vary = !failure.observation.figures.empty() && fits_reruns;
    // Other programs on the card wipe the poison from shared memory at random, which is no race.
    Failure wiped = failure;
    if (int& byte = wiped.trial.poison[Area::shared_memory]; byte != Poison::kLeftAlone) byte = 0;
    if (may_vary && shows_race(runner, wiped, 8, 1)) failure = std::move(wiped);
    return std::nullopt;
  }
  return rerun;
}

bool repeats_after_history(Lab& lab, Failure& failure, std::vector<Trial> history, const Observation& rerun) {
  Runner& runner = lab.runner();
  if (shows_race(runner, failure, 30, 1)) return false;
  if (needs_history(lab, failure, std::move(history))) return true;
  if (shows_race(runner, failure, 5000, 3)) return false;
  call_unrepeatable(failure.observation.finding.value(), rerun);
  failure.trial = with_reruns(failure.trial, 10000, 20);
  failure.settled = true;
  return false;
}

}  // namespace attn
