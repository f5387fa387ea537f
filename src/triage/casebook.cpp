#include "triage/casebook.hpp"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "core/error.hpp"
#include "core/thresholds.hpp"
#include "triage/folding.hpp"
#include "triage/steps.hpp"

namespace attn {
namespace {

/// A known fault may strike hundreds of trials, and a new one gets smaller as it is studied.
constexpr double kEffortOnSight = 0.005;
constexpr double kEffortInStudy = 0.1;

uint32_t bit_of(DType dtype) { return 1U << static_cast<int>(dtype); }

/// What must go from a trial for the known fault to go from it.
std::vector<Trait> trigger_of(const Failure& known, const Plain& plain) {
  std::vector<Trait> traits = known.needs;
  std::erase(traits, Trait::backward);
  if (const auto blamed = known.blamed()) {
    // Its other needs may be those of one case alone, unless they make it matter less.
    std::erase_if(traits, [&](Trait trait) {
      return trait != blamed && reach_of(trait, known.trial, plain) == Reach::ordinary;
    });
  }
  return traits;
}

Trial without_trigger(const Failure& known, Trial trial, const Plain& plain) {
  const std::optional<Trait> blamed = known.blamed();
  if (blamed && rule_of(*blamed).code == Code::out_of_bounds) {
    // Two tensors that are overrun are two faults.
    for (const Role role : holders_of(*blamed, known.trial, plain)) rule_of(*blamed).drop(trial, role, plain);
    return trial;
  }
  for (const Trait trait : blamed ? std::vector{*blamed} : trigger_of(known, plain))
    trial = without(trial, trait, plain);
  return trial;
}

/// Without any trait but those in `kept`, as far as the kernel's limits allow.
Trial stripped(Trial trial, std::span<const Trait> kept, Lab& lab) {
  for (const TraitRule& rule : trait_rules()) {
    if (rule.trait == Trait::backward || rule.kind == TraitRule::Kind::poison) continue;
    const Trial changed = without(trial, rule.trait, lab.plain());
    if (has_all(changed, kept, lab.plain()) && lab.admits(changed)) trial = changed;
  }
  return trial;
}

void add_culprits(Failure& failure, const std::vector<Role>& tensors) {
  for (const Role role : tensors) {
    if (std::ranges::count(failure.culprits, role) == 0) failure.culprits.push_back(role);
  }
}

void absorb(Casebook::Entry& known, const Casebook::Entry& other) {
  known.occurrences += other.occurrences;
  known.failure.also_faults |= other.failure.observation.fatal && !known.failure.observation.fatal;
  // An odd pitch is one way to give rows an odd address.
  const auto blamed_in = [](const Failure& failure) {
    return failure.blamed() == Trait::unaligned_pitch ? Trait::unaligned_address : failure.blamed();
  };
  if (blamed_in(known.failure) == blamed_in(other.failure))
    add_culprits(known.failure, other.failure.culprits);
}

/// A wrong out spoils dq and dk through D, and wrong weights spoil all three. None spoils just one.
bool is_lopsided(const Symptom& symptom) {
  const std::array excess{symptom.excess[Role::dq], symptom.excess[Role::dk], symptom.excess[Role::dv]};
  return std::ranges::count_if(excess, [](double ratio) { return ratio > 0 && ratio <= 1; }) == 2 &&
         std::ranges::max(excess) > threshold::kFarLarger * threshold::kFarLarger;
}

bool is_flaky(const Failure& failure, const Plain& plain) {
  const Finding finding = conclude(failure, plain);
  return finding.is_error() && (finding.code == Code::race || finding.code == Code::history_dependent ||
                                finding.code == Code::unrepeatable);
}

}  // namespace

double Casebook::effort() const {
  const auto spoils_values = [](const Entry& entry) {
    return entry.failure.observation.failed() && entry.failure.symptom().manner == Manner::values;
  };
  return std::ranges::any_of(entries_, spoils_values) ? kEffortOnSight : kEffortInStudy;
}

Briefing Casebook::briefing() const {
  Briefing briefing{lab_.plain(), lab_.shortcuts(), effort()};
  for (const Entry& entry : entries_) {
    const Manner manner = entry.failure.symptom().manner;
    if (manner == Manner::hang || manner == Manner::fault) briefing.fatal.push_back(entry.failure);
  }
  return briefing;
}

Observation Casebook::examine(Trial& trial, const Examined* ahead) {
  if (lab_.simplifies()) trial.effort = effort();
  const Observation* seen = ahead != nullptr && ahead->observation ? &*ahead->observation : nullptr;
  const bool stands =
      seen != nullptr && (!seen->finding || seen->fatal ||
                          (ahead->effort == trial.effort && ahead->shortcuts == lab_.shortcuts()));
  Observation observation = lab_.examine(trial, stands ? seen : nullptr);
  // It may have needed that worker's earlier calls.
  const bool was_lost = seen != nullptr && !stands && seen->failed() && !observation.finding;
  if (was_lost) observation = lab_.examine(trial, seen);
  history_elsewhere_ = stands || was_lost ? std::optional(ahead->history) : std::nullopt;
  if (observation.shows(Code::hang) && briefing().doom_of(trial, false) == nullptr)
    observation = confirm_hang(lab_, trial, observation);
  if (is_another_dtype(trial, observation))
    return {.outcome = Outcome::refused, .reason = observation.finding->message};
  if (observation.outcome == Outcome::called && !observation.shows(Code::exception))
    taken_dtypes_ |= bit_of(trial.problem().dtype);
  return observation;
}

bool Casebook::is_another_dtype(const Trial& trial, const Observation& observation) {
  const std::optional<Finding>& finding = observation.finding;
  if (!finding || finding->code != Code::exception || finding->pass != Pass::forward ||
      (taken_dtypes_ & bit_of(trial.problem().dtype)) != 0)
    return false;
  return std::ranges::any_of(std::array{DType::f32, DType::f16, DType::bf16}, [&](DType dtype) {
    Trial other = without(trial, Trait::dtype, {.dtype = dtype});
    other.judged = other.problem().backward = false;
    return dtype != trial.problem().dtype && lab_.runner().run(other).passed();
  });
}

Casebook::Entry* Casebook::consider(const Trial& trial, const Observation& observation, int64_t number,
                                    const std::function<void(Study&)>& run) {
  if (!observation.finding) return nullptr;
  Failure failure{.trial = trial, .observation = observation};
  failure.trial.judged = true;
  try {
    std::vector<Trial> history = history_elsewhere_ ? *history_elsewhere_ : lab_.runner().history();
    if (Entry* known = attribute(failure)) {
      ++known->occurrences;
      return nullptr;
    }
    Study study = study_of(failure);
    run ? run(study) : study.run(lab_.runner());
    failure = finish(study, std::move(history));
    // Its first case may have had values that hide a fault of the forward pass, or have looked like no race.
    const bool turned_race =
        failure.symptom().code == Code::race && symptom_of(observation).code != Code::race;
    Entry* known = turned_race ? stale_read_behind(failure) : nullptr;
    if (!failure.settled) known = forward_fault_behind(failure);
    if (known != nullptr) {
      ++known->occurrences;
      return nullptr;
    }
  } catch (const Inconclusive&) {
    // It is not known to fail without its extreme values, so it is no error yet.
    std::vector<Trait> needs;
    for (const TraitRule& rule : trait_rules()) {
      if (is_extreme_value(rule.trait) && has_trait(trial, rule.trait, lab_.plain()))
        needs.push_back(rule.trait);
    }
    add({.failure = {.trial = trial, .observation = observation, .needs = needs, .settled = true},
         .number = number,
         .is_studied = false});
    throw;
  }
  return add({std::move(failure), number});
}

/// May leave the sighting with a trial in which no known fault shows.
Casebook::Entry* Casebook::attribute(Failure& sighting) {
  // A result that is wrong anyway need not spread a NaN rightly either, and the keys that it loses look
  // dropped.
  const bool of_dropout = sighting.symptom().code == Code::bad_dropout;
  if ((sighting.trial.subject.nan || of_dropout) && lab_.simplifies()) {
    Trial simpler = without(sighting.trial, of_dropout ? trait_of(kDropout) : Trait::nan_input, {});
    if (of_dropout) simpler.mask_reading = MaskReading::always;
    const Observation observation = lab_.examine_changed(simpler);
    if (observation.failed()) sighting = {.trial = simpler, .observation = observation};
  }
  for (Entry& entry : entries_) {
    if (explains(entry.failure, sighting)) return &entry;
  }
  if (Entry* known = forward_fault_behind(sighting)) return known;
  if (Entry* known = stale_read_behind(sighting)) return known;
  // Elements that are never written hold old values, which look like any other fault until they are poisoned.
  const auto is_unwritten = [](const Entry& entry) {
    return entry.failure.symptom().code == Code::unwritten_output;
  };
  Trial poisoned = with_all_poison(sighting.trial, lab_.runner());
  const bool may_be_unwritten =
      sighting.symptom().code == Code::race ||
      (sighting.symptom().manner == Manner::values && std::ranges::any_of(entries_, is_unwritten));
  poisoned.launch = Launch::plain;
  if (!may_be_unwritten || poisoned == sighting.trial) return nullptr;
  poisoned.reruns = {};
  const Observation observation = lab_.examine_changed(poisoned);
  if (!observation.finding || observation.finding->code != Code::unwritten_output) return nullptr;
  sighting = {.trial = poisoned, .observation = observation};
  return attribute(sighting);
}

Casebook::Entry* Casebook::forward_fault_behind(const Failure& sighting) {
  const auto known = std::ranges::find_if(
      entries_, [&](const Entry& entry) { return follows_from_forward(entry.failure, sighting); });
  return known == entries_.end() ? nullptr : &*known;
}

/// What other kernels leave in shared memory changes from run to run, and on a shared card they wipe our
/// poison and our zeros too. So a race is also the known stale read if it goes away with the rest of that
/// one's trigger.
Casebook::Entry* Casebook::stale_read_behind(const Failure& sighting) {
  const auto known = std::ranges::find(entries_, Trait::poisoned_shared_memory,
                                       [](const Entry& entry) { return entry.failure.blamed(); });
  const bool is_race = sighting.symptom().code == Code::race;
  if (known == entries_.end() || (!is_race && sighting.symptom().manner != Manner::values)) return nullptr;
  if (shows_stale_read(lab_, sighting.trial)) return &*known;
  Trial rest = sighting.trial;
  for (const Trait trait : known->failure.needs) {
    if (!rule_of(trait).is_of_call() && trait != Trait::backward) rest = without(rest, trait, lab_.plain());
  }
  return is_race && rest != sighting.trial && lab_.examine_changed(rest).passed() ? &*known : nullptr;
}

/// A failure is a known one if it has that one's cause, or if it goes away with that one's trigger.
bool Casebook::explains(Failure& known, Failure& sighting) {
  const Plain& plain = lab_.plain();
  const Symptom before = known.symptom();
  const Symptom now = sighting.symptom();
  const std::vector<Trait> trigger = trigger_of(known, plain);
  if (before.code == Code::low_precision || now.code == Code::low_precision) return before.cause == now.cause;
  if (!look_alike(before, now) || known.observation.failed() != sighting.observation.failed()) return false;
  if (!known.observation.failed()) return before.tensor == now.tensor;
  const Reach reach = reach_of(known.needs, known.trial, plain);
  if (!known.blamed() && now.cause && now.cause == before.cause && reach == Reach::ordinary) return true;
  if (!has_all(sighting.trial, trigger, plain) || reach_of(trigger, sighting.trial, plain) < reach)
    return false;
  // A fault that strikes every call leaves one pattern or another in some shapes.
  if (!known.blamed() && differ_in_cause(before, now) && trigger.empty() && !now.has_pattern()) return false;

  if (!trigger.empty()) {
    Trial rest = without_trigger(known, sighting.trial, plain);
    const Observation left =
        lab_.with_patience(lab_.patience_for(sighting), [&] { return lab_.examine_changed(rest); });
    if (rest != sighting.trial && left.failed() && look_alike(now, symptom_of(left)) &&
        (!is_far_larger(now, symptom_of(left)) || differ_in_cause(before, symptom_of(left)))) {
      sighting = {.trial = rest, .observation = left};
      return false;
    }
  }
  if (const auto blamed = known.blamed()) {
    const std::vector<Role> holders = holders_of(*blamed, sighting.trial, plain);
    const bool names_tensors =
        rule_of(*blamed).kind == TraitRule::Kind::tensor && rule_of(*blamed).code != Code::out_of_bounds;
    if (names_tensors && holders.size() == 1) add_culprits(known, holders);
    return true;
  }
  if (!stands_out(known, sighting)) return true;
  sighting.stands_out = true;
  return false;
}

/// Whether the sighting is far larger than what is left of it with the known fault's trigger alone.
bool Casebook::stands_out(const Failure& known, const Failure& sighting) {
  Symptom now = sighting.symptom();
  const Symptom before = known.symptom();
  // How many keys a misread mask tensor gets wrong depends on what it holds.
  const bool misreads_tensor = before.code == Code::wrong_mask && now.code == Code::wrong_mask &&
                               known.is_needed(Trait::masked_positions);
  if (!is_far_larger(now, before) || misreads_tensor) return false;
  if (now.has_nan()) {
    // A wrong address that meets poison is no other fault than one that meets numbers.
    Trial clean = sighting.trial;
    clean.poison = clean.poison.replaced_by(0);
    if (const Observation left = lab_.examine_changed(clean); left.failed()) now = symptom_of(left);
  }
  // Sharp logits magnify any error in the scores or the mask, and a key that is lost among few weighs more.
  std::vector<Trait> kept = known.needs;
  const bool of_mask = before.code == Code::wrong_mask;
  if (!now.has_nan() && (of_mask || before.cause || (before.size && before.size->share > 0.01)))
    kept.insert(kept.end(), {Trait::huge_logits, Trait::logit_values});
  if (of_mask && now.code != Code::wrong_mask)
    kept.insert(kept.end(), {Trait::paged, Trait::ragged, trait_of(kWindow), trait_of(kBias),
                             Trait::uneven_lengths, Trait::partial_keys, Trait::partial_queries});
  std::erase_if(kept, [&](Trait trait) { return !has_trait(sighting.trial, trait, lab_.plain()); });
  Trial bare = stripped(sighting.trial, kept, lab_);
  if (bare == sighting.trial) return false;
  const Observation left = lab_.examine_changed(bare);
  return left.failed() ? is_far_larger(now, symptom_of(left)) : left.passed() && is_far_larger(now, before);
}

/// A forward fault spoils the gradients too, and a slight one can show in them alone.
bool Casebook::follows_from_forward(const Failure& known, const Failure& sighting) {
  const Symptom before = known.symptom();
  const Symptom now = sighting.symptom();
  if (before.manner != Manner::values || now.manner != Manner::values || before.pass != Pass::forward ||
      now.pass != Pass::backward || known.blamed() || !conclude(known, lab_.plain()).is_error())
    return false;
  std::vector<Trait> trigger = trigger_of(known, lab_.plain());
  std::erase(trigger, Trait::dtype);
  if (is_lopsided(now) || !has_all(sighting.trial, trigger, lab_.plain())) return false;
  // A wrong output does all sorts of things to the gradients, so only a cause that tells of the mathematics
  // counts.
  const bool has_own_cause = now.cause && now.cause != before.cause && !now.has_pattern();
  if (has_own_cause && before.cause) return false;
  // With its mask read out, or in a sharper dtype, the same call shows whether its forward pass is at fault.
  for (const DType dtype : {sighting.trial.problem().dtype, DType::f16, DType::f32}) {
    Trial forward = without(without(sighting.trial, Trait::backward, {}), Trait::dtype, {.dtype = dtype});
    // Equal logits hide a fault of the scores from all but the gradients.
    if (forward.subject.recipe.family == Family::flat)
      forward.subject.recipe = {.seed = forward.subject.recipe.seed};
    forward.mask_reading = before.code == Code::wrong_mask ? MaskReading::always : MaskReading::never;
    const Observation observation = lab_.examine_changed(forward);
    if (observation.failed()) return !is_far_larger(now, symptom_of(observation));
  }
  return false;
}

bool Casebook::may_be_history(const Failure& sighting) const {
  return sighting.trial.earlier.empty() && std::ranges::any_of(entries_, [&](const Entry& entry) {
           return entry.failure.is_needed(Trait::earlier_call) &&
                  look_alike(entry.failure.symptom(), sighting.symptom());
         });
}

Study Casebook::study_of(Failure sighting) const {
  sighting.trial.effort = std::max(sighting.trial.effort, kEffortInStudy);
  const bool is_suspect = may_be_history(sighting);
  return {lab_, std::move(sighting), is_suspect};
}

std::optional<Study> Casebook::foresee(const Examined& ahead, std::span<const Failure> isolated) const {
  if (!ahead.observation || !ahead.observation->failed() || ahead.trial.stepwise) return std::nullopt;
  Failure sighting{.trial = ahead.trial, .observation = *ahead.observation};
  const Symptom symptom = sighting.symptom();
  const auto may_explain = [&](const Failure& known) {
    const Symptom before = known.symptom();
    return (look_alike(before, symptom) || (before.manner == symptom.manner && !known.blamed())) &&
           has_all(sighting.trial, trigger_of(known, lab_.plain()), lab_.plain());
  };
  if (symptom.manner == Manner::hang || std::ranges::any_of(entries_, may_explain, &Entry::failure) ||
      std::ranges::any_of(isolated, may_explain))
    return std::nullopt;
  sighting.trial.judged = true;
  sighting.trial.shortcuts = lab_.shortcuts();
  sighting.trial.effort = effort();
  return study_of(std::move(sighting));
}

Failure Casebook::finish(Study& study, std::vector<Trial> history) {
  const auto flaky =
      std::ranges::find_if(entries_, [&](const Entry& e) { return is_flaky(e.failure, lab_.plain()); });
  study.explain(lab_.runner(), std::move(history), flaky == entries_.end() ? nullptr : &flaky->failure);
  lab_.learn_from(study.lab());
  Failure failure = study.failure();
  std::optional<Failure> first = study.confirmed();
  if (!first) return failure;
  const bool is_shortcut = first->symptom().code == Code::low_precision;
  // Its simpler cases may have shown the shortcut that it comes of.
  if (is_excused(*first) || is_excused(failure)) return first->observation.failed() ? failure : *first;
  failure.settled = failure.settled || is_shortcut;
  failure.measured_on = failure.trial;
  failure.size = failure.symptom().size;
  if (!is_shortcut) confirm_cause(lab_, failure);
  return failure;
}

/// Turns the failure into a warning if the shortcuts that were found after it can make its error.
bool Casebook::is_excused(Failure& failure) {
  if (failure.symptom().manner != Manner::values || failure.trial.shortcuts.size() >= lab_.shortcuts().size())
    return false;
  // A cause that fitted two cases explains more than a wider allowance. Passes that round differently do give
  // a factor.
  if (failure.confirmed && !is_factor(*failure.confirmed)) return false;
  const Observation observation = lab_.examine_changed(failure.trial);
  if (!observation.finding || observation.finding->code != Code::low_precision) return false;
  failure = {.trial = failure.trial, .observation = observation, .settled = true};
  return true;
}

Casebook::Entry* Casebook::add(Entry entry) {
  for (Entry& known : entries_) {
    // Another way to the same fault is kept until the end, so that it is recognised when it comes again.
    const bool took_study = !entry.failure.settled || entry.failure.symptom().code == Code::low_precision;
    const bool is_another_way = took_study && (known.failure.needs != entry.failure.needs ||
                                               !look_alike(known.failure.symptom(), entry.failure.symptom()));
    if (!folds_into(entry.failure, known.failure, lab_.plain())) continue;
    if (is_another_way) {
      entries_.emplace_back(std::move(entry)).is_repeat = true;
    } else {
      absorb(known, entry);
    }
    return nullptr;
  }
  return &entries_.emplace_back(std::move(entry));
}

void Casebook::fold() {
  try {
    for (Entry& entry : entries_) is_excused(entry.failure);
  } catch (const Inconclusive& stop) {
    // As after an interrupt, with a kernel that would have to compile. The failures stand as they were seen.
    spdlog::debug("the failures are not tried with the later shortcuts: {}", stop.what());
    lab_.runner().restart();
  }
  // The latest go first, so that a fault keeps the case that first showed it.
  for (auto entry = entries_.end(); entry != entries_.begin();) {
    --entry;
    const auto general = std::ranges::find_if(entries_, [&](const Entry& other) {
      return &other != &*entry && other.is_studied && folds_into(entry->failure, other.failure, lab_.plain());
    });
    if (general == entries_.end()) continue;
    absorb(*general, *entry);
    entries_.erase(entry);
    entry = entries_.end();
  }
}

std::vector<std::function<void(Runner&)>> Casebook::shrinkers(double seconds) {
  std::vector<std::function<void(Runner&)>> jobs;
  for (Entry& entry : entries_) {
    if (entry.failure.settled) continue;
    std::vector<std::vector<Trait>> foreign;
    for (const Entry& other : entries_) {
      if (&other != &entry && other.failure.observation.failed()) foreign.push_back(other.failure.needs);
    }
    jobs.emplace_back([&entry, foreign, seconds, known = lab_](Runner& runner) {
      Lab lab = known.on(runner);
      Failure failure = entry.failure;
      lab.simplify_soundly(failure, [&] { shrink(lab, failure, seconds, foreign); });
      confirm_cause(lab, failure);
      entry.failure = std::move(failure);
    });
  }
  return jobs;
}

}  // namespace attn
