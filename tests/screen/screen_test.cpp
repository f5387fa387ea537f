#include "screen/screen.hpp"

#include <gtest/gtest.h>

#include <set>

#include "attention/recipe.hpp"
#include "probes/packing.hpp"
#include "tests/gpu.hpp"

namespace attn {
namespace {

constexpr std::array kResults{Role::out, Role::lse, Role::dq, Role::dk, Role::dv};
using Heads = std::set<std::pair<int64_t, int64_t>>;

Problem random_problem(Random& random) {
  Problem p{
      .dtype = random.pick({DType::bf16, DType::bf16, DType::f16, DType::f16, DType::e4m3, DType::e5m2}),
      .batch = 3,
      .kv_heads = 3,
      .q_len = random.pick({1, 40, 64, 129, 300}),
      .kv_len = random.pick({3, 64, 130, 257, 700}),
      .head_dim = random.pick({20, 64, 64, 72, 128, 128})};
  p.heads = p.kv_heads * random.pick({1, 1, 2, 3});
  p.v_dim = random.percent(80) ? p.head_dim : random.pick({32, 128});
  p.causal = random.percent(50);
  p.align = random.pick({Align::top_left, Align::bottom_right});
  if (random.percent(25)) p.window_left = random.between(0, 150), p.window_right = random.between(0, 70);
  p.kv_head_modulo = random.percent(15);
  p.lse_base_2 = random.percent(20);
  const Packing packing =
      random.pick<Packing>({{}, {}, {}, {.queries = true, .keys = true}, {.queries = true, .page_size = 16}});
  pack(p, packing, {}, random);
  p.backward = p.can_have_gradients();
  return p;
}

Recipe random_recipe(const Problem& problem, uint64_t seed) {
  const bool wide = !is_scaled(problem.dtype);
  const std::array<Recipe, 14> recipes{{{Family::normal},
                                        {Family::uniform},
                                        {Family::repeated},
                                        {Family::outliers, 20},
                                        {Family::offset, 3},
                                        {Family::large_logits, 16},
                                        {Family::large_logits, 100},
                                        {Family::large_logits, wide ? 3600.F : 40.F},
                                        {Family::shifted_logits, -120},
                                        {Family::shifted_logits, 990},
                                        {Family::sloped_logits, 100},
                                        {Family::sloped_logits, -100},
                                        {Family::flat, wide ? 1024.F : 64.F},
                                        {Family::tiny, wide ? 1e-4F : 0.1F}}};
  Recipe recipe = recipes.at(seed % recipes.size());
  recipe.seed = seed;
  return recipe;
}

/// A call whose results are the reference's, rounded.
class Subject {
 public:
  Subject(Device& device, const Problem& problem, const Recipe& recipe) : device_(device), problem_(problem) {
    for (const Role role : kValueInputs) {
      if (problem.uses(role)) device.generate(add(role), distribution_of(problem, recipe, role));
    }
    reference_ = compute_reference(device, problem, tensors_, ErrorModel::standard(problem));
    for (const Role role : kResults) {
      if (problem.uses(role)) device.copy(add(role), reference_.expected[role].value);
    }
  }

  Screening screened(TensorCores cores) {
    return screen(device_, problem_, tensors_, ErrorModel::standard(problem_), cores);
  }
  Comparison compared(Role role) {
    return device_.compare(tensors_[role], reference_.expected[role], largest_finite(tensors_[role].dtype));
  }
  const TensorView& operator[](Role role) const { return tensors_[role]; }

