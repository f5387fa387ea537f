#include "commands/audit.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "core/stopwatch.hpp"
#include "core/text.hpp"
#include "explore/conventions.hpp"
#include "explore/generate.hpp"
#include "explore/questions.hpp"
#include "explore/survey.hpp"

namespace attn {
namespace {

constexpr double kDefaultBudget = 60;
constexpr int64_t kMostHangs = 3;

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

/// The causes that say how the kernel is meant to be called. With a wrong flag, every case would fail.
bool corrects_the_command(const Observation& observation) {
  const std::optional<Cause> cause = observation.finding.value().fit;
  return cause == Cause::swapped_layout || cause == Cause::causal || cause == Cause::not_causal ||
         cause == Cause::lse_base;
}

class Audit {
 public:
  Audit(Session& session, const AuditOptions& options)
      : session_(session),
        report_(session.report),
        options_(options),
        budget_(options.budget.value_or(kDefaultBudget)),
        investigator_(session, true, options.pins) {}

  void run() {
    require_pass(Pass::forward, report_.coverage);
    require_pins(options_.pins, report_.coverage);
    options_.probes.require(report_.coverage);
    for (const Finding& entry : baseline_entries()) {
      if (!entry.trial.empty() && leads()) report_.unproven.insert(entry.id());
    }
    investigator_.conduct([&] { search(); }, [&] { return seconds_to_shrink(); });
    for (Finding& finding : report_.findings) {
      if (!correction_.empty())
        finding.notes.push_back({"try", shell_line(options_.command) + " " + correction_});
    }
  }

 private:
  /// What every shard runs before its cases is counted and looked into by the first alone.
  bool leads() const { return options_.shard.index == 0; }
  std::span<const Finding> baseline_entries() const {
    return session_.baseline != nullptr ? session_.baseline->entries() : std::span<const Finding>{};
  }
  /// Compiling is free, up to twice the budget.
  double spent() const {
    return watch_.seconds() - std::min(session_.supervisor.compile_seconds(), 2 * budget_);
  }
  double reserved() const {
    return std::min(0.25 * budget_, 3.0 * static_cast<double>(investigator_.to_shrink()));
  }
  bool has_time() const { return options_.cases || spent() + reserved() < budget_; }
  double seconds_to_shrink() const {
    return options_.cases ? 30 : std::max(reserved() / static_cast<double>(investigator_.to_shrink()), 3.0);
  }
  bool stops_at_error() const { return options_.fail_fast && investigator_.has_failed(); }

  Observation run_in_every_shard(Trial trial, bool considered = true) {
    if (leads() && considered) return investigator_.run(trial);
    const Observation observation = investigator_.examine(trial);
    if (leads()) investigator_.count(trial, observation);
    return observation;
  }

  void search() {
    Runner& runner = session_.supervisor;
    const SurveyCall look = [&](const Trial& trial) { return run_in_every_shard(trial, false); };
    std::optional<Problem> plain = find_plain_problem(runner, options_.pins, look, report_);
    if (!plain) return;
    follow_conventions(runner, options_.pins.flags(), *plain, report_);
    investigator_.lab().set_plain({plain->dtype, plain->head_dim});
    replay_baseline();
    if (!passes_plain_case(*plain) || stops_at_error()) return;
    const SurveyCall call = [&](const Trial& trial) {
      const Observation observation = run_in_every_shard(trial, false);
      if (leads() && !stops_at_error()) investigator_.consider(trial, observation);
      return observation;
    };
    space_ = survey(runner, options_.pins, *plain, call, report_);
    investigator_.lab().set_plain({plain->dtype, plain->head_dim,
                                   space_.abilities.requires_that(ATTN_NEEDS_SAME_LENGTH), space_.compiles});
    const std::vector<PlannedCase> plan = make_plan(space_, options_.probes, options_.seed);
    report_.coverage.planned_cases = std::ssize(plan);
    for (const PlannedCase& planned : plan) {
      for (const Trial& trial : planned) pose_questions(trial, report_.coverage);
    }
    for (const Trial& trial : pinned_trials(space_, options_.seed)) {
      if (leads() && space_.admits(trial) && !stops_at_error()) investigator_.run(trial);
    }
    run_workloads();
    run_cases(plan);
  }

