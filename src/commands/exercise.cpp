#include "commands/audit.hpp"
#include "explore/conventions.hpp"
#include "explore/generate.hpp"
#include "explore/survey.hpp"

namespace attn {
namespace {

/// The survey makes more calls than the cases do, and a sanitizer's time grows with their size.
void cut_to_one_head(Runner& runner, const Pins& pins, Problem& plain) {
  Trial trial{.subject = {plain}, .natural_order = runner.abilities().natural_order(), .judged = false};
  Problem& small = trial.problem();
  small.batch = small.heads = small.kv_heads = 1;
  if (!plain.ragged() && pins.allow(small) && runner.run(trial).outcome == Outcome::called) plain = small;
}

}  // namespace

void exercise(Session& session, const AuditOptions& options) {
  constexpr double kMostWork = 2e7;
  constexpr const char* kTopic = "a call of the kernel";
  Runner& runner = session.supervisor;
  Report& report = session.report;
  Coverage& coverage = report.coverage;
  const SurveyCall call = [&](const Trial& trial) { return runner.run(trial); };
  coverage.ask({.topic = kTopic, .required = true});
  std::optional<Problem> plain = find_plain_problem(runner, options.pins, call, report);
  if (!plain) return;
  follow_conventions(runner, options.pins.flags(), *plain, report);
  cut_to_one_head(runner, options.pins, *plain);
  const Space space = survey(runner, options.pins, *plain, call, report);
  for (int64_t number = 0; number < options.cases.value_or(1); ++number) {
    Random random(mix(options.seed, number));
    Trial trial = draw_case(space, probe_named(kReferenceProbe), kMostWork, random);
    trial.judged = false;
    const Observation observation = runner.run(trial);
    const bool called = observation.outcome == Outcome::called;
    ++coverage.counts["cases"];
    ++(called ? coverage.forward.judged : coverage.forward.refused);
    coverage.answer(kTopic, called ? Answer::judged : Answer::open, observation.reason);
    if (observation.passed() && trial.problem().backward)
      ++(observation.backward_refused ? coverage.backward.refused : coverage.backward.judged);
    if (observation.finding) report.add(*observation.finding);
  }
}

}  // namespace attn
