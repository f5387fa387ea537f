#include <gtest/gtest.h>

#include "attention/slots.hpp"
#include "core/error.hpp"
#include "core/text.hpp"
#include "trial/trial.hpp"

namespace attn {
namespace {

TEST(DTypes, EveryNarrowValueSurvivesARoundTrip) {
  for (uint32_t bits = 0; bits < 1 << 16; ++bits) {
    if (!std::isnan(bf16_to_float(bits))) {
      ASSERT_EQ(float_to_bf16(bf16_to_float(bits)), bits);
    }
    if (!std::isnan(f16_to_float(bits))) {
      ASSERT_EQ(float_to_f16(f16_to_float(bits)), bits);
    }
    if (bits < 256 && !std::isnan(e4m3_to_float(bits))) {
      ASSERT_EQ(float_to_e4m3(e4m3_to_float(bits)), bits);
    }
  }
}

TEST(DTypes, TiesGoToEvenAndRangesEndAsTheFormatsSay) {
  EXPECT_EQ(round_to(DType::bf16, 1 + 0x1p-8), 1);
  EXPECT_EQ(round_to(DType::bf16, 1 + 0x3p-8), 1 + 0x1p-6);
  EXPECT_EQ(round_to(DType::f16, 0x3p-25), 0x1p-23);
  EXPECT_TRUE(std::isinf(round_to(DType::f16, 65520)));
  EXPECT_EQ(round_to(DType::e4m3, 1000), 448);
}

TEST(Problems, ContradictionsAreRefused) {
  EXPECT_NO_THROW(validate({.heads = 4, .kv_heads = 2}));
  EXPECT_THROW(validate({.heads = 4, .kv_heads = 3}), InputError);
  EXPECT_THROW(validate({.batch = 2, .q_len = 4, .cu_seqlens_q = {0, 3, 2}, .q_tokens = 4}), InputError);
}

TEST(Slots, RowsPastTheLastOffsetAreUnused) {
  const Problem problem{.batch = 2,
                        .q_len = 3,
                        .kv_len = 3,
                        .cu_seqlens_q = {0, 3, 5},
                        .cu_seqlens_k = {0, 3, 5},
                        .q_tokens = 9,
                        .kv_tokens = 5};
  const std::vector<RowBlock> unused = unused_blocks(problem, Role::out);
  ASSERT_EQ(unused.size(), 1);
  EXPECT_EQ(std::pair(unused[0].row, unused[0].rows), std::pair(5L, 4L));
  EXPECT_TRUE(unused_blocks(problem, Role::k).empty());
}

TEST(Placements, PackedTensorsInterleaveTheirRows) {
  Trial trial{
      .subject = {
          {.batch = 2, .heads = 4, .kv_heads = 2, .q_len = 5, .kv_len = 5, .head_dim = 8, .v_dim = 8}}};
  for (const Role role : {Role::q, Role::k, Role::v}) trial.placements[role].packed = true;
  EXPECT_EQ(site_of(trial, Role::v).stride, (Dims{320, 8, 64, 1}));
  EXPECT_EQ(site_of(trial, Role::v).offset, 48);
}

TEST(Placements, AFarAxisCrossesItsReachInFewElements) {
  Trial trial{.subject = {{.q_len = 6, .kv_len = 6}}};
  trial.placements[Role::k] = {.far_axis = kRow, .far_reach = int64_t{1} << 32};
  EXPECT_GE(view_of(trial, Role::k).offset({0, 0, 3, 0}), int64_t{1} << 32);
  EXPECT_LT(bytes_of(trial), 4096);
}

TEST(Trials, JsonKeepsEveryPart) {
  Trial trial{
      .subject = {{.causal = true, .scale = -0.125, .dropout_seed = ~uint64_t{0}}, {Family::flat, 3, 9}},
      .probe = "history"};
  trial.placements[Role::dout] = {.order = kRowMajor, .pad = 1, .guard = Guard::end};
  trial.earlier = {Trial{.launch = Launch::graph, .reruns = {.count = 4}}};
  EXPECT_EQ(trial_from_json_text(to_json_text(trial)), trial);
  EXPECT_THROW(trial_from_json_text("[1"), InputError);
}

TEST(Text, AShellLineKeepsItsWordsText) {
  EXPECT_EQ(shell_line({"cpu+a.b", "two words", "$(x)"}), "cpu+a.b 'two words' '$(x)'");
}

}  // namespace
}  // namespace attn