  /// Gives one element of each head the error that comes nearest to `ratio` allowances, from the side away
  /// from 1. Returns the heads in which that is beyond an allowance.
  Heads plant(Role role, double ratio, Random& random) {
    const Expected& expected = reference_.expected[role];
    const Tensor value = device_.to_host(expected.value);
    const Tensor typical = device_.to_host(expected.typical);
    const Tensor worst = device_.to_host(expected.worst);
    const Tensor result = device_.to_host(tensors_[role]);
    Heads wrong;
    for (int64_t i = 0; i < problem_.batch * problem_.kv_heads; ++i) {
      const HeadId head{i / problem_.kv_heads, i % problem_.kv_heads};
      std::optional<std::tuple<double, Dims, double>> best;
      for (int tries = 0; tries < 40; ++tries) {
        const std::optional<Dims> at = element_of(head, role, random);
        const double allowance = at ? std::min(typical.view.at(*at), worst.view.at(*at)) : 0;
        if (!at || !std::isfinite(allowance + value.view.at(*at))) continue;
        const double planted =
            round_to(result.view.dtype, value.view.at(*at) + random.pick({-1, 1}) * ratio * allowance);
        const double reached = std::abs(planted - value.view.at(*at)) / allowance;
        const std::tuple candidate{std::abs(reached - ratio), *at, planted};
        if ((ratio > 1 ? reached > 1 : reached <= ratio) && (!best || candidate < *best)) best = candidate;
      }
      if (!best) continue;
      result.view.set(std::get<1>(*best), std::get<2>(*best));
      if (ratio > 1) wrong.emplace(head.sequence, head.kv_head);
    }
    device_.copy_from_host(tensors_[role], result.view);
    return wrong;
  }
  void restore(Role role) { device_.copy(tensors_[role], reference_.expected[role].value); }

 private:
  TensorView add(Role role) {
    return tensors_[role] =
               memory_.emplace_back(device_.make_tensor(problem_.dtype_of(role), problem_.shape_of(role)))
                   .view;
  }

  /// The first and the last rows have the fewest terms, and are drawn more often.
  std::optional<Dims> element_of(const HeadId& head, Role role, Random& random) const {
    const Sequence s = problem_.sequence(head.sequence);
    const int64_t rows = has_key_rows(role) ? s.kv_len : s.q_len;
    if (rows == 0) return std::nullopt;
    const int64_t row =
        random.pick({int64_t{0}, rows - 1, random.between(0, rows - 1), random.between(0, rows - 1)});
    const int64_t column = random.between(0, tensors_[role].size[kColumn] - 1);
    if (has_key_rows(role)) return Dims{s.kv_batch, head.kv_head, s.kv_begin + row, column};
    const int64_t member = random.between(0, problem_.group_size() - 1);
    return Dims{s.q_batch, problem_.first_head_of(head.kv_head) + member * problem_.group_step(),
                s.q_begin + row, column};
  }

