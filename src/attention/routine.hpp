#pragma once

// An expression as a list of steps on a few registers, and how the CPU and the GPU run it for several pairs.

#include "attention/arithmetic.hpp"
#include "attention/tensors.hpp"

#ifdef __CUDA_ARCH__
#define ATTN_CALLED ATTN_HD __noinline__
#define ATTN_EACH_LANE _Pragma("unroll")
#else
#define ATTN_CALLED ATTN_HD
#define ATTN_EACH_LANE
#endif

namespace attn {

/// The leaves begin in the first registers, in the order of their operations.
inline constexpr int kRegisters = 20;

struct alignas(16) Step {
  static constexpr int8_t kConstant = -1;
  static constexpr int kResult = 3;

  Op op;
  int8_t result;
  int8_t operands[3] = {kConstant, kConstant, kConstant};
  uint8_t inexact = 0;  ///< Bit i: operand i has an error and a slope. Bit kResult: the result has.
  DType dtype;
  float roundoff;
  int32_t size = 0;  ///< Of the axis of an `index` or a `lookup`.
  int32_t first =
      0;  ///< Where a table's values begin, after its lowest and its highest; the role of an input.
  int32_t count = 0;  ///< The table's values.
  double constants[3] = {};

  ATTN_HD bool is_inexact(int i) const { return (inexact >> i & 1) != 0; }
};

struct Routine {
  const Step* steps = nullptr;
  int count = 0;        ///< 0: there is nothing to compute.
  unsigned leaves = 0;  ///< A bit for each that it reads.
  int result = 0;
  bool is_inexact = false;

  ATTN_HD bool reads(Op leaf) const { return (leaves >> static_cast<int>(leaf) & 1U) != 0; }
};

/// What the steps read, beside their registers.
struct Surroundings {
  const double* tables;
  const Tensors* inputs;
  int64_t sequence;
  int64_t offset;
};

template <int kLanes, bool kSlopes>
struct alignas(16) Registers {
  double value[kRegisters][kLanes];
  double error[kRegisters][kLanes];
  double slope[kSlopes ? kRegisters : 1][kLanes];
  double slope_error[kSlopes ? kRegisters : 1][kLanes];

  ATTN_FOLDED arithmetic::Estimate get(int at, int lane, bool is_inexact) const {
    if (!is_inexact) return {value[at][lane]};
    return {value[at][lane], error[at][lane], kSlopes ? slope[at][lane] : 0,
            kSlopes ? slope_error[at][lane] : 0};
  }
  ATTN_FOLDED void set(int at, int lane, const arithmetic::Estimate& estimate) {
    value[at][lane] = estimate.value;
    error[at][lane] = estimate.error;
    if constexpr (kSlopes) slope[at][lane] = estimate.slope, slope_error[at][lane] = estimate.slope_error;
  }
};

namespace arithmetic {

/// An index out of range was refused beforehand, or lies at a hidden pair. Here it is only kept harmless.
ATTN_FOLDED int position_of(const Step& step, double outer, double inner) {
  const double flat = outer * step.size + (inner < 0 ? inner + step.size : inner);
  return static_cast<int>(greater(lesser(flat, step.count - 1.0), 0.0));
}

ATTN_FOLDED double value_of(Op op, const Step& step, const Surroundings& around, double a, double b,
                            double c) {
  if (op == Op::index) return a * step.size + (b < 0 ? b + step.size : b);
  if (op == Op::lookup) return around.tables[step.first + position_of(step, a, b)];
  if (op != Op::input) return value_of(op, step.dtype, a, b, c);
  return (*around.inputs)[static_cast<Role>(step.first)].at(
      {around.sequence, static_cast<int64_t>(a), static_cast<int64_t>(b), static_cast<int64_t>(c)});
}

ATTN_FOLDED Estimate estimate_of(Op op, const Step& step, const Surroundings& around, const Estimate& a,
                                 const Estimate& b, const Estimate& c) {
  const double r = value_of(op, step, around, a.value, b.value, c.value);
  if (op != Op::index && op != Op::lookup) return estimate_of(op, step.dtype, step.roundoff, r, a, b, c);
  const double doubt = a.error * step.size + b.error;
  if (op == Op::index || doubt == 0) return {r, doubt};
  const double* table = around.tables + step.first;
  if (doubt > 1) return {r, table[-1] - table[-2]};
  return {r, greater(std::abs(table[position_of(step, a.value, b.value - 1)] - r),
                     std::abs(table[position_of(step, a.value, b.value + 1)] - r))};
}

// The rarer operations share one copy of their code.
ATTN_CALLED inline double any_value(const Step& step, const Surroundings& around, double a, double b,
                                    double c) {
  return value_of(step.op, step, around, a, b, c);
}
ATTN_CALLED inline Estimate any_estimate(const Step& step, const Surroundings& around, Estimate a, Estimate b,
                                         Estimate c) {
  return estimate_of(step.op, step, around, a, b, c);
}

/// All lanes are read before any is written, so that their loads overlap.
template <Op kOp, int kLanes, bool kSlopes>
ATTN_FOLDED void run_step(const Step& step, const Surroundings& around,
                          Registers<kLanes, kSlopes>& registers) {
  const auto operand = [&](int i, int lane, bool with_error) {
    const int at = step.operands[i];  // NOLINT(bugprone-signed-char-misuse): it is a number.
    return at < 0 ? Estimate{step.constants[i]} : registers.get(at, lane, with_error && step.is_inexact(i));
  };
  const int result = step.result;  // NOLINT(bugprone-signed-char-misuse)
  if (!step.is_inexact(Step::kResult)) {
    double values[kLanes];
    ATTN_EACH_LANE
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto at = [&](int i) { return operand(i, lane, false).value; };
      values[lane] = kOp == Op::any ? any_value(step, around, at(0), at(1), at(2))
                                    : value_of(kOp, step, around, at(0), at(1), at(2));
    }
    ATTN_EACH_LANE
    for (int lane = 0; lane < kLanes; ++lane) registers.value[result][lane] = values[lane];
    return;
  }
  Estimate estimates[kLanes];
  ATTN_EACH_LANE
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto at = [&](int i) { return operand(i, lane, true); };
    estimates[lane] = kOp <= Op::multiply ? estimate_of(kOp, step, around, at(0), at(1), {})
                                          : any_estimate(step, around, at(0), at(1), at(2));
  }
  ATTN_EACH_LANE
  for (int lane = 0; lane < kLanes; ++lane) registers.set(result, lane, estimates[lane]);
}

