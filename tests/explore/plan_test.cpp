#include "explore/plan.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <set>

#include "explore/questions.hpp"
#include "explore/survey.hpp"
#include "explore/tally.hpp"
#include "tests/fake_runner.hpp"

namespace attn {
namespace {

Space space_of(FakeRunner& runner, Report& report, const Pins& pins = {}) {
  const SurveyCall call = [&](const Trial& trial) {
    const Observation observation = runner.run(trial);
    tally(trial, observation, report);
    return observation;
  };
  return survey(runner, pins, find_plain_problem(runner, pins, call, report).value(), call, report);
}

std::vector<Trial> trials_of(const Space& space, uint64_t seed = 0) {
  std::vector<Trial> trials;
  for (const PlannedCase& planned : make_plan(space, {}, seed))
    trials.insert(trials.end(), planned.begin(), planned.end());
  return trials;
}

std::set<std::string> probes_of(const std::vector<Trial>& trials) {
  std::set<std::string> probes;
  for (const Trial& trial : trials) probes.insert(trial.probe);
  return probes;
}

TEST(Plan, OnlyItsValuesDependOnTheSeed) {
  FakeRunner runner([](const Trial&) { return passing(); });
  Report report;
  const Space space = space_of(runner, report);
  const std::vector<Trial> first = trials_of(space, 1);
  const std::vector<Trial> second = trials_of(space, 2);
  ASSERT_EQ(first.size(), second.size());
  for (size_t i = 0; i < first.size(); ++i) {
    EXPECT_EQ(describe(first[i].problem()), describe(second[i].problem()));
    EXPECT_EQ(first[i].placements, second[i].placements);
    EXPECT_NE(first[i].subject.recipe.seed, second[i].subject.recipe.seed);
  }
}

TEST(Plan, LaysABiasOutAsModelsDoAndComparesBitsInTheWidestDtype) {
  FakeRunner runner([](const Trial&) { return passing(); });
  runner.abilities().features |= ATTN_BIAS | ATTN_BOOL_MASK;
  Report report;
  std::set<std::string> asked;
  for (const Trial& trial : trials_of(space_of(runner, report))) {
    const Problem& p = trial.problem();
    if ((trial.first_entry || trial.first_row) && p.dtype == DType::f32) asked.insert(trial.probe);
    if (!p.bias) continue;
    const Dims stride = site_of(trial, Role::bias).stride;
    if (stride[kColumn] > 1) asked.insert("permuted");
    if (stride[kColumn] == 1 && stride[kRow] > p.kv_len)
      asked.insert(p.bias == DType::boolean ? "sliced mask" : "sliced bias");
  }
  EXPECT_EQ(asked, (std::set<std::string>{"batch", "queries", "permuted", "sliced mask", "sliced bias"}));
}

TEST(Plan, EarlierCallsKeepToThePinnedDtypes) {
  const auto earlier_dtypes = [](std::vector<DType> pinned) {
    FakeRunner runner([](const Trial&) { return passing(); });
    Report report;
    Pins pins;
    pins.dtypes = std::move(pinned);
    const Space space = space_of(runner, report, pins);
    Trial trial = trials_of(space).front();
    trial.earlier = {trial};
    std::set<DType> admitted;
    for (const DType dtype : {DType::f16, DType::bf16}) {
      trial.earlier.front().problem().dtype = dtype;
      if (space.admits(trial)) admitted.insert(dtype);
    }
    return admitted;
  };
  EXPECT_EQ(earlier_dtypes({DType::f16}), std::set{DType::f16});
  EXPECT_EQ(earlier_dtypes({}).size(), 2);
}

TEST(Plan, HoldsOnlyValidCasesWhateverTheKernelDeclares) {
  Random random(1);
  for (int kernel = 0; kernel < 60; ++kernel) {
    FakeRunner runner([](const Trial&) { return passing(); });
    runner.abilities().features = (random.next() & (2 * ATTN_SEQUSED - 1)) | ATTN_TOP_LEFT;
    runner.abilities().needs = random.pick<uint64_t>({0, ATTN_NEEDS_SAME_LENGTH, ATTN_NEEDS_CONTIGUOUS});
    runner.abilities().length_multiple = random.pick<int64_t>({0, 0, 64});
    Report report;
    for (const Trial& trial : trials_of(space_of(runner, report)))
      ASSERT_NO_THROW(validate(trial.problem())) << describe(trial.problem());
  }
}

TEST(Plan, ReachesProductionSizesEvenForAKernelThatCompiles) {
  std::vector<std::vector<Trial>> plans;
  for (const double compile_seconds : {0, 6}) {
    FakeRunner runner([=](const Trial&) { return Observation{.compile_seconds = compile_seconds}; });
    Report report;
    for (const Trial& trial : plans.emplace_back(trials_of(space_of(runner, report))))
      tally(trial, passing(), report);
    for (const auto& [axis, size] :
         {std::pair{"q_len", 32768}, {"kv_len", 32768}, {"group", 64}, {"window", 4096}, {"batch", 65536}})
      EXPECT_GE(report.coverage.largest[axis], size) << axis;
  }
  EXPECT_EQ(probes_of(plans[0]), probes_of(plans[1]));
  EXPECT_LT(2 * plans[1].size(), plans[0].size());
}

TEST(Plan, EachCompilationIsACaseOfItsOwnAndServesAllValues) {
  FakeRunner runner([](const Trial&) { return Observation{.compile_seconds = 6}; });
  Report report;
  std::map<std::string, size_t> longest;
  for (const PlannedCase& planned : make_plan(space_of(runner, report), {}, 0))
    longest[planned[0].probe] = std::max(longest[planned[0].probe], planned.size());
  EXPECT_EQ(longest["far"], 1);
  EXPECT_LE(longest["layout"], 2);
  EXPECT_GT(longest["values"], 2);
}

TEST(Plan, ALoadedMachineDoesNotCutThatOfAPlugIn) {
  const auto plan_for = [](double compile_seconds, bool is_function) {
    FakeRunner runner([=](const Trial&) { return Observation{.compile_seconds = compile_seconds}; });
    runner.abilities().is_function = is_function;
    Report report;
    const size_t size = trials_of(space_of(runner, report)).size();
    const auto says_so = [](const std::string& line) { return line.ends_with("fewer shapes"); };
    return std::pair(size, std::ranges::any_of(report.assumed, says_so));
  };
  EXPECT_EQ(plan_for(2.5, false), plan_for(0, false));
  EXPECT_FALSE(plan_for(0, true).second);
  EXPECT_TRUE(plan_for(2.5, true).second);
}

TEST(Plan, FindsTheLengthsThatABackwardPassTakes) {
  FakeRunner runner([](const Trial& trial) {
    Observation observation = passing();
    observation.backward_refused = trial.problem().backward && trial.problem().kv_len % 4 != 0;
    return observation;
  });
  Report report;
  const Space space = space_of(runner, report);
  EXPECT_EQ(space.backward_multiple, 4);
  EXPECT_TRUE(space.usual.backward);
}

TEST(Plan, OnePinnedKvHeadStillServesAGroup) {
  FakeRunner runner([](const Trial&) { return passing(); });
  Report report;
  const Problem usual = space_of(runner, report, {.kv_heads = {1}}).usual;
  EXPECT_EQ(std::pair(usual.heads, usual.kv_heads), std::pair(int64_t{2}, int64_t{1}));
}

TEST(Plan, TheSurveysRefusalsAreCountedAndAnswerTheirQuestion) {
  FakeRunner runner([](const Trial& trial) {
    return trial.problem().windowed() ? Observation{.outcome = Outcome::refused, .reason = "no window of 31"}
                                      : passing();
  });
  Report report;
  for (const Trial& trial : trials_of(space_of(runner, report))) EXPECT_FALSE(trial.problem().windowed());
  EXPECT_EQ(report.coverage.refusals["no window of 31"], 2);
  ASSERT_EQ(report.coverage.plan.size(), 1);
  EXPECT_EQ(std::pair(report.coverage.plan[0].topic, report.coverage.plan[0].answer),
            std::pair(std::string("window"), Answer::refused));
}

TEST(Questions, OnlyATrialThatWasJudgedAnswersWhatTheUserPinned) {
  const Trial trial{.subject = {{.head_dim = 80, .v_dim = 80}}};
  const auto verdict_after = [&](const Observation& observation, const Pins& pins) {
    Report report;
    require_pins(pins, report.coverage);
    pose_questions(trial, report.coverage);
    answer_questions(trial, observation, report.coverage);
    return report.verdict();
  };
  const Pins pinned{.head_dims = {80}};
  EXPECT_EQ(verdict_after(passing(), pinned), Verdict::pass);
  EXPECT_EQ(verdict_after(passing(), {.head_dims = {80, 96}}), Verdict::inconclusive);
  EXPECT_EQ(verdict_after({.outcome = Outcome::refused}, {}), Verdict::pass);
  EXPECT_EQ(verdict_after({.outcome = Outcome::refused}, pinned), Verdict::inconclusive);
  EXPECT_EQ(verdict_after({.outcome = Outcome::skipped}, {}), Verdict::inconclusive);
  EXPECT_EQ(verdict_after({.blunt = true}, {}), Verdict::inconclusive);
}

TEST(Questions, AReportThatAskedNothingIsNoPass) { EXPECT_EQ(Report{}.verdict(), Verdict::inconclusive); }

TEST(Questions, ARunThatTheUserCutShortPassesUnlessItIsStrict) {
  Report report{.coverage = {.plan = {{"the far probe"}}, .planned_cases = 9, .planned_cases_run = 4}};
  EXPECT_EQ(report.verdict(), Verdict::pass);
  EXPECT_EQ(report.coverage.unanswered(),
            (std::vector<std::string>{"the far probe", "5 of the plan's 9 cases"}));
  report.strict = true;
  EXPECT_EQ(report.verdict(), Verdict::inconclusive);
  report.strict = false;
  report.coverage.planned_cases_run = 9;
  EXPECT_EQ(report.verdict(), Verdict::inconclusive);
}

}  // namespace
}  // namespace attn
