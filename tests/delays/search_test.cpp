// The search among delays, and what triage makes of it, against kernels that are rules.

#include <gtest/gtest.h>

#include <algorithm>
#include <utility>

#include "core/error.hpp"
#include "probes/delays.hpp"
#include "probes/packing.hpp"
#include "probes/registry.hpp"
#include "tests/fake_runner.hpp"
#include "triage/casebook.hpp"
#include "triage/races.hpp"

namespace attn {
namespace {

using Holds = std::vector<Hold>;
using Rule = std::function<bool(const Holds&)>;

HoldSite site(uint64_t offset) {
  const HoldPoint point =
      offset == 0 ? HoldPoint::block_entry : (offset < 0x400 ? HoldPoint::barrier : HoldPoint::store);
  return {"_ZN4mine7forwardIfEEvPf", offset, point};
}

/// The entry, three barriers in a loop, and a run of stores.
std::vector<Visited> sites() {
  std::vector<Visited> all{{site(0), 0xF, 4}};
  for (const uint64_t offset : {0x100, 0x200, 0x300}) all.push_back({site(offset), 0xF, 64});
  for (uint64_t offset = 0x400; offset < 0x600; offset += 0x10) all.push_back({site(offset), 0xF, 4});
  return all;
}

/// The blocks in which the warp is held at that site.
uint32_t held(const Holds& holds, uint64_t offset, int warp) {
  const auto hold = std::ranges::find(holds, site(offset), &Hold::site);
  return hold != holds.end() && (hold->warps >> warp & 1) != 0 ? hold->blocks : 0;
}

Observation raced(const Trial& trial) {
  Observation observation = passing();
  observation.finding = {.code = Code::race,
                         .message = "out changes",
                         .tensor = "out",
                         .key = "any:forward",
                         .notes = {{"rate", "now and then"}},
                         .pass = Pass::forward};
  observation.reruns = {.runs = trial.reruns.count + 1, .wrong = trial.reruns.count};
  return observation;
}

FakeRunner::Behaviour kernel(const Rule& strikes,
                             const std::function<Observation(const Trial&)>& effect = raced) {
  return [=](const Trial& trial) {
    Observation observation = passing();
    observation.reruns.runs = trial.reruns.count + 1;
    if (!trial.reruns.delays) return observation;
    const auto& [holds, locates] = *trial.reruns.delays;
    if (!locates && strikes(holds)) observation = effect(trial);
    observation.sites = sites();
    for (const Hold& hold : locates ? holds : Holds{}) {
      const auto line = static_cast<int64_t>(hold.site.offset / 0x10);
      observation.locations.push_back({"BAR.SYNC", {{"/src/sync.cuh", 3}, {"/src/forward.cuh", line}}, 1});
    }
    return observation;
  };
}

Trial usual() { return {.subject = {{DType::f16, 8, 4, 4, 1024, 1024, 64, 64}}}; }
Trial delayed(uint64_t seed = 0) { return with_delays(usual(), 300, 0, seed); }

Finding finding_of(FakeRunner& runner, Trial& trial) {
  Lab lab(runner, false);
  Casebook casebook(lab);
  const Observation observation = casebook.examine(trial);
  casebook.consider(trial, observation, 0);
  return casebook.entries().empty() ? Finding{} : conclude(casebook.entries().front().failure, {});
}

std::string note(const Finding& finding, const std::string& label) {
  const auto found = std::ranges::find(finding.notes, label, &Note::label);
  return found == finding.notes.end() ? "" : found->text;
}

bool warp_2_is_late(const Holds& holds) { return held(holds, 0x200, 2) != 0 && held(holds, 0x200, 0) == 0; }

TEST(Delays, ASoundKernelGetsEveryScheduleAndNoFinding) {
  FakeRunner runner(kernel([](const Holds&) { return false; }));
  const Observation observation = examine_delays(runner, delayed());
  EXPECT_TRUE(observation.passed() && !observation.finding);
  EXPECT_EQ(observation.delayed_runs, 300);
  for (const Visited& visited : sites()) {
    EXPECT_TRUE(std::ranges::any_of(runner.trials, [&](const Trial& trial) {
      return std::ranges::count(trial.reruns.delays.value().holds, visited.site, &Hold::site) > 0;
    })) << visited.site.offset;
  }
}

TEST(Delays, ARaceIsCutDownToItsWarpAndLineUnderAnySeed) {
  for (uint64_t seed = 0; seed < 20; ++seed) {
    FakeRunner runner(kernel(warp_2_is_late));
    Trial trial = delayed(seed);
    const Finding finding = finding_of(runner, trial);
    EXPECT_EQ(finding.message,
              "out is wrong in 200 of 200 runs when warp 2 is held after the barrier at forward.cuh:32");
    EXPECT_EQ(note(finding, "source"), "/src/forward.cuh:32");
    EXPECT_NE(note(finding, "held").find("mine::forward+0x200: BAR.SYNC"), std::string::npos);
    EXPECT_EQ(runner.trials.back(), trial) << "its bad run must be the one on the stage";
    EXPECT_EQ(runner.history().size(), 1) << "it is confirmed in a fresh process";
  }
}

TEST(Delays, TheStoredScheduleIsTriedFirstAndAStaleOneIsReplaced) {
  FakeRunner runner(kernel(warp_2_is_late));
  Trial trial = delayed();
  finding_of(runner, trial);
  Trial stored = trial_from_json_text(to_json_text(trial));
  ASSERT_EQ(stored.reruns, trial.reruns);
  runner.trials.clear();
  EXPECT_EQ(finding_of(runner, stored).code, Code::race);
  EXPECT_EQ(runner.trials.at(1).reruns.delays, trial.reruns.delays);

  FakeRunner rebuilt(kernel([](const Holds& holds) { return held(holds, 0x300, 1) != 0; }));
  EXPECT_EQ(note(finding_of(rebuilt, stored), "source"), "/src/forward.cuh:48");
}

TEST(Delays, ADamagedScheduleIsRefused) {
  Trial trial = delayed();
  trial.reruns.delays = Delays{{{site(0), 1, kAllBlocks, kLongestHold + 1}}};
  EXPECT_THROW(trial_from_json_text(to_json_text(trial)), InputError);
}

TEST(Delays, TwoHoldsThatAreBothNeededStay) {
  FakeRunner runner(
      kernel([](const Holds& holds) { return held(holds, 0x100, 0) != 0 && held(holds, 0x300, 3) != 0; }));
  Trial trial = delayed();
  const std::string message = finding_of(runner, trial).message;
  EXPECT_EQ(trial.reruns.delays.value().holds.size(), 2);
  EXPECT_NE(message.find("warp 0 is held after the barrier at forward.cuh:16"), std::string::npos) << message;
  EXPECT_NE(message.find("warp 3 is held after the barrier at forward.cuh:48"), std::string::npos) << message;
}

TEST(Delays, ARaceBetweenBlocksKeepsItsChoiceOfBlocks) {
  FakeRunner runner(kernel([](const Holds& holds) { return (held(holds, 0x450, 1) & 3) == 1; }));
  Trial trial = with_delays(usual(), 5000, 0, 0);
  EXPECT_NE(finding_of(runner, trial).message.find("warp 1 of the even blocks is held before the store"),
            std::string::npos);
}

TEST(Delays, APlaceInTheLoopIsPreferredToTheStartOfTheBlock) {
  FakeRunner runner(
      kernel([](const Holds& holds) { return (held(holds, 0, 1) | held(holds, 0x300, 1)) != 0; }));
  Trial trial = delayed();
  trial.reruns.delays = Delays{{{site(0), 2, kAllBlocks, 20}}};
  EXPECT_EQ(note(finding_of(runner, trial), "source"), "/src/forward.cuh:48");
}

TEST(Delays, ARaceThatStrikesNowAndThenWhateverIsHeldGetsNoLine) {
  int64_t runs = 0;
  FakeRunner runner([&](const Trial& trial) {
    const int64_t before = std::exchange(runs, runs + trial.reruns.count);
    Observation observation = kernel([&](const Holds&) { return runs / 20 > before / 20; })(trial);
    observation.reruns.wrong = runs / 20 - before / 20;
    return observation;
  });
  Trial trial = delayed();
  const Finding finding = finding_of(runner, trial);
  EXPECT_EQ(finding.code, Code::race);
  EXPECT_EQ(note(finding, "source"), "");
}

TEST(Delays, AFaultThatNeedsAHoldIsARaceAndATimeoutIsNoHang) {
  FakeRunner faults(kernel(warp_2_is_late, [](const Trial&) { return failing(Code::crash); }));
  Trial trial = delayed();
  const Finding fault = finding_of(faults, trial);
  EXPECT_TRUE(fault.code == Code::race && fault.loud);
  EXPECT_EQ(fault.message, "crash, when warp 2 is held after the barrier at forward.cuh:32");

  FakeRunner waits(kernel(warp_2_is_late, [](const Trial&) { return failing(Code::hang); }));
  trial = delayed();
  EXPECT_EQ(finding_of(waits, trial).code, Code::suspect);
}

TEST(Delays, WhatFailsWithNoHoldIsNotLaidToThemAndIsSaid) {
  for (const Observation& unheld : {wrong(1), failing(Code::crash), failing(Code::hang), passing(),
                                    Observation{.outcome = Outcome::undecided, .reason = "no library"}}) {
    FakeRunner runner([&](const Trial&) { return unheld; });
    const Observation observation = examine_delays(runner, delayed());
    EXPECT_TRUE(observation.outcome == Outcome::skipped && !observation.finding);
    EXPECT_TRUE(observation.remarks.at(0).starts_with("delays were not tried: "));
  }
}

TEST(Delays, AKernelThatIsWrongOnlyWhenPatchedIsSuspect) {
  FakeRunner runner([](const Trial& trial) { return trial.reruns.delays ? wrong(1) : passing(); });
  Trial trial = delayed();
  const Finding finding = finding_of(runner, trial);
  EXPECT_TRUE(finding.code == Code::suspect && !finding.is_error());
}

TEST(Delays, SchedulesThatCouldNotRunAreNotTakenForPassed) {
  const auto gives_up = [](const Trial&) {
    return Observation{.outcome = Outcome::undecided, .reason = "lost"};
  };
  FakeRunner runner(kernel([](const Holds& holds) { return !holds.empty(); }, gives_up));
  EXPECT_EQ(examine_delays(runner, delayed()).remarks,
            std::vector<std::string>{"delays were not tried: lost"});
}

/// A race that strikes by itself from 2 batch entries and 256 keys on.
Failure pursued(const Rule& strikes, Trial& smallest) {
  FakeRunner runner([&](const Trial& trial) {
    if (trial.reruns.delays) return kernel(strikes)(trial);
    return trial.problem().batch >= 2 && trial.problem().kv_len >= 256 ? raced(trial) : passing();
  });
  Lab lab(runner, false);
  Failure race{.trial = usual(), .observation = raced(usual())};
  smallest = smallest_racing_case(lab, race);
  locate_race(lab, race, smallest);
  return race;
}

TEST(Delays, ARaceThatStruckByItselfGetsItsLineOnTheSmallestCase) {
  Trial smallest;
  const Failure race = pursued(warp_2_is_late, smallest);
  EXPECT_EQ(smallest.problem().shape_of(Role::k), (Dims{2, 1, 256, 64}));
  EXPECT_EQ(race.trial.problem(), smallest.problem());
  EXPECT_EQ(note(conclude(race, {}), "source"), "/src/forward.cuh:32");
  EXPECT_TRUE(note(conclude(race, {}), "undelayed").starts_with("now and then"));
}

TEST(Delays, ARaceThatNoHoldPlacesSaysWhy) {
  Trial smallest;
  const Failure hidden = pursued([](const Holds&) { return false; }, smallest);
  EXPECT_EQ(hidden.trial, usual());
  EXPECT_TRUE(note(conclude(hidden, {}), "delays").starts_with("it strikes only without them"));
  const Failure constant = pursued([](const Holds&) { return true; }, smallest);
  EXPECT_TRUE(note(conclude(constant, {}), "delays").starts_with("it strikes with no warp held up"));
}

TEST(RaceProbe, OnAGpuItFillsTheCardUndelayedAndThenDelays) {
  FakeRunner runner([](const Trial&) { return passing(); });
  Random random(0);
  Trial base = usual();
  base.problem().batch = 1;
  const auto gpu = race_probe().derive(base, {.abilities = runner.abilities(), .gpu = true}, random);
  const Problem& full = gpu.at(0).problem();
  EXPECT_GE(full.batch * full.heads * full.q_len, 1024 * 128);
  EXPECT_TRUE(!gpu[0].reruns.delays && gpu.at(1).reruns.delays);
  for (const Trial& trial : race_probe().derive(base, {.abilities = runner.abilities()}, random))
    EXPECT_FALSE(trial.reruns.delays);

  runner.abilities().limits.batch = 1;
  EXPECT_EQ(on_a_full_card(base, runner.abilities()).problem().shape_of(Role::q), (Dims{1, 128, 1024, 64}));
}

TEST(RaceProbe, APackedBatchFillsTheCardWithMoreSequences) {
  const Abilities abilities{.dtypes = 1 << ATTN_F16, .features = ATTN_VARLEN | ATTN_PAGED | ATTN_SEQUSED};
  for (const Packing& packing : {Packing{.queries = true, .keys = true}, Packing{.page_size = 16}}) {
    Trial trial = usual();
    Random random(0);
    pack(trial.problem(), packing, abilities, random);
    const Problem full = on_a_full_card(trial, abilities).problem();
    EXPECT_NO_THROW(validate(full));
    EXPECT_TRUE(full.batch == 32 && full.paged() == trial.problem().paged());
  }
}

}  // namespace
}  // namespace attn