template <int kLanes, bool kSlopes>
ATTN_CALLED void run_steps(const Routine routine, const Surroundings around,
                           Registers<kLanes, kSlopes>& registers) {
  for (const Step* step = routine.steps; step != routine.steps + routine.count; ++step) {
    switch (step->op) {
#define ATTN_OWN_CODE(name)                       \
  case Op::name:                                  \
    run_step<Op::name>(*step, around, registers); \
    break;
      ATTN_OWN_CODE(add)
      ATTN_OWN_CODE(subtract)
      ATTN_OWN_CODE(multiply)
      ATTN_OWN_CODE(less_equal)
      ATTN_OWN_CODE(equal)
      ATTN_OWN_CODE(both)
      ATTN_OWN_CODE(index)
      ATTN_OWN_CODE(lookup)
#undef ATTN_OWN_CODE
      default:
        run_step<Op::any>(*step, around, registers);
    }
  }
}

}  // namespace arithmetic

/// One query and one key of a sequence.
struct Pair {
  int head = 0, row = 0, key = 0;
};

/// Calls take(lane, estimate) with the result for pair_of(lane), whose scaled product is score_of(lane).
template <int kLanes, bool kSlopes, class PairOf, class ScoreOf, class Take>
ATTN_FOLDED void run(const Routine& routine, const Surroundings& around,
                     Registers<kLanes, kSlopes>& registers, const PairOf& pair_of, const ScoreOf& score_of,
                     const Take& take) {
  const auto fill = [&](Op leaf, const auto& value_in) {
    if (!routine.reads(leaf)) return;
    ATTN_EACH_LANE
    for (int lane = 0; lane < kLanes; ++lane)
      registers.value[static_cast<int>(leaf)][lane] = static_cast<double>(value_in(lane));
  };
  fill(Op::batch, [&](int) { return around.sequence; });
  fill(Op::offset, [&](int) { return around.offset; });
  fill(Op::head, [&](int lane) { return pair_of(lane).head; });
  fill(Op::row, [&](int lane) { return pair_of(lane).row; });
  fill(Op::key, [&](int lane) { return pair_of(lane).key; });
  ATTN_EACH_LANE
  for (int lane = 0; lane < kLanes; ++lane) {
    if (routine.reads(Op::score)) registers.set(static_cast<int>(Op::score), lane, score_of(lane));
  }
  arithmetic::run_steps(routine, around, registers);
  ATTN_EACH_LANE
  for (int lane = 0; lane < kLanes; ++lane)
    take(lane, registers.get(routine.result, lane, routine.is_inexact));
}

}  // namespace attn
