#include "tests/device/each_device.hpp"
#include "tests/diagnose/sample.hpp"

namespace attn {
namespace {

using testing::Sample;
using Roles = std::vector<Role>;

const std::vector kScaled{Cause::scaled_in_16_bits};

Problem problem_with(double scale, bool backward) {
  return {.batch = 2,
          .heads = 4,
          .kv_heads = 2,
          .q_len = 70,
          .kv_len = 200,
          .head_dim = 32,
          .v_dim = 32,
          .scale = scale,
          .backward = backward};
}

/// Runs a defect of the kernel on Q times `factor`, rounded, with the rest of the scale as its own.
Sample prescaled(const Problem& problem, double factor, const std::string& defect = "") {
  Sample sample(problem);
  Sample inner(problem);
  inner.change(Role::q, [&](const Dims&, double q) { return q * factor; });
  inner.problem.scale = problem.softmax_scale() / factor;
  inner.run(defect);
  sample.run();
  for (const Role role : {Role::out, Role::lse})
    sample.change(role, [&](const Dims& at, double) { return inner.inputs[role].at(at); });
  return sample;
}

class Excuse : public OnDevice {
 protected:
  Roles left(const Sample& sample, const std::vector<Cause>& shortcuts) {
    EXPECT_GT(sample.excess(), 1);
    return sample.unexcused_on(*device, shortcuts, Inputs::independent);
  }
};

TEST_P(Excuse, CoversItsOwnErrorAtLargeLogits) {
  for (const double scale : {1.3, 21.0}) {
    Sample sample(problem_with(scale, true));
    sample.run("q-scaled-16");
    EXPECT_EQ(left(sample, kScaled), Roles{}) << scale;
    EXPECT_NE(left(sample, {Cause::truncation}), Roles{}) << scale;
  }
}

TEST_P(Excuse, CoversPassesThatRoundDifferently) {
  // The forward results are exact, and the gradients are those of a rounded Q beside them.
  const Problem p = problem_with(5.3, true);
  Sample sample(p);
  sample.run("q-scaled-16", ATTN_BACKWARD);
  EXPECT_EQ(left(sample, kScaled), Roles{});
  const auto found = sample.diagnose_on(*device, {.inputs = Inputs::independent});
  ASSERT_TRUE(found);
  EXPECT_EQ(found->cause, Cause::scaled_in_16_bits);

  sample.change(Role::dk, [](const Dims&, double x) { return x * 1.25; });
  EXPECT_EQ(left(sample, kScaled), Roles{Role::dk});
}

TEST_P(Excuse, LeavesAFaultBesideTheShortcut) {
  const Problem p = problem_with(0.3, false);
  for (const char* defect : {"scale-one-percent", "lose-one-key"})
    EXPECT_EQ(left(prescaled(p, 0.3, defect), kScaled), (Roles{Role::out, Role::lse})) << defect;

  Sample clamped = prescaled(problem_with(21, false), 21);
  ASSERT_EQ(left(clamped, kScaled), Roles{});
  clamped.change(Role::out, [](const Dims&, double x) { return std::min(x, 3.0); });
  EXPECT_EQ(left(clamped, kScaled), Roles{Role::out});
}

TEST_P(Excuse, LetsARoundedDpCoverNoFactorAtLargeLogits) {
  Sample sample(problem_with(5.3, true));
  sample.run();
  for (const Role role : {Role::dq, Role::dv})
    sample.change(role, [](const Dims&, double x) { return x * 1.25; });
  EXPECT_EQ(left(sample, {Cause::dp_in_16_bits}), (Roles{Role::dq, Role::dv}));
}

INSTANTIATE_TEST_SUITE_P(On, Excuse, ::testing::Values("cpu", "cuda"), device_name);

}  // namespace
}  // namespace attn
