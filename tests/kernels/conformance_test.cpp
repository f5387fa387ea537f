#include <gtest/gtest.h>

#include <set>

#include "kernels/common/dropout.hpp"
#include "tests/gpu.hpp"
#include "tests/kernels/plain.hpp"

namespace attn::kernels::test {
namespace {

struct Shipped {
  const char* test_name;
  const char* name;
  int lowest_architecture, highest_architecture;
};

void PrintTo(const Shipped& shipped, std::ostream* text) { *text << shipped.test_name; }

constexpr Shipped kShipped[] = {
    {"cpu", "cpu", 0, 9999},
#ifdef ATTN_HAS_CUDA
    {"cuda", "cuda", 80, 9999},
    {"cuda_hopper", "hopper", 90, 90},
    {"cuda_ring", "ring", 80, 9999},
#endif
};

class Conformance : public testing::TestWithParam<Shipped> {
 protected:
  void SetUp() override {
    if (!plugin_.on_gpu()) return;
    const int architecture = gpu_architecture();
    if (architecture == 0) return skip_for_lack_of_gpu();
    if (architecture < GetParam().lowest_architecture || architecture > GetParam().highest_architecture) {
      GTEST_SKIP() << "no GPU that runs this kernel";
    }
  }

  bool has_backward() const { return plugin_.kernel->backward != nullptr; }

  void expect_right(const Scenario& scenario) const {
    Call call(plugin_, scenario);
    ASSERT_EQ(call.run(), ATTN_OK) << call.message.data() << ": " << scenario.text();
    EXPECT_EQ(differences_from_plain(call), "") << scenario.text();
  }

