#include <gtest/gtest.h>

#include <limits>

#include "attention/host_program.hpp"
#include "examples.hpp"
#include "plain.hpp"
#include "tests/gpu.hpp"

namespace attn::testing {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

class ReferenceTest : public ::testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    const DeviceId id = parse_device(GetParam());
    if (id.is_cuda() && cuda_device_count() == 0) return skip_for_lack_of_gpu();
    device_ = open_device(id);
  }

  /// Copies the inputs' memory as it is, so that strides and misalignment reach the device.
  Tensors place(const Example& example) {
    Tensors placed = example.inputs;
    for (const Role role : kRoles) {
      if (!placed[role]) continue;
      const std::vector<std::byte>& bytes = example.memory[role];
      std::byte* copy = memory_.emplace_back(device_->allocate(std::ssize(bytes))).get();
      device_->upload(copy, bytes.data(), std::ssize(bytes));
      placed[role].data = copy + (static_cast<const std::byte*>(placed[role].data) - bytes.data());
    }
    return placed;
  }

  std::vector<double> fetch(const TensorView& tensor) {
    const Tensor host = device_->to_host(tensor);
    std::vector<double> values(tensor.count());
    for (int64_t i = 0; i < tensor.count(); ++i) values[i] = load(host.view.data, tensor.dtype, i);
    return values;
  }

  PerRole<PlainResult> compute(const Example& example, const Tensors& inputs) {
    const Reference reference = compute_reference(*device_, example.problem, inputs, example.model);
    PerRole<PlainResult> results;
    for (const Role role : kOutputs) {
      const Expected& expected = reference.expected[role];
      if (expected.value)
        results[role] = {fetch(expected.value), fetch(expected.typical), fetch(expected.worst)};
    }
    memory_.clear();
    return results;
  }

  /// Returns the reference's results.
  PerRole<PlainResult> expect_as_plain(const Example& example, const Tensors& inputs) {
    PerRole<PlainResult> ours = compute(example, inputs);
    const auto plain = plain_attention(example.problem, example.inputs, example.model);
    for (const Role role : kOutputs) {
      EXPECT_TRUE(agree(ours[role], plain[role], example.problem.shape_of(role)))
          << name_of(role) << " of " << describe(example.problem);
    }
    return ours;
  }
  PerRole<PlainResult> expect_as_plain(const Example& example) {
    return expect_as_plain(example, place(example));
  }

  ::testing::AssertionResult agree(const PlainResult& ours, const PlainResult& plain,
                                   const Dims& size) const {
    if (ours.value.size() != plain.value.size()) return ::testing::AssertionFailure() << "the sizes differ";
    double largest = 0;
    for (const double value : plain.value)
      largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
    // The GPU holds errors in bf16, and lifts those that its range cannot hold.
    const double slack = device_->id().is_cuda() ? 0.05 : 1e-5;
    const double lifted = device_->id().is_cuda() ? 1e-13 * std::max(largest, typical_size_) : 1e-44;
    const double blur = device_->id().is_cuda() ? 1 : 0;
    const auto near = [](double a, double b, double most) {
      return a == b || (std::isfinite(b) && std::abs(a - b) <= most);
    };
    for (size_t i = 0; i < plain.value.size(); ++i) {
      const double rounding =
          std::isinf(plain.worst[i]) ? 1e-9 * (1 + largest) : 1e-6 * std::abs(plain.worst[i]);
      if (near(ours.value[i], plain.value[i], std::min(rounding, 1e-11 * std::max(largest, typical_size_))) &&
          near(ours.typical[i], plain.typical[i],
               slack * plain.typical[i] + lifted + blur * plain.typical_blur[i]) &&
          near(ours.worst[i], plain.worst[i],
               slack * std::abs(plain.worst[i]) + lifted + blur * plain.worst_blur[i])) {
        continue;
      }
      return ::testing::AssertionFailure()
             << "at " << describe(unflatten(static_cast<int64_t>(i), size)) << ": value " << ours.value[i]
             << " for " << plain.value[i] << ", typical " << ours.typical[i] << " for " << plain.typical[i]
             << ", worst " << ours.worst[i] << " for " << plain.worst[i];
    }
    return ::testing::AssertionSuccess();
  }

  std::unique_ptr<Device> device_;
  std::vector<Buffer> memory_;
  double typical_size_ = 10;  ///< Of the terms of a result, which may cancel to 0.
};

