#include "explore/cases.hpp"

#include <algorithm>

#include "explore/generate.hpp"

namespace attn {
namespace {

/// One round of random cases. Each probe comes as often as its share, evenly spread.
std::vector<const Probe*> make_schedule(const Space& space, const ProbeChoice& choice) {
  const uint64_t features = space.abilities.features | space.abilities.built_in | features_of(space.plain);
  std::vector<std::pair<double, const Probe*>> slots;
  for (const Probe& probe : all_probes()) {
    if (!choice.includes(probe.name) || (probe.wants & ~features) != 0) continue;
    for (int i = 0; i < probe.share; ++i) slots.emplace_back(static_cast<double>(i) / probe.share, &probe);
  }
  std::ranges::stable_sort(slots, {}, &std::pair<double, const Probe*>::first);
  std::vector<const Probe*> schedule;
  schedule.reserve(slots.size());
  for (const auto& slot : slots) schedule.push_back(slot.second);
  return schedule;
}

bool is_refused(Runner& runner, Trial trial) {
  trial.judged = false;
  return runner.run(trial).outcome == Outcome::refused;
}

}  // namespace

/// One random case.
struct Cases::Draw {
  const Hands& hands;
  int64_t turn;
  double most_work;
  Random random;
};

Cases::Cases(Space space, ProbeChoice probes, uint64_t seed, bool repeatable)
    : space_(std::move(space)),
      probes_(std::move(probes)),
      seed_(seed),
      repeatable_(repeatable),
      plan_(make_plan(space_, probes_, seed)),
      schedule_(make_schedule(space_, probes_)) {}

void Cases::run(int64_t number, const Hands& hands) const {
  if (number < std::ssize(plan_)) {
    for (const Trial& trial : plan_[number]) {
      hands.run(trial);
      if (!hands.goes_on()) break;
    }
    return;
  }
  const int64_t drawn = number - std::ssize(plan_);
  const auto position = schedule_.begin() + drawn % std::ssize(schedule_);
  // The plan has had the first turns, which some probes spend on their costly trials.
  const int64_t turn = 2 + drawn / std::ssize(schedule_) * (*position)->share +
                       std::count(schedule_.begin(), position, *position);
  Draw draw{hands, turn, (space_.gpu ? 4e9 : 4e7) * (number % 16 == 15 ? 8 : 1), Random(mix(seed_, number))};
  run_random(**position, draw);
}

void Cases::run_random(const Probe& probe, Draw& draw) const {
  constexpr int kMostDraws = 4;
  const auto case_for = [&](const Probe& wanted) {
    return draw_case(space_, wanted, draw.most_work, draw.random);
  };
  Trial base = case_for(probe);
  const double compiled = draw.hands.runner.compile_seconds();
  Progress progress = run_probe(probe, base, draw);
  // A kernel may refuse a combination of options, each of which it takes alone.
  for (int draws = 1; progress == Progress::case_refused && draws < kMostDraws; ++draws) {
    base = case_for(probe);
    progress = run_probe(probe, base, draw);
  }
  const Probe& reference = probe_named(kReferenceProbe);
  if (progress == Progress::no_trial && probes_.includes(reference.name))
    run_probe(reference, case_for(reference), draw);
  if (repeatable_ || draw.hands.runner.compile_seconds() - compiled < 0.1) return;
  // These need no other shape.
  for (const char* name : {"values", "bounds", "poison"}) {
    if (&probe != &probe_named(name) && probes_.includes(name) && draw.hands.goes_on())
      run_probe(probe_named(name), base, draw, true);
  }
}

Cases::Progress Cases::run_probe(const Probe& probe, Trial base, Draw& draw, bool keeps_shape) const {
  base.probe = probe.name;
  Scope scope = scope_for(space_, probe, probes_, draw.turn);
  scope.keeps_shape = keeps_shape;
  size_t taken = 0;
  size_t refused = 0;
  for (const Trial& trial : probe.derive(base, scope, draw.random)) {
    const Outcome outcome = space_.admits(trial) ? draw.hands.run(trial) : Outcome::skipped;
    if (outcome == Outcome::skipped) continue;
    // A refusal costs little, and leaves room for another trial.
    ++(outcome == Outcome::refused ? refused : taken);
    if (taken == 0 && refused == 1 && (trial == base || is_refused(draw.hands.runner, base)))
      return Progress::case_refused;
    if (taken >= probe.trials || refused >= 2 * probe.trials || !draw.hands.goes_on()) break;
  }
  return taken + refused > 0 ? Progress::tried : Progress::no_trial;
}

}  // namespace attn