  const Plugin plugin_{GetParam().name};
};

TEST_P(Conformance, MatchesPlainLoopsOnRandomCalls) {
  for (uint32_t seed = 0; seed < 200; ++seed) expect_right(Scenario::random(plugin_, seed));
}

TEST_P(Conformance, MatchesPlainLoopsOverManyTiles) {
  for (const int64_t size : {64, 128}) {
    if (plugin_.info.max_head_dim > 0 && size > plugin_.info.max_head_dim) continue;
    expect_right({.q_len = 600,
                  .kv_len = 777,
                  .head_dim = size,
                  .v_dim = size,
                  .causal = size == 128,
                  .backward = has_backward()});
  }
}

TEST_P(Conformance, DecodesFromALongPagedCache) {
  if (!plugin_.has(ATTN_PAGED)) return;
  for (const int64_t rows : {1, 5}) {
    expect_right({.batch = 3,
                  .heads = 8,
                  .q_len = rows,
                  .kv_len = 5000,
                  .causal = true,
                  .window_left = rows == 1 ? -1 : 1500,
                  .seqused = true,
                  .page_size = 16,
                  .odd_layouts = true});
  }
}

TEST_P(Conformance, TakesAnEmptyBatchAndMoreHeadsThanAGridHasRows) {
  const int64_t size = std::max<int64_t>(plugin_.info.head_dim_multiple, 1);
  for (const auto& [batch, heads] : {std::pair{0, 1}, {65537, 1}, {1, 65537}}) {
    expect_right({.batch = batch,
                  .heads = heads,
                  .kv_heads = heads,
                  .q_len = 1,
                  .kv_len = 1,
                  .head_dim = size,
                  .v_dim = size,
                  .backward = has_backward()});
  }
}

TEST_P(Conformance, RepeatsItsBitsAndLeavesItsInputs) {
  for (uint32_t seed = 1000; seed < 1020; ++seed) {
    const Scenario scenario = Scenario::random(plugin_, seed);
    const Call untouched(plugin_, scenario);
    Call first(plugin_, scenario);
    Call second(plugin_, scenario);
    ASSERT_EQ(first.run(), ATTN_OK);
    ASSERT_EQ(second.run(), ATTN_OK);
    for (const auto result : {&Call::out, &Call::lse, &Call::dq, &Call::dk, &Call::dv}) {
      EXPECT_TRUE((first.*result).bytes() == (second.*result).bytes()) << scenario.text();
    }
    for (const auto input : {&Call::q, &Call::k, &Call::v, &Call::dout}) {
      EXPECT_TRUE((first.*input).bytes() == (untouched.*input).bytes()) << scenario.text();
    }
  }
}

TEST_P(Conformance, GivesASequenceTheSameBitsInAnyBatch) {
  Scenario scenario{.q_len = 200, .kv_len = 300, .causal = true, .backward = has_backward()};
  Call alone(plugin_, scenario);
  scenario.batch = 5;
  Call among(plugin_, scenario);
  ASSERT_EQ(alone.run(), ATTN_OK);
  ASSERT_EQ(among.run(), ATTN_OK);
  int64_t different = 0;
  for (const auto result : {&Call::out, &Call::lse, &Call::dq, &Call::dk, &Call::dv}) {
    (alone.*result).for_each([&](Shape at) {
      different += (alone.*result).get(at) != (among.*result).get(at);
    });
  }
  EXPECT_EQ(different, 0);
}

TEST_P(Conformance, CarriesANaNToTheOutput) {
  for (const auto input : {&Call::q, &Call::k, &Call::v}) {
    for (const int64_t row : {0, 70}) {
      Call call(plugin_, {.causal = true});
      (call.*input).set({0, 1, row, 3}, NAN);
      ASSERT_EQ(call.run(), ATTN_OK);
      EXPECT_TRUE(std::isnan(call.out.get({0, 1, row, 3})));
      EXPECT_FALSE(std::isnan(call.out.get({0, 0, row, 3})));
    }
  }
}

TEST_P(Conformance, ReadsKeysThatAreExpandedWithStrideZero) {
  Call call(plugin_, {.batch = 2, .q_len = 65, .kv_len = 200, .backward = has_backward()});
  for (Array* array : {&call.k, &call.v}) {
    *array = Array(DType::bf16, array->size(), {0, 0, 64, 1}, 64);
    array->for_each([&](Shape at) { array->set(at, std::sin(at[2] * 64 + at[3] * at[3])); });
  }
  ASSERT_EQ(call.run(), ATTN_OK) << call.message.data();
  EXPECT_EQ(differences_from_plain(call), "");
}

TEST_P(Conformance, RefusesAHeadSizePastItsLimit) {
  if (plugin_.info.max_head_dim == 0) return;
  Call call(plugin_, {.head_dim = 2 * plugin_.info.max_head_dim, .v_dim = 2 * plugin_.info.max_head_dim});
  EXPECT_EQ(call.run(), ATTN_REFUSED);
  EXPECT_NE(std::string(call.message.data()).find("head size"), std::string::npos);
}

INSTANTIATE_TEST_SUITE_P(Kernels, Conformance, testing::ValuesIn(kShipped),
                         testing::PrintToStringParamName());

TEST(Variants, EachListedOneLoadsWithoutAGpuAndNoOtherDoes) {
  for (const Shipped& shipped : kShipped) {
    const Plugin healthy(shipped.name);
    std::set<const AttnKernel*> seen{nullptr, healthy.kernel};
    for (const char* const* entry = healthy.info.variants; *entry != nullptr; ++entry) {
      const std::string text = *entry;
      EXPECT_TRUE(seen.insert(Plugin(shipped.name, text.substr(0, text.find(": "))).kernel).second) << text;
    }
    EXPECT_GT(seen.size(), 2U);
    EXPECT_EQ(Plugin(shipped.name, "missing").kernel, nullptr);
  }
}

TEST(DropoutMask, HasItsRateAndIsIndependentAcrossEveryArgument) {
  constexpr int kSide = 200;
  const auto keeps = [](std::array<int, 6> at) {
    const Dropout dropout(0.25, at[0], at[1]);
    return dropout.keeps(dropout.head_state(at[2], at[3]), at[4], at[5]);
  };
  for (int argument = 0; argument < 6; ++argument) {
    double kept = 0;
    double both = 0;
    for (int i = 0; i < kSide * kSide; ++i) {
      std::array at{0, 0, 0, 0, i / kSide, i % kSide};
      const bool first = keeps(at);
      ++at[argument];
      kept += first;
      both += first && keeps(at);
    }
    EXPECT_NEAR(kept / (kSide * kSide), 0.75, 0.01);
    EXPECT_NEAR(both / (kSide * kSide), 0.75 * 0.75, 0.012) << argument;
  }
}

}  // namespace
}  // namespace attn::kernels::test
