// What triage takes for a race, and what it keeps apart from one.

#include <gtest/gtest.h>

#include "tests/triage/trials.hpp"

namespace attn {
namespace {

TEST(Races, NoiseBesideARaceIsTheRaceButARoundingThatFitsIsNot) {
  for (const Cause cause : {Cause::sums_in_16_bits, Cause::scaled_in_16_bits}) {
    const auto kernel = [cause](const Trial& t) {
      Observation slight = wrong(0.01, Role::out, cause);
      slight.finding->code = Code::low_precision;
      return t.reruns.count == 99 ? failing(Code::race) : slight;
    };
    const auto findings = findings_of(kernel, {usual(), usual([](Trial& t) { t.reruns.count = 99; })});
    ASSERT_EQ(findings.size(), cause == Cause::sums_in_16_bits ? 1 : 2);
    EXPECT_EQ(findings.back().code, Code::race);
  }
}

TEST(Races, ARaceInAHugeCaseIsNoOverflowButAnOverflowBesideItIs) {
  const Trial huge = usual([](Trial& t) { t.problem().batch = 1 << 18; });
  for (const bool wanders : {true, false}) {
    int calls = 0;
    const auto kernel = [&](const Trial& t) {
      if (t.reruns.count == 99) return failing(Code::race);
      Observation observation = wrong(1);
      observation.finding->index = Dims{wanders ? ++calls : 0};
      return bytes_of(t) > int64_t{4} << 30 ? observation : passing();
    };
    const auto findings = findings_of(kernel, {huge, usual([](Trial& t) { t.reruns.count = 99; })});
    ASSERT_EQ(findings.size(), wanders ? 1 : 2);
    EXPECT_EQ(findings[0].code, wanders ? Code::race : Code::index_overflow);
  }
}

TEST(Races, UnwrittenRowsOnASideStreamAreNoRace) {
  for (const bool is_known : {false, true}) {
    int calls = 0;
    FakeRunner runner([&](const Trial& t) {
      if (!t.problem().backward) return passing();
      if (t.poison[Area::own_memory] == kNanPoison && t.launch == Launch::plain)
        return failing(Code::unwritten_output, Pass::backward);
      if (t.reruns.count > 0) return failing(Code::race, Pass::backward);
      return t.launch != Launch::plain && ++calls == 1 ? wrong(1, Role::dq) : passing();
    });
    runner.has_gpu = true;
    runner.abilities().features |= ATTN_OWN_OUTPUTS;
    std::vector<Trial> trials{usual([](Trial& t) { t.launch = Launch::late_producer; })};
    if (is_known)
      trials.insert(trials.begin(), usual([](Trial& t) { t.poison[Area::own_memory] = kNanPoison; }));
    const std::vector<Finding> findings = findings_of(runner, trials);
    ASSERT_EQ(findings.size(), 1);
    EXPECT_EQ(findings[0].code, Code::unwritten_output);
  }
}

TEST(Races, AFailureThatDoesNotRepeatIsNoRace) {
  for (const Observation& later :
       {passing(), Observation{.outcome = Outcome::undecided, .reason = "KeyError"}}) {
    int calls = 0;
    const Finding finding =
        findings_of([&](const Trial&) { return calls++ == 0 ? wrong(1) : later; }, {usual()}).at(0);
    EXPECT_EQ(std::pair(finding.code, finding.is_error()), std::pair(Code::unrepeatable, true));
    EXPECT_EQ(note(finding, "rerun"), later.reason);
  }
}

TEST(Races, WhatIsLeftInSharedMemoryIsNoRace) {
  for (const bool also_among_zeros : {false, true}) {
    FakeRunner runner([&](const Trial& t) {
      const int byte = t.poison[Area::shared_memory];
      const bool is_raced = t.reruns.count == 99 && (also_among_zeros || byte == Poison::kLeftAlone);
      return is_raced ? failing(Code::race) : (byte > 0 ? wrong(1) : passing());
    });
    runner.has_gpu = true;
    const std::vector<Finding> findings =
        findings_of(runner, {usual([](Trial& t) { t.poison[Area::shared_memory] = kNanPoison; }),
                             usual([](Trial& t) { t.reruns.count = 99; })});
    ASSERT_EQ(findings.size(), 1U);
    EXPECT_EQ(findings[0].code, also_among_zeros ? Code::race : Code::stale_read);
  }
}

TEST(Races, PoisonThatAnotherWorkerWipesMakesNoRace) {
  FakeRunner runner([calls = 0](const Trial& t) mutable {
    if (t.poison[Area::shared_memory] > 0 && t.alone) return wrong(1);
    if (t.poison[Area::shared_memory] == 0) return passing();
    return ++calls == 1 ? wrong(1) : (t.reruns.count > 0 ? failing(Code::race) : passing());
  });
  runner.has_gpu = true;
  const std::vector<Finding> findings = findings_of(runner, {usual()});
  ASSERT_EQ(findings.size(), 1U);
  EXPECT_EQ(findings[0].code, Code::stale_read);
}

TEST(Races, AStaleReadOnASharedCardIsNoRaceButARaceBesideItIs) {
  for (const bool has_race : {false, true}) {
    FakeRunner runner([&](const Trial& t) {
      const bool reads_stale = t.problem().kv_len % 128 != 0;
      if (t.reruns.count == 99 && (reads_stale || has_race)) return failing(Code::race);
      return reads_stale && t.poison[Area::shared_memory] > 0 ? wrong(1) : passing();
    });
    runner.has_gpu = true;
    const std::vector<Finding> findings =
        findings_of(runner, {usual([](Trial& t) { t.poison[Area::shared_memory] = kNanPoison; }),
                             usual([](Trial& t) { t.reruns.count = 99; })});
    ASSERT_EQ(findings.size(), 1U);
    EXPECT_EQ(findings[0].code, has_race ? Code::race : Code::stale_read);
  }
}

}  // namespace
}  // namespace attn
