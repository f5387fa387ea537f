#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "core/error.hpp"
#include "report/needs.hpp"
#include "tests/triage/trials.hpp"

namespace attn {
namespace {

TEST(Traits, EachHasWords) {
  for (const TraitRule& rule : trait_rules())
    EXPECT_EQ(std::string_view(name_in_words(rule.trait)).empty(), std::string_view(rule.name).empty())
        << rule.name;
}

TEST(Triage, TheHeadlineHoldsTheTriggerAndTheFlagThatDeclaresIt) {
  const auto kernel = [](const Trial& t) { return t.problem().q_len > 2048 ? wrong(1) : passing(); };
  const auto findings = findings_of(kernel, {usual([](Trial& t) { t.problem().q_len = 32833; })});
  ASSERT_EQ(findings.size(), 1);
  EXPECT_EQ(findings[0].message, "out is wrong, with q-len above 2,048");
  EXPECT_EQ(findings[0].trigger, Names{"long-queries"});
  EXPECT_TRUE(note(findings[0], "declare").starts_with("--requires max-queries=2048"));
  EXPECT_TRUE(note(findings[0], "case").starts_with("bf16, batch 1, 1 head, 2049 x 8, head size 8"));
}

TEST(Triage, ReachFollowsTheMildestValuesThatFail) {
  for (const auto& [limit, reach] : {std::pair{100.F, Reach::edge}, {5000.F, Reach::extreme}}) {
    const auto kernel = [limit = limit](const Trial& t) {
      return shapes_logits(t.subject.recipe) && -t.subject.recipe.level > limit ? wrong(1) : passing();
    };
    const auto findings = findings_of(kernel, {with_values(Family::shifted_logits, -1e5)});
    ASSERT_EQ(findings.size(), 1);
    EXPECT_EQ(std::pair(findings[0].reach, findings[0].is_error()), std::pair(reach, reach == Reach::edge));
  }
}

TEST(Triage, ASizeIsNoTriggerWhereItOnlyChangesTheOddsOfARareValue) {
  const auto headline_if = [](uint64_t one_seed_in) {
    const auto kernel = [&](const Trial& t) {
      const Recipe& recipe = t.subject.recipe;
      const bool strikes = shapes_values(recipe) && recipe.seed % one_seed_in == 0;
      return strikes && t.problem().heads > 1 && t.problem().kv_len % 128 != 0 ? wrong(1) : passing();
    };
    return findings_of(kernel, {with_values(Family::outliers, 20)}).at(0).message;
  };
  EXPECT_EQ(headline_if(5), "out is wrong, with rare outliers 20 times as large");
  EXPECT_EQ(headline_if(1),
            "out is wrong, with rare outliers 20 times as large, more than one KV head and kv-len not a "
            "multiple of 128");
}

TEST(Triage, AnExtremeValueIsOneFaultWhateverElseBringsItOut) {
  const auto kernel = [](const Trial& t) {
    const Problem& p = t.problem();
    return p.softmax_scale() < 0 && (p.causal || p.kv_len % 128 != 0) ? wrong(1) : passing();
  };
  const Trial partial = usual([](Trial& t) { t.problem().scale = -1; });
  Trial whole = partial;
  whole.problem().q_len = whole.problem().kv_len = 128;
  EXPECT_EQ(findings_of(kernel, {partial, whole}).size(), 1U);
}

TEST(Triage, AnExtremeShapeIsAWarningOnlyIfItFailsCleanly) {
  const Trial many = usual([](Trial& t) {
    t.problem().heads = t.problem().kv_heads = 65536, t.problem().q_len = t.problem().kv_len = 4;
  });
  for (const Code code : {Code::launch_failed, Code::crash}) {
    const auto kernel = [code](const Trial& t) {
      return t.problem().heads > 65535 ? failing(code) : passing();
    };
    const Finding finding = findings_of(kernel, {many}).at(0);
    EXPECT_EQ(std::pair(finding.reach, finding.is_error()), std::pair(Reach::extreme, code == Code::crash));
  }
}

TEST(Triage, NoErrorHidesBehindAWarning) {
  const auto kernel = [](const Trial& t) {
    const Recipe& recipe = t.subject.recipe;
    return has_huge_logits(recipe) || (recipe.family == Family::sloped_logits && !recipe.normal_qk)
               ? wrong(1)
               : passing();
  };
  const auto findings = findings_of(
      kernel, {with_values(Family::shifted_logits, -1e5), with_values(Family::sloped_logits, 100)});
  EXPECT_EQ(std::ranges::count_if(findings, &Finding::is_error), 1);
}

TEST(Triage, ShrinkingKeepsToThePinsAndClaimsNothingOfThem) {
  FakeRunner runner([](const Trial&) { return wrong(1); });
  const Finding finding =
      findings_of(runner, {usual()}, {.dtypes = {DType::f16}, .options = {{&kCausal, {.causal = true}}}})
          .at(0);
  for (const Trial& trial : runner.trials)
    EXPECT_TRUE(trial.problem().causal && trial.problem().dtype == DType::f16);
  EXPECT_EQ(note(finding, "needs"),
            "nothing special; backward, grouped heads, batch and heads do not matter");
}

TEST(Triage, OneFaultIsOneFindingWhateverElseTheCaseHas) {
  const auto kernel = [](const Trial& t) { return t.problem().causal ? wrong(0.1) : passing(); };
  const auto findings =
      findings_of(kernel, {with_window(), usual(), with_far(Role::k), with_values(Family::flat, 1024)});
  ASSERT_EQ(findings.size(), 1);
  EXPECT_EQ(findings[0].trigger, Names{"causal"});
}

TEST(Triage, ALargeFaultStandsOutFromASmallOneInEveryCase) {
  const auto kernel = [](const Trial& t) { return wrong(t.problem().windowed() ? 1 : 0.02); };
  const auto findings = findings_of(kernel, {usual(), with_window(), with_window()});
  ASSERT_EQ(findings.size(), 2);
  EXPECT_EQ(findings[1].trigger, Names{"window"});
}

TEST(Triage, ACrashAndASilentWrongResultAreTwo) {
  const auto kernel = [](const Trial& t) {
    return is_far(t, Role::v) ? failing(Code::crash) : (is_far(t, Role::k) ? wrong(1) : passing());
  };
  const auto findings = findings_of(kernel, {with_far(Role::k), with_far(Role::v)});
  ASSERT_EQ(findings.size(), 2);
  EXPECT_EQ(std::pair(findings[0].tensor, findings[0].loud), std::pair(std::string("k"), false));
  EXPECT_EQ(std::pair(findings[1].tensor, findings[1].loud), std::pair(std::string("v"), true));
  EXPECT_NE(findings[0].id(), findings[1].id());
}

TEST(Triage, AMisreadStrideIsOneFaultWhetherItLandsOnNumbersOrFaults) {
  for (const Placement& layout : {Placement{.broadcast = 1U << kHead}, Placement{.pad = 64}}) {
    const auto kernel = [](const Trial& t) {
      if (t.placements[Role::k] == Placement{} && t.placements[Role::q] == Placement{}) return passing();
      return t.problem().windowed() ? failing(Code::crash) : (t.problem().causal ? wrong(1) : passing());
    };
    const auto loud = [&](Role role) {
      return usual([&](Trial& t) { t.placements[role] = layout, t.problem().window_left = 7; });
    };
    const Trial silent = usual([&](Trial& t) { t.placements[Role::k] = layout; });
    for (const auto& trials : {std::vector{silent, loud(Role::k)}, {loud(Role::k), silent}}) {
      const auto findings = findings_of(kernel, trials);
      ASSERT_EQ(findings.size(), 1);
      EXPECT_FALSE(findings[0].loud);
      EXPECT_NE(note(findings[0], "also"), "");
    }
    EXPECT_EQ(findings_of(kernel, {silent, loud(Role::q)}).size(), 2);
  }
}

TEST(Triage, AHeadlineThatNamesTheBiasDoesNotSayThatAllItsTensorsNeedOne) {
  FakeRunner runner([](const Trial& t) {
    const bool of_bias = t.problem().bias && t.placements[Role::bias].offset % 8 != 0;
    return of_bias || t.placements[Role::q].offset % 8 != 0 ? failing(Code::crash) : passing();
  });
  runner.abilities().features |= ATTN_BIAS;
  const auto findings = findings_of(
      runner, {usual([](Trial& t) { t.placements[Role::q].offset = 1; }),
               usual([](Trial& t) { t.problem().bias = DType::f16, t.placements[Role::bias].offset = 1; })});
  ASSERT_EQ(findings.size(), 1);
  EXPECT_TRUE(findings[0].message.starts_with("the kernel takes q and bias with")) << findings[0].message;
  EXPECT_TRUE(findings[0].message.ends_with("and then faults")) << findings[0].message;
}

TEST(Triage, AForwardAndABackwardFaultAreTwo) {
  const auto kernel = [](const Trial& t) {
    if (is_far(t, Role::k)) return failing(Code::crash);
    return is_far(t, Role::v) && t.problem().backward ? failing(Code::crash, Pass::backward) : passing();
  };
  EXPECT_EQ(findings_of(kernel, {with_far(Role::k), with_far(Role::v)}).size(), 2);
}

TEST(Triage, ACauseMustFitASecondCase) {
  const auto always = [](const Trial&) { return wrong(1, Role::out, Cause::lost_key); };
  EXPECT_EQ(findings_of(always, {usual()}).at(0).fit, Cause::lost_key);
  const auto when_tiny = [](const Trial& t) {
    return t.problem().kv_len <= 8 ? wrong(1, Role::out, Cause::lost_key) : wrong(1);
  };
  const Finding finding = findings_of(when_tiny, {usual()}).at(0);
  EXPECT_FALSE(finding.fit);
  EXPECT_EQ(finding.cause, "");
}

TEST(Triage, AShortcutExcusesOnlyWhatTheJudgeSaysItCan) {
  const auto kernel = [](const Trial& t) {
    Observation rounding = wrong(0.01, Role::out, Cause::scaled_in_16_bits);
    rounding.finding->code = Code::low_precision;
    if (shapes_values(t.subject.recipe)) return wrong(1);
    return shapes_logits(t.subject.recipe) && t.shortcuts.empty() ? wrong(0.3) : rounding;
  };
  const auto findings =
      findings_of(kernel, {with_values(Family::large_logits, 16), with_values(Family::offset, 3)});
  ASSERT_EQ(findings.size(), 2);
  EXPECT_EQ(findings[0].code, Code::low_precision);
  EXPECT_EQ(findings[1].trigger, Names{"value-values"});
}

TEST(Triage, MisalignedRowsNameEachTensorWhetherItsPitchOrItsAddressComesFirst) {
  const auto kernel = [](const Trial& t) {
    const bool faults = t.placements[Role::v].pad % 8 != 0 || t.placements[Role::q].offset % 8 != 0;
    return faults ? failing(Code::crash) : passing();
  };
  const Trial pitch = usual([](Trial& t) { t.placements[Role::v].pad = 1; });
  const Trial address = usual([](Trial& t) { t.placements[Role::q].offset = 1; });
  for (const std::vector<Trial>& trials : {std::vector{pitch, address}, {address, pitch}}) {
    const auto findings = findings_of(kernel, trials);
    ASSERT_EQ(findings.size(), 1);
    EXPECT_TRUE(findings[0].message.starts_with("the kernel takes q and v with rows at"))
        << findings[0].message;
  }
}

TEST(Triage, AShortcutThatComesOfAKnownFaultIsStudiedOnce) {
  const Trial mild = usual([](Trial& t) { t.subject.recipe.seed = 9; });
  const auto trials_for = [&](size_t sightings) {
    FakeRunner runner([](const Trial& t) {
      Observation slight = wrong(0.01, Role::out, Cause::sums_in_16_bits);
      slight.finding->code = Code::low_precision;
      return t.subject.recipe.seed == 9 ? slight : wrong(1);
    });
    std::vector<Trial> trials(1 + sightings, mild);
    trials[0] = usual();
    EXPECT_EQ(findings_of(runner, trials).size(), 1);
    return runner.trials.size();
  };
  EXPECT_EQ(trials_for(2), trials_for(1) + 1);
}

TEST(Triage, FoldingLosesNothingWhenTheKernelCanRunNoMore) {
  bool is_stopped = false;
  FakeRunner runner([&](const Trial& t) {
    if (is_stopped) throw Inconclusive("interrupted");
    Observation rounding = wrong(0.01, Role::out, Cause::scaled_in_16_bits);
    rounding.finding->code = Code::low_precision;
    return t.problem().windowed() ? wrong(1) : shapes_logits(t.subject.recipe) ? rounding : passing();
  });
  Lab lab(runner, true);
  Casebook casebook(lab);
  for (Trial trial : {with_window(), with_values(Family::large_logits, 16)}) {
    const Observation observation = casebook.examine(trial);
    casebook.consider(trial, observation, 0);
  }
  is_stopped = true;
  const size_t trials = runner.trials.size();
  casebook.fold();
  EXPECT_GT(runner.trials.size(), trials);
  EXPECT_EQ(casebook.entries().size(), 2);
}

TEST(Triage, AFailureWhoseStudyIsInterruptedHidesNoOther) {
  bool is_interrupted = false;
  FakeRunner runner([&](const Trial& t) {
    if (is_interrupted) throw Inconclusive("interrupted");
    return t.problem().window_left >= 0 ? wrong(1) : passing();
  });
  Lab lab(runner, true);
  Casebook casebook(lab);
  casebook.consider(with_window(), wrong(1), 0);
  is_interrupted = true;
  EXPECT_THROW(casebook.consider(usual(), wrong(1), 1), Inconclusive);
  casebook.fold();
  EXPECT_EQ(casebook.entries().size(), 2U);
}

TEST(Triage, AFailureWithExtremeValuesIsNoErrorUntilItIsStudied) {
  for (const float level : {-100.F, -1e5F}) {
    FakeRunner runner([](const Trial&) -> Observation { throw Inconclusive("out of memory"); });
    Lab lab(runner, true);
    Casebook casebook(lab);
    EXPECT_THROW(casebook.consider(with_values(Family::shifted_logits, level), wrong(1), 0), Inconclusive);
    EXPECT_EQ(conclude(casebook.entries().front().failure, lab.plain()).is_error(), level == -100.F);
  }
}

TEST(Triage, OneWrongElementIsOneFaultInAnySize) {
  const auto behaviour = [](const Trial& t) {
    const double share = 1 / static_cast<double>(count_of(t.problem().shape_of(Role::out)));
    Observation observation = wrong(std::sqrt(share));
    observation.finding->size = {std::sqrt(share), std::sqrt(share), 1, share};
    return observation;
  };
  EXPECT_EQ(findings_of(behaviour, {usual(), usual([](Trial& t) { t.problem().q_len = 1; })}).size(), 1);
}

TEST(Triage, ATailIsOneFaultInPackedSequencesToo) {
  const Trial packed = usual([](Trial& t) {
    Problem& p = t.problem();
    p.cu_seqlens_q = p.cu_seqlens_k = {0, 97, 130};
    p.q_tokens = p.kv_tokens = 130;
  });
  FakeRunner runner([](const Trial& t) {
    const Problem& p = t.problem();
    return p.sequence(0).kv_len % 64 + p.sequence(p.batch - 1).kv_len % 64 > 0 ? failing(Code::crash)
                                                                               : passing();
  });
  runner.abilities().features |= ATTN_VARLEN;
  EXPECT_EQ(findings_of(runner, {usual(), packed}).size(), 1);
}

TEST(Triage, AFlagIsAdvisedOnlyForWhatHoldsInEveryCall) {
  const auto cause_with = [](GradMode least) {
    FakeRunner runner([least](const Trial& t) {
      Observation observation = wrong(1, Role::out, Cause::not_causal);
      observation.flags = "--no-causal";
      return t.problem().causal && t.grad_mode >= least ? observation : passing();
    });
    runner.abilities().features |= ATTN_GRAD_MODES;
    const Trial trial =
        usual([](Trial& t) { t.grad_mode = GradMode::no_grad, t.problem().backward = false; });
    return findings_of(runner, {trial}).at(0).cause;
  };
  EXPECT_EQ(cause_with(GradMode::enabled), "a cause; if that is meant, pass --no-causal");
  EXPECT_EQ(cause_with(GradMode::no_grad), "a cause");
}

TEST(Triage, ASlowKernelIsNoHang) {
  FakeRunner* self = nullptr;
  FakeRunner slow(
      [&](const Trial&) { return self->patience == Patience::generous ? passing() : failing(Code::hang); });
  self = &slow;
  EXPECT_TRUE(findings_of(slow, {usual(), usual()}).empty());
  EXPECT_EQ(slow.trials.size(), 3);
  const auto hanging = [](const Trial& t) { return t.problem().causal ? failing(Code::hang) : passing(); };
  EXPECT_EQ(findings_of(hanging, {usual()}).at(0).code, Code::hang);
}

TEST(Triage, AForwardFaultThatEqualLogitsHideIsNoSecondFault) {
  for (const double error : {0.005, 1.0}) {
    const auto kernel = [&](const Trial& t) {
      if (t.subject.recipe.family != Family::flat) return wrong(0.005);
      return t.problem().backward ? wrong(error, Role::dq) : passing();
    };
    EXPECT_EQ(findings_of(kernel, {usual(), with_values(Family::flat, 1)}).size(), error == 1 ? 2 : 1);
  }
}

TEST(Triage, AFaultThatWasIsolatedAheadOfItsTurnSparesTheStudyOfItsLike) {
  const auto kernel = [](const Trial& t) {
    return t.problem().windowed() || is_far(t, Role::k) ? wrong(1) : passing();
  };
  FakeRunner runner(kernel);
  Lab lab(runner, true, {});
  const Casebook casebook(lab);
  const auto ahead = [&](const Trial& trial) {
    return Examined{.trial = trial, .observation = kernel(trial)};
  };
  Study first = casebook.foresee(ahead(with_window()), {}).value();
  first.run(runner);
  Trial alike = with_window();
  alike.problem().batch = 3;
  EXPECT_TRUE(casebook.foresee(ahead(alike), {}));
  EXPECT_FALSE(casebook.foresee(ahead(alike), std::array{first.failure()}));
  EXPECT_TRUE(casebook.foresee(ahead(with_far(Role::k)), std::array{first.failure()}));
}

TEST(Triage, AnExceptionInADtypeThatNeverWorksIsARefusal) {
  const auto only_fp32 = [](const Trial& t) {
    return t.problem().dtype == DType::f32 ? passing() : failing(Code::exception);
  };
  EXPECT_TRUE(findings_of(only_fp32, {usual()}).empty());
  const auto only_tiles = [](const Trial& t) {
    return t.problem().kv_len % 64 == 0 ? passing() : failing(Code::exception);
  };
  EXPECT_EQ(findings_of(only_tiles, {usual()}).at(0).message, "exception, with kv-len not a multiple of 64");
}

}  // namespace
}  // namespace attn
