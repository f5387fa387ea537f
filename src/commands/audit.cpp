#include "commands/audit.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "core/text.hpp"
#include "explore/cases.hpp"
#include "explore/conventions.hpp"
#include "explore/questions.hpp"
#include "explore/survey.hpp"

namespace attn {
namespace {

constexpr double kDefaultBudget = 60;
constexpr double kSecondsToShrink = 3;
constexpr double kSecondsForScripts = 8;
constexpr int64_t kMostHangs = 3;
/// Beyond the plan, so many cases for each helper are given out ahead, so that one that compiles leaves no
/// helper idle. Until a kernel has passed its plan, as many would crowd the plan and triage off the device.
constexpr int64_t kCasesAhead = 16;
constexpr int64_t kCasesAheadOfTriage = 4;

int64_t helpers_for(const Supervisor& supervisor, const AuditOptions& options) {
  const int64_t jobs = options.jobs.value_or(default_jobs(supervisor) / options.devices);
  return jobs > 1 ? jobs : 0;
}

/// The causes that say how the kernel is meant to be called. With a wrong flag, every case would fail.
bool corrects_the_command(const Observation& observation) {
  const std::optional<Cause> cause = observation.finding.value().fit;
  return cause == Cause::swapped_layout || cause == Cause::causal || cause == Cause::not_causal ||
         cause == Cause::lse_base;
}

/// The survey's calls are foreseen before the kernel's alignment is known.
std::string key_of(Trial trial) {
  if (!trial.problem().alignment_matters()) trial.problem().align = Align::top_left;
  return to_json_text(trial);
}

class Audit {
 public:
  Audit(Session& session, const AuditOptions& options)
      : session_(session),
        report_(session.report),
        options_(options),
        budget_(options.budget.value_or(kDefaultBudget)),
        investigator_(session, true, options.pins, helpers_for(session.supervisor, options)),
        crew_(investigator_.crew()) {}