Problem small_problem() {
  return {.batch = 2,
          .heads = 2,
          .kv_heads = 1,
          .q_len = 40,
          .kv_len = 70,
          .head_dim = 16,
          .v_dim = 24,
          .backward = true};
}

TEST_P(ReferenceTest, MatchesPlainLoopsWithEveryOption) {
  for (uint64_t seed = 0; seed < 400; ++seed) {
    SCOPED_TRACE(seed);
    expect_as_plain(random_example(seed));
    ASSERT_LT(::testing::UnitTest::GetInstance()->current_test_info()->result()->total_part_count(), 20);
  }
}

TEST_P(ReferenceTest, KeepsAllowancesAtTheEndsOfTheRange) {
  for (const auto& [v, dout] :
       {std::pair{1e30, 1e-30}, {1e-30, 1e30}, {1e34, 1.0}, {1e-15, 1e-15}, {1e-33, 1.0}}) {
    Example example = example_of(small_problem(), 1);
    scale_input(example, Role::v, v);
    scale_input(example, Role::dout, dout);
    typical_size_ = 0;
    expect_as_plain(example);
  }
}

TEST_P(ReferenceTest, HandlesLargeLogits) {
  for (const double factor : {4.0, 60.0}) {
    Example example = example_of(small_problem(), 2);
    scale_input(example, Role::q, factor);
    scale_input(example, Role::k, factor);
    typical_size_ = 100 * factor;
    expect_as_plain(example);
  }
}

TEST_P(ReferenceTest, LeavesRowsAtTheLowestBiasUnchecked) {
  Problem problem = small_problem();
  problem.batch = problem.heads = 1;
  problem.bias = DType::f32;
  problem.causal = true;
  Example example = example_of(problem, 3);
  for (int64_t j = 0; j < problem.kv_len; ++j) {
    example.inputs[Role::bias].set({0, 0, 5, j}, std::numeric_limits<float>::lowest());
  }
  PerRole<PlainResult> results = expect_as_plain(example);
  const auto unchecked = [&](Role role, int64_t row) {
    return std::isinf(results[role].worst[row * problem.shape_of(role)[kColumn]]);
  };
  EXPECT_TRUE(unchecked(Role::out, 5) && unchecked(Role::dq, 5) && unchecked(Role::dk, 35));
  EXPECT_FALSE(unchecked(Role::out, 6) || unchecked(Role::dq, 6) || unchecked(Role::dk, 36));

  // A padding row, whose dO is 0, feeds no gradient.
  for (int64_t c = 0; c < problem.v_dim; ++c) example.inputs[Role::dout].set({0, 0, 5, c}, 0);
  results = expect_as_plain(example);
  EXPECT_FALSE(unchecked(Role::dk, 0) || unchecked(Role::dv, 0));
}

TEST_P(ReferenceTest, NanReachesJustTheRowsThatSeeIt) {
  Problem problem = small_problem();
  problem.batch = problem.heads = 1;
  problem.causal = true;
  Example example = example_of(problem, 4);
  example.inputs[Role::k].set({0, 0, 50, 3}, kNan);
  example.inputs[Role::q].set({0, 0, 2, 0}, kNan);
  const PerRole<PlainResult> results = compute(example, place(example));
  for (int64_t i = 0; i < problem.q_len * problem.v_dim; ++i) {
    const int64_t row = i / problem.v_dim;
    ASSERT_EQ(std::isnan(results[Role::out].value[i]), row == 2 || row >= 20) << row;
    ASSERT_EQ(std::isinf(results[Role::out].typical[i]), row == 2 || row >= 20) << row;
  }
  for (const Role role : kOutputs) {
    for (size_t i = 0; i < results[role].value.size(); ++i) {
      ASSERT_TRUE(results[role].typical[i] > 0 && results[role].worst[i] > 0) << name_of(role) << " " << i;
    }
  }
}