  void run_workloads() {
    for (const Case& subject : options_.workloads) {
      if (!leads() || stops_at_error()) return;
      const Trial trial{.subject = subject,
                        .natural_order = space_.abilities.natural_order(),
                        .mask_reading = MaskReading::on_mismatch};
      const std::optional<std::string> limit = broken_limit(space_.declared, trial);
      if (limit || !options_.pins.allow(subject.problem)) {
        report_.assume("some of the task's workloads are left out: " +
                       limit.value_or("a flag rules them out"));
        continue;
      }
      const Observation observation = investigator_.run(trial);
      if (observation.outcome != Outcome::called)
        report_.doubt(
            fmt::format("a workload was not judged ({}): {}", describe(subject.problem), observation.reason));
      report_.coverage.counts["workloads"] += observation.outcome == Outcome::called ? 1 : 0;
    }
  }

  /// Each stored trial shows its fault at the size that the baseline holds, or shows that it is fixed.
  void replay_baseline() {
    for (const Finding& entry : leads() ? baseline_entries() : std::span<const Finding>{}) {
      if (entry.trial.empty()) continue;
      Trial trial = trial_from_json_text(entry.trial);
      if (!options_.probes.includes(trial.probe) && trial.probe != kReferenceProbe) continue;
      if (!investigator_.lab().admits(trial)) continue;
      session_.supervisor.restart();
      const Observation observation = investigator_.examine(trial);
      investigator_.consider(trial, observation);
      if (observation.outcome == Outcome::called && !observation.backward_refused && !observation.finding)
        report_.unproven.erase(entry.id());
    }
  }

  /// Returns whether the audit should go on.
  bool passes_plain_case(const Problem& plain) {
    Trial trial{.subject = {plain, {.seed = options_.seed}},
                .natural_order = session_.supervisor.abilities().natural_order(),
                .mask_reading = MaskReading::on_mismatch};
    const Observation observation = run_in_every_shard(trial, false);
    if (observation.passed() && leads() && session_.filing.on_pass) investigator_.dump(trial);
    const Code code = observation.finding ? observation.finding->code : Code::mismatch;
    const bool fails_always = observation.failed() && (corrects_the_command(observation) ||
                                                       code == Code::hang || code == Code::exception);
    if (leads() || fails_always) investigator_.consider(trial, observation);
    if (!fails_always || investigator_.is_accepted(observation)) return true;
    if (corrects_the_command(observation)) correction_ = observation.flags;
    report_.assume("the audit stops at its first, plain case, since every other would fail in the same way");
    return false;
  }

  void run_cases(const std::vector<PlannedCase>& plan) {
    const std::vector<const Probe*> schedule = make_schedule(space_, options_.probes);
    const auto planned = std::ssize(plan);
    int64_t done = 0;
    for (int64_t number = options_.shard.index; goes_on(number, planned); number += options_.shard.count) {
      if (number < planned) {
        for (const Trial& trial : plan[number]) {
          if (!stops_at_error()) investigator_.run(trial, number);
        }
        ++report_.coverage.planned_cases_run;
      } else if (schedule.empty()) {
        break;
      } else {
        const int64_t drawn = number - planned;
        const auto position = schedule.begin() + drawn % std::ssize(schedule);
        // The plan has had the first turns, which some probes spend on their costly trials.
        const int64_t turn = 2 + drawn / std::ssize(schedule) * (*position)->share +
                             std::count(schedule.begin(), position, *position);
        run_random_case(**position, number, turn);
      }
      ++report_.coverage.counts["cases"];
      show_progress(number + 1, ++done, planned);
    }
  }