  void run() {
    require_pass(Pass::forward, report_.coverage);
    require_pins(options_.pins, report_.coverage);
    options_.probes.require(report_.coverage);
    for (const Finding& entry : baseline_entries()) {
      if (!entry.trial.empty() && leads()) report_.unproven.insert(entry.id());
    }
    investigator_.conduct([&] { search(); },
                          [&] { return options_.cases ? 10 * kSecondsToShrink : kSecondsToShrink; });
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
  double seconds_left() const {
    if (options_.cases) return std::numeric_limits<double>::infinity();
    const int64_t rounds = ceil_div(investigator_.to_shrink(), std::max<int64_t>(crew_.size(), 1));
    const double each = kSecondsToShrink + (session_.supervisor.hosts_python() ? kSecondsForScripts : 0);
    return budget_ - std::min(0.25 * budget_, each * static_cast<double>(rounds)) - session_.clock.seconds();
  }
  bool stops_at_error() const { return options_.fail_fast && investigator_.has_failed(); }

  Observation run_in_every_shard(Trial trial) {
    const auto expected = expected_.extract(key_of(trial));
    const bool is_done = expected && crew_.collect(expected.mapped().ticket);
    const Observation observation =
        investigator_.examine(trial, is_done ? expected.mapped().trials->data() : nullptr);
    if (leads()) investigator_.count(trial, observation);
    return observation;
  }

  void expect(const Trial& trial, const Problem& plain) {
    Ahead& ahead = expected_[key_of(trial)];
    if (ahead.ticket) return;
    ahead.ticket =
        crew_.submit([trial, plain, trials = ahead.trials, &investigator = investigator_](Runner& runner) {
          // The survey would take what a process does once for a kernel that compiles for each shape.
          if (runner.history().empty())
            runner.run({.subject = {plain}, .natural_order = trial.natural_order, .judged = false});
          *trials = {investigator.briefing()->examine_ahead(runner, trial, false)};
        });
  }

  void search() {
    Runner& runner = session_.supervisor;
    const SurveyCall look = [&](const Trial& trial) { return run_in_every_shard(trial); };
    std::optional<Problem> plain = find_plain_problem(runner, options_.pins, look, report_);
    if (!plain) return;
    // No sooner, so that they inherit what the first call imported.
    session_.supervisor.pool().keep_spares();
    follow_conventions(runner, options_.pins.flags(), *plain, report_);
    investigator_.lab().set_plain({plain->dtype, plain->head_dim});
    replay_baseline();
    if (!passes_plain_case(*plain) || stops_at_error()) return;
    const SurveyCall call = [&](const Trial& trial) {
      const Observation observation = run_in_every_shard(trial);
      if (leads() && !stops_at_error()) investigator_.consider(trial, observation);
      return observation;
    };
    space_ = survey(runner, options_.pins, *plain, call, report_,
                    [&](const Trial& trial) { expect(trial, *plain); });
    expected_.clear();
    investigator_.lab().set_plain({plain->dtype, plain->head_dim,
                                   space_.abilities.requires_that(ATTN_NEEDS_SAME_LENGTH), space_.compiles});
    cases_ = std::make_shared<Cases>(space_, options_.probes, options_.seed, options_.cases.has_value());
    report_.coverage.planned_cases = planned();
    for (const PlannedCase& planned : cases_->plan()) {
      for (const Trial& trial : planned) pose_questions(trial, report_.coverage);
    }
    for (const Trial& trial : pinned_trials(space_, options_.seed)) {
      if (leads() && space_.admits(trial) && !stops_at_error()) investigator_.run(trial);
    }
    run_workloads();
    run_cases();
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
    const Observation observation = run_in_every_shard(trial);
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

  int64_t planned() const { return std::ssize(cases_->plan()); }
  bool exists(int64_t number) const {
    return cases_->exists(number) && number < options_.cases.value_or(number + 1);
  }
  bool spares_workers(int64_t number) const { return number >= planned() && !options_.cases && space_.gpu; }
  /// Whether the case is run however late it is.
  bool is_due(int64_t number) const { return number == 0 || (number < planned() && !options_.budget); }

  Ahead give_out(int64_t number) {
    Ahead ahead;
    ahead.ticket = crew_.submit([number, cases = cases_, spares = spares_workers(number),
                                 trials = ahead.trials, &investigator = investigator_](Runner& runner) {
      trials->clear();
      const auto run = [&](const Trial& trial) {
        return trials->emplace_back(investigator.briefing()->examine_ahead(runner, trial, spares)).outcome;
      };
      cases->run(number, {runner, run, [] { return true; }});
    });
    return ahead;
  }

  /// Cases are taken up in their order, whoever has run them, so that the findings do not depend on the
  /// helpers.
  void run_cases() {
    const int64_t step = options_.shard.count;
    std::deque<Ahead>& given = investigator_.foresight().cases();
    int64_t done = 0;
    for (int64_t number = options_.shard.index; exists(number) && goes_on(number); number += step) {
      const bool has_time = is_due(number) || seconds_left() > 0;
      if (!has_time) crew_.recall();
      const bool has_passed_plan = number >= planned() && !investigator_.has_failed();
      const int64_t most_given = crew_.size() * (has_passed_plan ? kCasesAhead : kCasesAheadOfTriage);
      for (int64_t next = number + step * std::ssize(given);
           has_time && crew_.size() > 0 && exists(next) &&
           (next < planned() || (seconds_left() > 0 && std::ssize(given) < most_given));
           next += step)
        given.push_back(give_out(next));
      if (!has_time && given.empty()) return;
      const Ahead ahead = given.empty() ? Ahead{} : given.front();
      if (!given.empty()) given.pop_front();
      // When time is up, what the helpers have finished still counts.
      if (ahead.ticket && crew_.collect(ahead.ticket, is_due(number) ? HUGE_VAL : seconds_left())) {
        for (const Examined& examined : *ahead.trials) {
          if (!stops_at_error() && (has_time || examined.observation || number < planned()))
            investigator_.run(examined.trial, number, spares_workers(number), &examined);
        }
      } else if (is_due(number) || seconds_left() > 0) {
        const auto run = [&](const Trial& trial) {
          return investigator_.run(trial, number, spares_workers(number)).outcome;
        };
        const auto has_more = [&] { return !stops_at_error() && (number < planned() || seconds_left() > 0); };
        cases_->run(number, {session_.supervisor, run, has_more});
      } else {
        continue;
      }
      report_.coverage.planned_cases_run += number < planned() ? 1 : 0;
      ++report_.coverage.counts["cases"];
      show_progress(number + 1, ++done);
    }
  }

  void show_progress(int64_t reached, int64_t done) const {
    const auto share = [&](int64_t of) { return static_cast<double>(reached) / static_cast<double>(of); };
    const double fraction = options_.cases ? share(*options_.cases) : session_.clock.seconds() / budget_;
    if (reached > planned()) return session_.progress(fraction, counted(done, "case"));
    session_.progress(options_.cases || options_.budget ? fraction : std::min(fraction, share(planned())),
                      fmt::format("{} of the plan's {}", reached, counted(planned(), "case")));
  }

  bool goes_on(int64_t number) {
    if (stops_at_error()) return false;
    if (options_.cases || investigator_.hangs() < kMostHangs || is_due(number)) return true;
    report_.assume(fmt::format("the audit stops after {} hangs", kMostHangs));
    return false;
  }

  Session& session_;
  Report& report_;
  const AuditOptions& options_;
  double budget_;
  Investigator investigator_;
  Crew& crew_;
  std::map<std::string, Ahead> expected_;  ///< The survey's calls, by `key_of`.
  Space space_;
  std::shared_ptr<const Cases> cases_;
  std::string correction_;
};

}  // namespace

void audit(Session& session, const AuditOptions& options) { Audit(session, options).run(); }

}  // namespace attn
