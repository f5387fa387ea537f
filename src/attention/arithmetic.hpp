#pragma once

// What each operation gives, and how it passes on a kernel's rounding errors. For the CPU and the GPU.

#include <limits>

#include "attention/operations.hpp"
#include "core/tensor.hpp"

#ifdef __CUDACC__
#define ATTN_FOLDED ATTN_HD __forceinline__
#else
#define ATTN_FOLDED [[gnu::always_inline]] inline
#endif

namespace attn::arithmetic {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kTanhError = 0x1p-11;  ///< Of the hardware's tanh.approx, relative.
inline constexpr double kSineError = 0x1p-21;  ///< Of its sin.approx, absolute.

/// Defined for every value, as a cast is not.
ATTN_FOLDED int64_t to_integer(double x) { return static_cast<int64_t>(greater(lesser(x, 0x1p62), -0x1p62)); }

/// Of any operation that reads no memory. Where `op` is a constant, the switch folds away.
ATTN_FOLDED double value_of(Op op, DType dtype, double a, double b, double c) {
  const bool logical = dtype == DType::boolean;
  switch (op) {
    case Op::add:
      return a + b;
    case Op::subtract:
      return a - b;
    case Op::multiply:
      return a * b;
    case Op::divide:
      return a / b;
    case Op::floor_divide:
      return std::floor(a / b);
    case Op::remainder:
      return a - std::floor(a / b) * b;
    case Op::minimum:
      return b < a ? b : a;
    case Op::maximum:
      return b > a ? b : a;
    case Op::power:
      return b == 2 ? a * a : std::pow(a, b);
    case Op::less:
      return a < b ? 1 : 0;
    case Op::less_equal:
      return a <= b ? 1 : 0;
    case Op::equal:
      return a == b ? 1 : 0;
    case Op::both:
      return logical ? a * b : static_cast<double>(to_integer(a) & to_integer(b));
    case Op::either:
      return logical ? greater(a, b) : static_cast<double>(to_integer(a) | to_integer(b));
    case Op::differ:
      return static_cast<double>(to_integer(a) ^ to_integer(b));
    case Op::abs:
      return std::abs(a);
    case Op::floor:
      return std::floor(a);
    case Op::exp:
      return std::exp(a);
    case Op::log:
      return std::log(a);
    case Op::sqrt:
      return std::sqrt(a);
    case Op::tanh:
      return std::tanh(a);
    case Op::sin:
      return std::sin(a);
    case Op::cast:
      return logical ? (a != 0 ? 1 : 0) : (dtype == DType::i32 ? std::trunc(a) : a);
    case Op::round:
      return round_to(dtype, a);
    case Op::select:
      return a != 0 ? b : c;
    default:
      return a;
  }
}

/// A value and its derivative by the score, each with a bound on a correct kernel's error in it.
struct Estimate {
  double value = 0, error = 0, slope = 0, slope_error = 0;
};

/// An infinite factor leaves a 0 as it is.
ATTN_FOLDED double times(double factor, double x) { return x == 0 ? 0 : factor * x; }

/// A smooth operation, near its operands.
struct Tangent {
  double by_a = 0, by_b = 0;
  double own = 0;                 ///< The error that it adds.
  double bend_a = 0, bend_b = 0;  ///< The errors in the two derivatives.