  Device& device_;
  Problem problem_;
  Tensors tensors_;
  std::vector<Tensor> memory_;
  Reference reference_;
};

Heads doubts_of(const Screening& screening) {
  Heads heads;
  for (const auto& [sequence, kv_head] : screening.doubtful) heads.emplace(sequence, kv_head);
  return heads;
}

class ScreenTest : public ::testing::TestWithParam<TensorCores> {
 protected:
  void SetUp() override {
    if (cuda_device_count() == 0) return skip_for_lack_of_gpu();
    device_ = open_device(parse_device("cuda"));
  }
  bool has_failed_often() const {
    return ::testing::UnitTest::GetInstance()->current_test_info()->result()->total_part_count() > 12;
  }
  std::unique_ptr<Device> device_;
};

TEST_P(ScreenTest, ItsSumsAreTheReferencesAndItsAllowancesNoLarger) {
  for (uint64_t seed = 0; seed < 60 && !has_failed_often(); ++seed) {
    Random random(seed);
    const Problem problem = random_problem(random);
    ASSERT_TRUE(can_screen(*device_, problem));
    Subject subject(*device_, problem, {.seed = seed});
    const Screening screening = subject.screened(GetParam());
    EXPECT_LE(screening.doubtful.size(), 3) << describe(problem);
    for (const Role role : kResults) {
      if (!problem.uses(role) || problem.kv_len < 64) continue;
      SCOPED_TRACE(std::string(name_of(role)) + " of " + describe(problem));
      const Comparison exact = subject.compared(role);
      const Comparison& ours = screening.results[role];
      EXPECT_EQ(ours.checked, exact.checked);
      EXPECT_NEAR(ours.expected_squares, exact.expected_squares, 1e-4 * exact.expected_squares + 1e-6);
      EXPECT_LE(ours.allowance_squares, 1.03 * exact.allowance_squares);
      if (!is_scaled(problem.dtype)) {
        EXPECT_GE(ours.allowance_squares, 0.8 * exact.allowance_squares);
      }
    }
  }
}

TEST_P(ScreenTest, NeverClearsWhatTheReferenceRejects) {
  size_t planted = 0;
  for (uint64_t seed = 0; seed < 140 && !has_failed_often(); ++seed) {
    Random random(mix(seed));
    const Problem problem = random_problem(random);
    const Recipe recipe = random_recipe(problem, seed);
    Subject subject(*device_, problem, recipe);
    for (const Role role : kResults) {
      if (!problem.uses(role)) continue;
      const Heads wrong = subject.plant(role, random.pick({1.001, 1.001, 1.05}), random);
      EXPECT_TRUE(std::ranges::includes(doubts_of(subject.screened(GetParam())), wrong))
          << name_of(role) << " of " << describe(problem) << " with " << describe(recipe);
      planted += wrong.size();
      subject.restore(role);
    }
  }
  EXPECT_GT(planted, 3000);
}

TEST_P(ScreenTest, ClearsErrorsJustInsideTheAllowances) {
  for (const DType dtype : {DType::bf16, DType::f16}) {
    const Problem problem{.dtype = dtype,
                          .batch = 2,
                          .heads = 8,
                          .kv_heads = 8,
                          .q_len = 512,
                          .kv_len = 512,
                          .head_dim = 128,
                          .v_dim = 128,
                          .backward = dtype == DType::bf16};
    Subject subject(*device_, problem, {});
    Random random(0);
    subject.plant(Role::out, 0.95, random);
    for (const Role role : {Role::dq, Role::dk, Role::dv}) {
      if (problem.backward) subject.plant(role, 0.8, random);
    }
    const Screening screening = subject.screened(GetParam());
    EXPECT_EQ(doubts_of(screening), Heads{}) << name_of(dtype);
    EXPECT_GT(screening.rows_in_fp64, 0);
    EXPECT_NEAR(screening.results[Role::out].typical.ratio, subject.compared(Role::out).typical.ratio, 0.02);
  }
}

TEST_P(ScreenTest, DoubtsJustTheHeadsThatHoldNanOrInf) {
  const Problem problem{.batch = 2, .heads = 2, .kv_heads = 2, .q_len = 200, .kv_len = 200, .backward = true};
  for (const Role role :
       {Role::q, Role::k, Role::v, Role::dout, Role::out, Role::lse, Role::dq, Role::dk, Role::dv}) {
    for (const float value : {NAN, INFINITY, -INFINITY}) {
      Subject subject(*device_, problem, {});
      device_->generate(
          subject[role].slice(kBatch, 1, 1).slice(kHead, 0, 1).slice(kRow, 77, 1).slice(kColumn, 0, 1),
          {.scale = 0, .offset = value});
      EXPECT_EQ(doubts_of(subject.screened(GetParam())), (Heads{{1, 0}})) << value << " in " << name_of(role);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(cuda, ScreenTest, ::testing::Values(TensorCores::best, TensorCores::portable));

TEST(Screen, IsWorthItForManyQueriesOnManyKeys) {
  EXPECT_TRUE(is_worth_screening({.batch = 4, .heads = 8, .kv_heads = 8, .q_len = 1024, .kv_len = 1024}));
  EXPECT_FALSE(is_worth_screening({.batch = 2, .heads = 4, .kv_heads = 4, .q_len = 128, .kv_len = 128}));
  EXPECT_FALSE(is_worth_screening({.batch = 64, .heads = 32, .kv_heads = 8, .q_len = 1, .kv_len = 8192}));
}

}  // namespace
}  // namespace attn
