// Triage of kernels that keep something from one call to the next.

#include <gtest/gtest.h>

#include <algorithm>

#include "tests/triage/trials.hpp"

namespace attn {
namespace {

TEST(History, StateThatItsOwnTrialsLeaveBehindHidesNoNeed) {
  const auto is_padded = [](const Trial& t) { return t.placements[Role::dout].pad > 0; };
  FakeRunner* self = nullptr;
  FakeRunner runner([&](const Trial& t) {
    const bool is_spoilt = is_padded(t) || std::ranges::any_of(self->history(), is_padded);
    return is_spoilt && t.problem().backward ? wrong(1, Role::dq) : passing();
  });
  self = &runner;
  const auto findings = findings_of(runner, {usual([](Trial& t) { t.placements[Role::dout].pad = 8; })});
  ASSERT_EQ(findings.size(), 1);
  EXPECT_EQ(findings[0].code, Code::layout_dependent);
  EXPECT_EQ(findings[0].trigger, Names{"other-strides"});
}

TEST(History, OnlyTheEarlierCallThatMattersIsKeptAlthoughTheCallCrashesAlone) {
  Trial trial = usual();
  for (int64_t batch = 1; batch <= 9; ++batch) trial.earlier.emplace_back(usual()).problem().batch = batch;
  FakeRunner runner([](const Trial& t) {
    const auto is_culprit = [](const Trial& earlier) { return earlier.problem().batch == 7; };
    return std::ranges::any_of(t.earlier, is_culprit) ? wrong(1) : failing(Code::crash);
  });
  const Finding finding = findings_of(runner, {trial}).at(0);
  EXPECT_EQ(finding.code, Code::history_dependent);
  EXPECT_EQ(trial_from_json_text(finding.trial).earlier.size(), 1);
}

/// It keeps the strides that dO had in the first backward call on each problem.
Observation with_cached_strides(const FakeRunner& runner, const Trial& trial) {
  std::vector<Trial> calls = runner.history();
  calls.insert(calls.end(), trial.earlier.begin(), trial.earlier.end());
  const auto first = std::ranges::find(calls, trial.problem(), [](const Trial& t) { return t.problem(); });
  const bool is_stale = trial.problem().backward && first != calls.end() &&
                        first->placements[Role::dout] != trial.placements[Role::dout];
  return is_stale ? wrong(1, Role::dq) : passing();
}

TEST(History, AKnownDependenceOnHistoryCostsOneFreshProcessEachTime) {
  const auto restarts_for = [](int sightings) {
    FakeRunner runner([&](const Trial& t) { return with_cached_strides(runner, t); });
    std::vector<Trial> trials;
    for (int i = 0; i < sightings; ++i) {
      const Change longer = [&](Trial& t) { t.problem().q_len = t.problem().kv_len = 97 + i; };
      trials.insert(trials.end(), 8, usual(longer));
      trials.push_back(usual([&](Trial& t) { longer(t), t.placements[Role::dout].pad = 64; }));
    }
    const std::vector<Finding> findings = findings_of(runner, trials);
    EXPECT_EQ(findings.size(), 1);
    EXPECT_EQ(findings.at(0).code, Code::history_dependent);
    return runner.restarts;
  };
  EXPECT_EQ(restarts_for(6) - restarts_for(1), 5);
}

TEST(History, AFaultThatLooksLikeAKnownDependenceOnHistoryIsAnother) {
  FakeRunner runner([&](const Trial& t) {
    return t.problem().windowed() && t.problem().backward ? wrong(1, Role::dq)
                                                          : with_cached_strides(runner, t);
  });
  const Trial padded = usual([](Trial& t) { t.placements[Role::dout].pad = 64; });
  EXPECT_EQ(findings_of(runner, {usual(), padded, with_window()}).size(), 2);
}

TEST(History, TheLayoutOfAnEarlierCallCountsTowardTheReachIfItMatters) {
  Trial trial = usual();
  trial.earlier = {with_far(Role::q)};
  const auto after_far = [](const Trial& t) {
    return !t.earlier.empty() && is_far(t.earlier[0], Role::q) ? wrong(1) : passing();
  };
  const auto after_any = [](const Trial& t) { return t.earlier.empty() ? passing() : wrong(1); };
  EXPECT_EQ(findings_of(after_far, {trial}).at(0).reach, Reach::edge);
  EXPECT_EQ(findings_of(after_any, {trial}).at(0).reach, Reach::ordinary);
}

TEST(History, AReplayedResultNeedsNoSpecialValues) {
  FakeRunner runner([&](const Trial& t) {
    const std::vector<Trial> calls = t.earlier.empty() ? runner.history() : t.earlier;
    return !calls.empty() && calls[0].subject.recipe != t.subject.recipe ? wrong(1) : passing();
  });
  const Finding finding = findings_of(runner, {usual(), with_values(Family::uniform, 0)}).at(0);
  EXPECT_EQ(finding.code, Code::history_dependent);
  EXPECT_EQ(finding.reach, Reach::ordinary) << finding.message;
}

TEST(History, ACacheThatIsKeyedOnSharedValuesIsNoChance) {
  FakeRunner runner([&](const Trial& t) {
    const auto shares_only_q = [&](const Trial& call) {
      return call.subject.recipe.seed == t.subject.recipe.seed && call.subject.recipe != t.subject.recipe;
    };
    return std::ranges::any_of(t.earlier.empty() ? runner.history() : t.earlier, shares_only_q) ? wrong(1)
                                                                                                : passing();
  });
  const auto findings = findings_of(runner, {usual(), with_values(Family::uniform, 0)});
  ASSERT_EQ(findings.size(), 1);
  EXPECT_EQ(findings[0].code, Code::history_dependent);
}

TEST(History, KeptStridesAreOneFaultWhetherTheyLandOnNumbersOrOnNothing) {
  const auto after = [](Role role, const Placement& placement) {
    Trial trial = usual();
    trial.earlier.emplace_back(usual()).placements[role] = placement;
    return trial;
  };
  const auto behaviour = [](const Trial& t) {
    if (t.earlier.empty() || !t.problem().backward) return passing();
    if (is_far(t.earlier[0], Role::dout) || is_far(t.earlier[0], Role::k))
      return failing(Code::crash, Pass::backward);
    return t.earlier[0].placements[Role::dout].pad > 0 ? wrong(1, Role::dq) : passing();
  };
  const Trial silent = after(Role::dout, {.pad = 64});
  const Trial loud = after(Role::dout, with_far(Role::dout).placements[Role::dout]);
  const std::vector<Finding> one_way = findings_of(behaviour, {silent, loud});
  const std::vector<Finding> other_way = findings_of(behaviour, {loud, silent});
  ASSERT_EQ(one_way.size(), 1);
  ASSERT_EQ(other_way.size(), 1);
  EXPECT_EQ(one_way[0].id(), other_way[0].id());
  EXPECT_NE(note(one_way[0], "also"), "");
  EXPECT_EQ(findings_of(behaviour, {silent, after(Role::k, with_far(Role::k).placements[Role::k])}).size(),
            2);
}

}  // namespace
}  // namespace attn