  ATTN_FOLDED Estimate apply(double value, const Estimate& a, const Estimate& b) const {
    const double size_a = std::abs(by_a);
    const double size_b = std::abs(by_b);
    return {value, times(size_a, a.error) + times(size_b, b.error) + own,
            times(by_a, a.slope) + times(by_b, b.slope),
            times(size_a, a.slope_error) + times(size_b, b.slope_error) + times(bend_a, std::abs(a.slope)) +
                times(bend_b, std::abs(b.slope))};
  }
};

/// Whether a kernel may see the two in the other order.
ATTN_FOLDED bool are_close(const Estimate& a, const Estimate& b) {
  return a.error + b.error > 0 && std::abs(a.value - b.value) <= a.error + b.error;
}

/// With `doubtful`, a kernel may take the other.
ATTN_FOLDED Estimate choice(const Estimate& taken, const Estimate& other, bool doubtful, double gap) {
  if (!doubtful) return taken;
  return {taken.value, greater(taken.error, other.error + gap), taken.slope,
          greater(taken.slope_error, other.slope_error + std::abs(taken.slope - other.slope))};
}

/// By how much rounding down may differ.
ATTN_FOLDED double jump(double x, double error) { return std::floor(x + error) - std::floor(x - error); }

/// `r` is the operation's value, and `u` the roundoff of its dtype. Constants count as exact, so an operation
/// is given two roundings.
ATTN_FOLDED Estimate estimate_of(Op op, DType dtype, double u, double r, const Estimate& a, const Estimate& b,
                                 const Estimate& c) {
  const double size = std::abs(r);
  if (size == kInfinity && op != Op::select) return {r};
  // Whole numbers and the like pass through floating-point types unharmed.
  const auto rounding = [&](double of) {
    return a.error + b.error == 0 && round_to(dtype, r) == r ? 0 : 2 * u * of;
  };
  switch (op) {
    case Op::add:
    case Op::subtract:
      return Tangent{1, op == Op::add ? 1.0 : -1.0, rounding(greater(std::abs(a.value), std::abs(b.value)))}
          .apply(r, a, b);
    case Op::multiply:
      return Tangent{b.value, a.value, rounding(size), b.error, a.error}.apply(r, a, b);
    case Op::divide: {
      const double inverse = 1 / b.value;
      return Tangent{inverse, -r * inverse, 4 * u * size, b.error * inverse * inverse,
                     (a.error + 2 * size * b.error) * inverse * inverse}
          .apply(r, a, b);
    }
    case Op::floor_divide:
    case Op::remainder: {
      const double quotient = a.value / b.value;
      const double steps = jump(quotient, (a.error + std::abs(quotient) * b.error) / std::abs(b.value));
      if (op == Op::floor_divide) return {r, steps};
      return Tangent{1, -std::floor(quotient), steps * std::abs(b.value) + rounding(size)}.apply(r, a, b);
    }
    case Op::minimum:
    case Op::maximum:
      return r == b.value ? choice(b, a, are_close(a, b), 0) : choice(a, b, are_close(a, b), 0);
    case Op::power: {
      const double by_a = b.value * std::pow(a.value, b.value - 1);
      const double log_a = a.value == 0 ? 0 : std::log(std::abs(a.value));
      const double bend = times(b.value * std::pow(a.value, b.value - 2), b.value - 1);
      const double own = rounding(size * (2 + std::abs(b.value * log_a)));
      return Tangent{by_a, r * log_a, own, times(std::abs(bend), a.error),
                     std::abs(log_a) * (own + size * std::abs(log_a) * b.error)}
          .apply(r, a, b);
    }
    case Op::less:
    case Op::less_equal:
    case Op::equal:
      return {r, are_close(a, b) ? 1.0 : 0.0};
    case Op::abs:
      return Tangent{a.value < 0 ? -1.0 : 1.0, 0, 0, size <= a.error ? 2.0 : 0.0}.apply(r, a, b);
    case Op::floor:
      return {r, jump(a.value, a.error)};
    case Op::exp: {
      const double own = 2 * u * size * (2 + lesser(std::abs(a.value), 100.0));
      return Tangent{r, 0, own, own + size * a.error}.apply(r, a, b);
    }
    case Op::log:
      return Tangent{1 / a.value, 0, 4 * u * (size + 1), a.error / (a.value * a.value)}.apply(r, a, b);
    case Op::sqrt:
      return Tangent{0.5 / r, 0, 4 * u * size, times(0.25 / (r * a.value), a.error)}.apply(r, a, b);
    case Op::tanh: {
      // A large error reaches back to where tanh is steep, so it is passed on whole.
      const double error = a.error + (kTanhError + u) * size + 4 * 0x1p-24;
      const Estimate near = Tangent{1 - r * r, 0, 0, lesser(2 * size * error, 1.0)}.apply(r, a, b);
      return {r, error, near.slope, near.slope_error};
    }
    case Op::sin: {
      const double own = kSineError * (1 + std::abs(a.value)) + u * size;
      return Tangent{std::cos(a.value), 0, own, own + a.error}.apply(r, a, b);
    }
    case Op::cast:
      if (is_floating(dtype)) return Tangent{1, 0, rounding(size) / 2}.apply(r, a, b);
      return {r, dtype == DType::i32 ? jump(std::abs(a.value), a.error) : (are_close(a, {}) ? 1.0 : 0.0)};
    case Op::detach:
      return {r, a.error};
    case Op::select: {
      const double gap = b.value == c.value ? 0 : std::abs(b.value - c.value);
      return a.value != 0 ? choice(b, c, a.error > 0, gap) : choice(c, b, a.error > 0, gap);
    }
    case Op::round:
      return {r, a.error, a.slope, a.slope_error};
    case Op::blur:
      return {r, a.error + std::abs(b.value), a.slope, a.slope_error};
    default:
      return {r, greater(a.error, b.error)};
  }
}

}  // namespace attn::arithmetic