TEST_P(ReferenceTest, TakesMoreThan65535BatchEntriesOrHeads) {
  for (const auto& [batch, heads, kv_heads] : {std::array{65537, 1, 1}, {1, 65537, 65537}, {1, 65537, 1}}) {
    expect_as_plain(example_of({.batch = batch,
                                .heads = heads,
                                .kv_heads = kv_heads,
                                .q_len = 1,
                                .kv_len = 2,
                                .head_dim = 2,
                                .v_dim = 1,
                                .backward = true},
                               5));
  }
}

TEST_P(ReferenceTest, TakesNoBatchEntries) {
  Problem problem = small_problem();
  problem.batch = 0;
  EXPECT_TRUE(expect_as_plain(example_of(problem, 6))[Role::out].value.empty());
}

TEST_P(ReferenceTest, DecodesLongSequences) {
  for (const DType dtype : {DType::bf16, DType::f16}) {
    expect_as_plain(example_of({.dtype = dtype,
                                .heads = 2,
                                .q_len = 2,
                                .kv_len = 131072,
                                .head_dim = 8,
                                .v_dim = 8,
                                .causal = true,
                                .sinks = true},
                               7));
  }
}

TEST_P(ReferenceTest, DecodesFewQueriesOverTheWholeRange) {
  typical_size_ = 0;
  for (const auto& [q, v] : {std::pair{1.0, 1.0}, {30.0, 1.0}, {1.0, 1e34}, {1.0, 1e-33}}) {
    Example example = example_of({.batch = 2,
                                  .heads = 8,
                                  .kv_heads = 2,
                                  .q_len = 2,
                                  .kv_len = 777,
                                  .head_dim = 128,
                                  .v_dim = 104,
                                  .causal = true},
                                 10);
    scale_input(example, Role::q, q);
    scale_input(example, Role::v, v);
    expect_as_plain(example);
  }
}

// Even seeds give aligned rows, which the GPU's faster paths need.
TEST_P(ReferenceTest, SumsWideRowsOverTheWholeRange) {
  typical_size_ = 0;
  for (const auto& [q, v] : {std::pair{1.0, 1.0}, {30.0, 1.0}, {1.0, 1e34}, {1.0, 1e-33}}) {
    Example example = example_of(
        {.batch = 2, .heads = 20, .q_len = 2, .kv_len = 530, .head_dim = 576, .v_dim = 512, .causal = true},
        18);
    scale_input(example, Role::q, q);
    scale_input(example, Role::v, v);
    expect_as_plain(example);
  }
}

TEST_P(ReferenceTest, SumsWideRowsWithEveryPlainOption) {
  for (uint64_t seed = 0; seed < 24; seed += 2) {
    SCOPED_TRACE(seed);
    constexpr std::array<int64_t, 2> kSizes[] = {{136, 8}, {64, 200}, {320, 256}, {192, 128}};
    const auto [head_dim, v_dim] = kSizes[seed / 2 % 4];
    expect_as_plain(example_of({.dtype = seed % 3 == 0 ? DType::f16 : DType::bf16,
                                .heads = 2,
                                .q_len = seed < 8 ? 3 : 150,
                                .kv_len = seed < 16 ? 401 : 90,
                                .head_dim = head_dim,
                                .v_dim = v_dim,
                                .causal = seed % 5 != 0,
                                .window_left = seed % 7 < 3 ? 140 : -1,
                                .sinks = seed % 3 == 1,
                                .backward = seed % 5 == 4},
                               seed));
  }
}

TEST_P(ReferenceTest, SumsWideRowsOfManyBlocksInOneRun) {
  // So many tiles that none is split, and each walks over several steps of keys.
  expect_as_plain(
      example_of({.batch = 300, .heads = 1, .q_len = 1, .kv_len = 450, .head_dim = 8, .v_dim = 136}, 20));
}