  void show_progress(int64_t reached, int64_t done, int64_t planned) const {
    const auto share = [&](int64_t of) { return static_cast<double>(reached) / static_cast<double>(of); };
    const double fraction = options_.cases ? share(*options_.cases) : spent() / budget_;
    if (reached > planned) return session_.progress(fraction, counted(done, "case"));
    session_.progress(options_.cases || options_.budget ? fraction : std::min(fraction, share(planned)),
                      fmt::format("{} of the plan's {}", reached, counted(planned, "case")));
  }

  bool goes_on(int64_t number, int64_t planned) {
    if (stops_at_error()) return false;
    if (options_.cases) return number < *options_.cases;
    if (investigator_.hangs() >= kMostHangs && (number >= planned || options_.budget)) {
      report_.assume(fmt::format("the audit stops after {} hangs", kMostHangs));
      return false;
    }
    return number == 0 || has_time() || (number < planned && !options_.budget);
  }

  void run_random_case(const Probe& probe, int64_t number, int64_t turn) {
    constexpr int kMostDraws = 4;
    Random random(mix(options_.seed, number));
    const double most_work = (space_.gpu ? 4e9 : 4e7) * (number % 16 == 15 ? 8 : 1);
    const auto draw = [&](const Probe& wanted) { return draw_case(space_, wanted, most_work, random); };
    Trial base = draw(probe);
    const double compiled = session_.supervisor.compile_seconds();
    Progress progress = run_probe(probe, base, number, turn, random);
    // A kernel may refuse a combination of options, each of which it takes alone.
    for (int draws = 1; progress == Progress::case_refused && draws < kMostDraws; ++draws) {
      base = draw(probe);
      progress = run_probe(probe, base, number, turn, random);
    }
    const Probe& reference = probe_named(kReferenceProbe);
    if (progress == Progress::no_trial && options_.probes.includes(reference.name))
      run_probe(reference, draw(reference), number, turn, random);
    // A shape that took long to compile gets more trials, of the kinds that need no other.
    if (options_.cases || session_.supervisor.compile_seconds() - compiled < 0.1) return;
    for (const char* name : {"values", "bounds", "poison"}) {
      if (&probe != &probe_named(name) && options_.probes.includes(name))
        run_probe(probe_named(name), base, number, turn, random, true);
    }
  }

  enum class Progress { no_trial, case_refused, tried };
  Progress run_probe(const Probe& probe, Trial base, int64_t number, int64_t turn, Random& random,
                     bool keeps_shape = false) {
    base.probe = probe.name;
    Scope scope = scope_for(space_, probe, options_.probes, turn);
    scope.keeps_shape = keeps_shape;
    size_t taken = 0;
    size_t refused = 0;
    for (const Trial& trial : probe.derive(base, scope, random)) {
      if (!space_.admits(trial) || (taken + refused > 0 && !has_time())) continue;
      const Outcome outcome = investigator_.run(trial, number, !options_.cases && space_.gpu).outcome;
      if (outcome == Outcome::skipped) continue;
      // A refusal costs little, and leaves room for another trial.
      ++(outcome == Outcome::refused ? refused : taken);
      if (taken == 0 && refused == 1 && (trial == base || is_refused(base))) return Progress::case_refused;
      if (taken >= probe.trials || refused >= 2 * probe.trials || stops_at_error()) break;
    }
    return taken + refused > 0 ? Progress::tried : Progress::no_trial;
  }

  bool is_refused(Trial trial) {
    trial.judged = false;
    return session_.supervisor.run(trial).outcome == Outcome::refused;
  }

  Session& session_;
  Report& report_;
  const AuditOptions& options_;
  double budget_;
  Investigator investigator_;
  Space space_;
  Stopwatch watch_;
  std::string correction_;
};

}  // namespace

void audit(Session& session, const AuditOptions& options) { Audit(session, options).run(); }

}  // namespace attn
