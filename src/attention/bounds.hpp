#pragma once

// Bounds on a routine's result over a whole block of pairs, by interval arithmetic.

#include "attention/band.hpp"
#include "attention/routine.hpp"

namespace attn {

struct Interval {
  double low = -arithmetic::kInfinity;
  double high = arithmetic::kInfinity;

  ATTN_HD bool is_point() const { return low == high; }
  ATTN_HD bool holds(double x) const { return low <= x && x <= high; }
  ATTN_HD Interval joined(const Interval& other) const {
    return {lesser(low, other.low), greater(high, other.high)};
  }
};

/// Some pairs of one sequence. No range is empty.
struct Block {
  Range heads, rows, keys;
};

namespace arithmetic {

/// For an operation that is monotonic in each operand while the other stays fixed.
ATTN_HD inline Interval by_corners(const Step& step, const Surroundings& around, Interval a, Interval b) {
  Interval all{kInfinity, -kInfinity};
  for (int corner = 0; corner < 4; ++corner) {
    const double x =
        any_value(step, around, corner < 2 ? a.low : a.high, corner % 2 == 0 ? b.low : b.high, 0);
    if (std::isnan(x)) return {};
    all = all.joined({x, x});
  }
  return all;
}

ATTN_HD inline Interval table_bounds(const Step& step, const Surroundings& around, Interval outer,
                                     Interval inner) {
  constexpr int kMostRead = 512;
  const double* table = around.tables + step.first;
  const int begin = position_of(step, outer.low, inner.low);
  const int run = position_of(step, outer.low, inner.high) - begin + 1;
  if (!((outer.high - outer.low + 1) * run <= kMostRead) || run < 1) return {table[-2], table[-1]};
  Interval all{kInfinity, -kInfinity};
  for (int line = 0; line <= static_cast<int>(outer.high - outer.low); ++line) {
    const int first = position_of(step, outer.low + line, inner.low);
    for (int i = first; i < lesser(first + run, step.count); ++i) all = all.joined({table[i], table[i]});
  }
  return all;
}

ATTN_HD inline Interval bounds_of(const Step& step, const Surroundings& around, Interval a, Interval b,
                                  Interval c) {
  const bool logical = step.dtype == DType::boolean;
  if (step.op == Op::input) return {};
  if (step.op == Op::select) return a.low > 0 || a.high < 0 ? b : (a.is_point() ? c : b.joined(c));
  if (a.is_point() && b.is_point()) return by_corners(step, around, a, b);
  switch (step.op) {
    case Op::divide:
    case Op::floor_divide:
      return b.holds(0) ? Interval{} : by_corners(step, around, a, b);
    case Op::remainder:
      if (!(b.low > 0)) return {};
      return b.is_point() && std::floor(a.low / b.low) == std::floor(a.high / b.low)
                 ? by_corners(step, around, a, b)
                 : Interval{0, is_floating(step.dtype) ? b.high : b.high - 1};
    case Op::power:
      return a.low > 0 ? by_corners(step, around, a, b) : Interval{};
    case Op::equal:
      return {0, a.high < b.low || b.high < a.low ? 0.0 : 1.0};
    case Op::both:
    case Op::either:
      return logical ? by_corners(step, around, a, b) : Interval{};
    case Op::differ:
      return logical ? Interval{0, 1} : Interval{};
    case Op::abs:
      return by_corners(step, around, a, b).joined(a.holds(0) ? Interval{0, 0} : Interval{kInfinity, 0});
    case Op::sin:
      return {-1, 1};
    case Op::cast:
      return logical && a.holds(0) ? Interval{0, 1} : by_corners(step, around, a, b);
    case Op::index:
    case Op::lookup:
      if (b.low < 0 && b.high >= 0) b = {0, step.size - 1.0};
      return step.op == Op::index ? by_corners(step, around, a, b) : table_bounds(step, around, a, b);
    default:
      return by_corners(step, around, a, b);
  }
}

}  // namespace arithmetic

ATTN_HD inline Interval bounds_of(const Routine& routine, const Surroundings& around, const Block& block) {
  const auto of = [](Range range) {
    return Interval{static_cast<double>(range.begin), static_cast<double>(range.end - 1)};
  };
  Interval registers[kRegisters] = {{},
                                    of({around.sequence, around.sequence + 1}),
                                    of(block.heads),
                                    of(block.rows),
                                    of(block.keys),
                                    of({around.offset, around.offset + 1})};
  for (const Step* step = routine.steps; step != routine.steps + routine.count; ++step) {
    const auto at = [&](int i) {
      return step->operands[i] < 0 ? Interval{step->constants[i], step->constants[i]}
                                   : registers[step->operands[i]];
    };
    registers[step->result] = arithmetic::bounds_of(*step, around, at(0), at(1), at(2));
  }
  return registers[routine.result];
}

/// How much of a block a mask shows, as far as its bounds tell.
enum class Seen { none, some, all };

ATTN_HD inline Seen seen_in(const Routine& visible, const Surroundings& around, const Block& block) {
  if (visible.count == 0) return Seen::all;
  const Interval bounds = bounds_of(visible, around, block);
  return bounds.high <= 0 ? Seen::none : (bounds.low > 0 ? Seen::all : Seen::some);
}

}  // namespace attn