TEST_P(ReferenceTest, SumsGradientsOverManyTilesWithUncheckedRows) {
  Problem problem = small_problem();
  problem.q_len = problem.kv_len = 300;
  problem.head_dim = problem.v_dim = 128;
  problem.batch = 1;
  problem.causal = true;
  Example example = example_of(problem, 12);
  expect_as_plain(example);
  example.inputs[Role::q].set({0, 0, 0, 0}, 1e7);
  const PerRole<PlainResult> results = compute(example, place(example));
  for (const Role role : {Role::dk, Role::dv}) {
    EXPECT_TRUE(std::isinf(results[role].worst.front()));
    EXPECT_FALSE(std::isinf(results[role].worst.back()));
  }
}

TEST_P(ReferenceTest, RunsFunctionsOverManyTiles) {
  for (const uint64_t seed : {14, 15}) {
    Problem problem = small_problem();
    problem.q_len = 290;
    problem.kv_len = 500;
    problem.head_dim = problem.v_dim = seed == 14 ? 128 : 64;
    add_mask_function(problem);
    expect_as_plain(example_of(problem, seed));
    add_score_function(problem);
    expect_as_plain(example_of(problem, seed));
  }
}

TEST_P(ReferenceTest, AddsRelativeBiasesOverManyTiles) {
  Problem problem = small_problem();
  problem.q_len = 150;
  problem.kv_len = 260;
  problem.head_dim = problem.v_dim = 64;
  problem.alibi = true;
  expect_as_plain(example_of(problem, 16));
}

TEST(RelativeBias, IsFoundJustWhereATermIsTheSameAlongEachDiagonal) {
  const auto relative = [](const Term& score) {
    Program program = lower({});
    program.score = score;
    const CompiledProgram code(program);
    return code.relative.term.count == 0 ? 0 : code.relative.sign * (code.relative.by_sequence ? 2 : 1);
  };
  const Term score = Term::of(Op::score);
  const Term row = Term::of(Op::row);
  const Term key = Term::of(Op::key);
  EXPECT_EQ(relative(score + (row - key + 7) * 0.5), 1);
  EXPECT_EQ(relative(select(key <= row + 3, 1.0, 0.0) + score), 1);
  EXPECT_EQ(relative(score - (row * 2 - key - key) * Term::of(Op::batch)), -2);
  for (const Term& term : {key * 0.5, row * 2 - key, floor_divide(row, 8) - floor_divide(key, 8), row * key,
                           score * (row - key), Term::input(Role::bias, DType::f32)})
    EXPECT_EQ(relative(score + term), 0);
  EXPECT_EQ(relative((row - key) - score), 0);
}

TEST_P(ReferenceTest, FollowsOffsetsPast32Bits) {
  const Example example = example_of(small_problem(), 8);
  Tensors inputs = place(example);
  constexpr int64_t kStride = int64_t{1} << 32;
  const int64_t page = device_->page_size();
  std::vector<std::unique_ptr<AddressRange>> ranges;
  for (const Role role : {Role::q, Role::k, Role::v, Role::dout}) {
    TensorView far = TensorView::dense(nullptr, inputs[role].dtype, inputs[role].size);
    const int64_t mapped = round_up(far.span_bytes(), page);
    AddressRange& range = *ranges.emplace_back(device_->reserve(2 * kStride + mapped));
    range.map(0, mapped);
    range.map(2 * kStride, mapped);
    far.data = range.base();
    far.stride[kBatch] = kStride;
    device_->copy(far, inputs[role]);
    inputs[role] = far;
  }
  expect_as_plain(example, inputs);
  device_->synchronize();
}

TEST_P(ReferenceTest, RefusesAMissingInput) {
  const Example example = example_of(small_problem(), 9);
  Tensors inputs = place(example);
  inputs[Role::dout] = {};
  EXPECT_THROW(compute(example, inputs), std::invalid_argument);
}

INSTANTIATE_TEST_SUITE_P(On, ReferenceTest, ::testing::Values("cpu", "cuda"),
                         [](const auto& info) { return std::string(info.param); });

}  // namespace
}  // namespace attn::testing
