#include "commands/triage.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "core/stopwatch.hpp"
#include "core/text.hpp"
#include "probes/probe.hpp"

namespace attn {
namespace {

using Kind = Trait::Kind;

bool is_about_values(const Observation& observation) {
  const Code code = observation.finding.value().code;
  return !observation.fatal && (code == Code::mismatch || code == Code::wrong_mask ||
                                code == Code::non_finite_output || code == Code::stale_read);
}

bool same_symptom(const Observation& old, const Observation& now) {
  const Finding& before = old.finding.value();
  const Finding& after = now.finding.value();
  if (old.fatal || now.fatal)
    return old.fatal == now.fatal && (before.code == Code::hang) == (after.code == Code::hang);
  if (old.diagnosed()) return before.key == after.key;
  // A simpler case may let a cause be named or the mask be read, which is a gain.
  if (before.code == Code::mismatch && after.code == Code::wrong_mask) return true;
  return (before.code == after.code && before.tensor == after.tensor) ||
         (is_about_values(old) && is_about_values(now) && (now.diagnosed() || before.code == after.code));
}

Observation rerun(Supervisor& supervisor, Trial& trial, int64_t count, double seconds) {
  trial.probe = "race";
  trial.launch = Launch::plain;
  trial.reruns = {.count = count, .seconds = seconds, .seed = trial.subject.recipe.seed};
  return supervisor.run(trial);
}

/// Takes the reruns for the failure if they show a race.
bool shows_race(Supervisor& supervisor, Failure& failure, int64_t count, double seconds) {
  Trial repeated = failure.trial;
  const Observation observation = rerun(supervisor, repeated, count, seconds);
  if (!observation.failed() || observation.finding.value().code != Code::race) return false;
  failure = {.trial = repeated, .observation = observation, .settled = true};
  return true;
}

/// Looks for one earlier call, or failing that a run of them, after which the trial fails in a fresh worker.
bool needs_history(Supervisor& supervisor, Failure& failure, std::vector<Trial> history) {
  constexpr size_t kSuspects = 6;
  constexpr size_t kLongestRun = 64;
  for (Trial& call : history)
    call = {.subject = call.subject, .natural_order = call.natural_order, .placements = call.placements};
  std::erase_if(history, [](const Trial& call) { return bytes_of(call) > 1 << 30; });
  // Caches are keyed on shapes, so calls with the same keys come first, and the latest of those.
  std::vector<Trial> suspects(history.rbegin(), history.rend());
  const Problem& problem = failure.trial.problem();
  std::ranges::stable_partition(suspects, [&](const Trial& call) {
    return call.problem().shape_of(Role::k) == problem.shape_of(Role::k) ||
           call.problem().shape_of(Role::q) == problem.shape_of(Role::q);
  });
  std::vector<std::vector<Trial>> candidates;
  for (size_t i = 0; i < std::min(suspects.size(), kSuspects); ++i) candidates.push_back({suspects[i]});
  const auto first_alike = std::ranges::find_if(history, [&](const Trial& call) {
    return call.problem().shape_of(Role::k) == problem.shape_of(Role::k);
  });
  if (first_alike != history.end()) candidates.push_back({*first_alike});
  if (history.size() > 1)
    candidates.emplace_back(history.end() - std::min(std::ssize(history), std::ptrdiff_t{kLongestRun}),
                            history.end());
  return std::ranges::any_of(candidates, [&](const std::vector<Trial>& earlier) {
    Trial trial = failure.trial;
    trial.earlier = earlier;
    return attempt(supervisor, failure, trial, true) == Attempt::holds;
  });
}

void call_it_race(Failure& failure) {
  Finding& finding = failure.observation.finding.value();
  finding.notes.insert(finding.notes.begin(), {"once", finding.message});
  finding.message = "a call failed, and the same call passes in a fresh process";
  finding.code = Code::race;
  finding.cause.clear();
  finding.mask.reset();
  finding.key = kAnyTensor + std::string(name_of(finding.pass.value_or(Pass::forward)));
  failure.trial.probe = "race";
  failure.trial.reruns = {.count = 10000, .seconds = 20};
  failure.settled = true;
}

/// Returns whether the failure repeats, and can be studied.
bool confirm(Supervisor& supervisor, Failure& failure, const TriageOptions& options) {
  if (failure.symptom().code == Code::hang) return true;
  const Trial plain = failure.trial;
  const Trial poisoned = is_about_values(failure.observation) ? with_all_poison(plain, supervisor) : plain;
  supervisor.restart();
  if (attempt(supervisor, failure, poisoned, true) == Attempt::holds ||
      (poisoned != plain && attempt(supervisor, failure, plain, true) == Attempt::holds)) {
    const bool may_vary = !failure.observation.fatal && bytes_of(plain) < int64_t{4} << 30;
    return !(may_vary && shows_race(supervisor, failure, 8, 1));
  }
  if (options.flaky != nullptr) {
    failure = *options.flaky;
    return false;
  }
  if (shows_race(supervisor, failure, 30, 1)) return false;
  if (needs_history(supervisor, failure, options.history)) return true;
  if (!shows_race(supervisor, failure, 5000, 3)) call_it_race(failure);
  return false;
}

/// Finds the one tensor that a trait matters in, if there is one.
void narrow(Supervisor& supervisor, Failure& failure, const Trait& trait) {
  const std::vector<Role> holders = trait.holders(failure.trial);
  for (const Role suspect : holders.size() > 1 ? holders : std::vector<Role>{}) {
    Trial alone = failure.trial;
    for (const Role other : holders) {
      if (other != suspect) trait.drop(alone, other);
    }
    if (attempt(supervisor, failure, alone, true) == Attempt::holds) return;
  }
}

/// A large case that passes when cut down has overflowed an index. Far strides may show the same in a small
/// one.
void study_large(Supervisor& supervisor, Failure& failure, const TriageOptions& options) {
  const Trial large = failure.trial;
  Trial small = large_trait().without(large);
  if (attempt(supervisor, failure, small, true) != Attempt::passes) return;
  small.placements = {};
  for (const Role role : placed_roles(large.problem(), supervisor.abilities())) {
    if (view_of(large, role).span_bytes() < int64_t{1} << 31) continue;
    Trial far = cut_down(small, 256, supervisor.abilities());
    far.placements[role] = {.far_axis = far.problem().batch > 1 ? kBatch : kRow,
                            .far_reach = int64_t{1} << 32};
    const Observation observation = examine(supervisor, far);
    if (!observation.failed()) continue;
    failure.culprit = role;
    if (!options.simplify) break;
    failure = {.trial = far, .observation = observation};
    return;
  }
  failure.needs = {&large_trait()};
  failure.settled = true;
}

bool applies(const Trait& trait, const Failure& failure, const TriageOptions& options) {
  if (trait.kind == Kind::problem && !options.simplify) return false;
  if (trait.kind == Kind::poison && !is_about_values(failure.observation)) return false;
  return &trait != &large_trait() && trait.in(failure.trial);
}

/// Each fatal run costs a worker, and most faults of a call have nothing to do with the problem's options.
void drop_all_options(Supervisor& supervisor, Failure& failure) {
  Trial bare = failure.trial;
  std::vector<std::string> dropped;
  for (const Trait& trait : all_traits()) {
    if (trait.kind != Kind::problem || !trait.in(bare) ||
        broken_limit(supervisor.abilities(), trait.without(bare)))
      continue;
    bare = trait.without(bare);
    dropped.emplace_back(trait.name);
  }
  if (!dropped.empty() && attempt(supervisor, failure, bare) == Attempt::holds)
    failure.irrelevant = std::move(dropped);
}

/// Works on a copy, since a failure that holds among zeros is better shown among poison.
bool needs_poison(Supervisor& supervisor, Failure failure) {
  Trial clean = failure.trial;
  clean.poison = clean.poison.replaced_by(0);
  return is_about_values(failure.observation) && attempt(supervisor, failure, clean, true) == Attempt::passes;
}

/// Where the case fails on ordinary values too, whatever the unusual ones did says nothing of its own.
void prefer_ordinary_values(Supervisor& supervisor, Failure& failure) {
  Trial ordinary = failure.trial;
  ordinary.subject.nan.reset();
  ordinary.subject.recipe.family = Family::normal;
  if (ordinary != failure.trial && !failure.observation.fatal) attempt(supervisor, failure, ordinary, true);
}

/// A shortcut does not fit every case that it spoils. Where it fits the same call on plain tensors, and errs
/// about as much there, their layout is not to blame.
bool is_just_a_shortcut(Supervisor& supervisor, Failure& failure) {
  if (failure.symptom().code != Code::mismatch || failure.observation.diagnosed()) return false;
  const Trial plain = with_plain_tensors(failure.trial);
  if (plain == failure.trial) return false;
  const Observation other = examine(supervisor, plain);
  if (!other.finding || other.finding->code != Code::low_precision ||
      2 * largest_typical(other.figures) < largest_typical(failure.observation.figures))
    return false;
  failure = {.trial = plain, .observation = other, .settled = true};
  return true;
}

void drop_needless(Supervisor& supervisor, Failure& failure, const TriageOptions& options) {
  const Stopwatch watch;
  if (options.simplify) {
    prefer_ordinary_values(supervisor, failure);
    drop_all_options(supervisor, failure);
  }
  const bool poison_matters = needs_poison(supervisor, failure);
  for (const Trait& trait : all_traits()) {
    if (!options.simplify && trait.name == std::string_view("dropout") && trait.in(failure.trial)) {
      // The case stays as it was given, but a backward pass with another mask is still told from a wrong one.
      Failure scratch = failure;
      if (attempt(supervisor, scratch, trait.without(failure.trial)) == Attempt::passes)
        failure.needs.push_back(&trait);
    }
    // A far offset leaves gaps of its own.
    if (trait.key == std::string_view("gaps") && failure.is_needed("a far offset in")) continue;
    if (!applies(trait, failure, options) || (trait.kind == Kind::poison && !poison_matters) ||
        watch.seconds() > options.seconds)
      continue;
    const Attempt result =
        attempt(supervisor, failure, trait.without(failure.trial), trait.kind != Kind::problem);
    if (result == Attempt::holds && trait.kind == Kind::problem) failure.irrelevant.emplace_back(trait.name);
    // Turning a fault into something milder counts as needing the trait.
    if (result == Attempt::passes ||
        (result == Attempt::unclear && failure.observation.fatal && trait.kind == Kind::tensor)) {
      failure.needs.push_back(&trait);
      if (trait.kind == Kind::tensor) narrow(supervisor, failure, trait);
    }
  }
  std::erase_if(failure.needs, [&](const Trait* trait) { return !trait->in(failure.trial); });
}

bool leaks_only_nan(Supervisor& supervisor, const Failure& failure) {
  if (failure.blamed() == nullptr || failure.blamed()->kind != Kind::poison ||
      failure.trial.poison[Area::slots] != kNanPoison)
    return false;
  Trial junk = failure.trial;
  junk.probe = "poison";
  junk.poison[Area::slots] = kJunkPoison;
  return examine(supervisor, junk).passed();
}

}  // namespace

Trial with_all_poison(Trial trial, Supervisor& supervisor) {
  const auto fill = [&](Area area) {
    if (trial.poison[area] == Poison::kLeftAlone) trial.poison[area] = kNanPoison;
  };
  if (supervisor.on_gpu()) fill(Area::shared_memory);
  if (supervisor.abilities().has(ATTN_OWN_OUTPUTS)) fill(Area::own_memory);
  return trial;
}

Attempt attempt(Supervisor& supervisor, Failure& failure, const Trial& changed, bool any_symptom) {
  if (!failure.trial.earlier.empty() || !changed.earlier.empty()) supervisor.restart();
  Observation observation = examine(supervisor, changed);
  if (!observation.failed()) {
    const bool as_far =
        observation.passed() && !(observation.backward_refused && failure.symptom().pass == Pass::backward);
    return as_far ? Attempt::passes : Attempt::unclear;
  }
  const bool both_mild = !observation.fatal && !failure.observation.fatal;
  if (!same_symptom(failure.observation, observation) && !(any_symptom && both_mild)) return Attempt::unclear;
  // The wait is cut short while a hang is studied.
  if (observation.finding->code == Code::hang && observation.finding->pass == failure.symptom().pass) {
    observation.finding->message = failure.symptom().message;
  }
  failure.trial = changed;
  failure.observation = std::move(observation);
  return Attempt::holds;
}

Failure triage(Supervisor& supervisor, const Trial& trial, const Observation& observation,
               const TriageOptions& options) {
  Failure failure{.trial = trial, .observation = observation};
  failure.settled = failure.symptom().code == Code::race;
  if (failure.settled) return failure;
  failure.trial.reruns = {};
  if (!confirm(supervisor, failure, options)) return failure;
  if (large_trait().in(failure.trial)) study_large(supervisor, failure, options);
  if (failure.settled || is_just_a_shortcut(supervisor, failure)) return failure;
  drop_needless(supervisor, failure, options);
  failure.nan_only = leaks_only_nan(supervisor, failure);
  return failure;
}

}  // namespace attn
