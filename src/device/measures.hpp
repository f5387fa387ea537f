#pragma once

// What a device reports about tensors. "First" always means in (batch, head, row, column) order.

#include <span>
#include <vector>

#include "core/tensor.hpp"

namespace attn {

/// Some elements of a tensor.
struct Hits {
  int64_t count = 0;
  Dims first{};
  std::vector<uint8_t>
      rows;  ///< (batch, head, row), row-major: 1 where the row has one. Empty when count is 0.
};

struct NonFinite {
  int64_t nans = 0;
  int64_t infinities = 0;
  Hits hits;
};

/// Which values a scan lets pass.
enum class Tolerate { nothing, minus_infinity, infinity };

struct FilledBytes {
  std::span<const std::byte> bytes;
  uint8_t value;
};

/// Bytes of a range that no longer hold what they were filled with.
struct ChangedBytes {
  int64_t count = 0;
  int64_t first = 0;
  int64_t last = 0;
};

/// The reference for one result: dense tensors of its shape.
struct Expected {
  TensorView value;    ///< fp64
  TensorView typical;  ///< fp32. +inf marks an element that is unchecked: any finite value will do.
  TensorView worst;    ///< fp32. Negative marks an element that belongs to no sequence: it is not looked at.
};

struct Excess {
  double ratio = 0;  ///< The largest |actual - expected| / allowance, and where it is.
  Dims index{};
  double actual = 0;  ///< These two only if `count` is not 0.
  double expected = 0;
  int64_t count = 0;  ///< Elements with a ratio above 1.
};

/// An infinite result agrees with a reference of its sign that is, with its worst allowance, beyond the
/// result dtype's range, and with a reference of -inf whatever its sign (the LSE of a row that sees no key).
/// Such a row may also hold a finite stand-in for -inf. Any other finite result against an infinite reference
/// has an infinite ratio.
struct Comparison {
  int64_t checked = 0;
  int64_t unchecked = 0;
  Excess typical;  ///< Both over the finite results.
  Excess worst;
  int64_t non_finite = 0;  ///< NaN or Inf that the reference does not share, in unchecked elements too.
  Dims first_non_finite{};
  int64_t lost_nans = 0;  ///< Finite where the reference is NaN.
  Dims first_lost_nan{};
  // Sums over the checked elements in which both sides are finite.
  double expected_squares = 0;
  double allowance_squares = 0;  ///< Of the typical allowance.
  double error_squares = 0;
  double error_dot_expected = 0;  ///< Of (actual - expected) * expected.
  double ratio_squares = 0;       ///< Of the typical ratio.
  /// (batch, head, row), row-major: each row's largest typical ratio, or +inf if it counts under
  /// `non_finite`. Filled only when some element is beyond an allowance or non-finite.
  std::vector<float> row_ratios;
};

/// Where two tensors of one dtype and shape differ in their bits.
struct Difference {
  Hits hits;
  std::vector<uint8_t> columns;  ///< 1 where the column has a difference. Empty when there is none.
  double largest = 0;            ///< The largest absolute difference; +inf if one side alone is non-finite.
  Dims largest_index{};
};

}  // namespace attn
