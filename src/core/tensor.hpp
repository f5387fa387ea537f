#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <string>

#include "core/dtype.hpp"

namespace attn {

/// Sizes, strides or a position, always in the order (batch, head, row, column).
using Dims = std::array<int64_t, 4>;
enum Axis : int { kBatch, kHead, kRow, kColumn };

ATTN_HD constexpr int64_t count_of(const Dims& size) { return size[0] * size[1] * size[2] * size[3]; }
ATTN_HD constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
ATTN_HD constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class T>
ATTN_HD constexpr T lesser(T a, T b) {
  return a < b ? a : b;  // A NaN in `a` gives `b`.
}
template <class T>
ATTN_HD constexpr T greater(T a, T b) {
  return a > b ? a : b;  // Likewise.
}

/// The position of the element that is number `flat` in row-major order.
ATTN_HD constexpr Dims unflatten(int64_t flat, const Dims& size) {
  const int64_t row = flat / size[3];
  const int64_t head = row / size[2];
  return {head / size[1], head % size[1], row % size[2], flat % size[3]};
}

/// Strides without gaps, with the axes lying in memory in the given order, outermost first.
Dims dense_strides(const Dims& size, const std::array<int, 4>& order = {kBatch, kHead, kRow, kColumn});
/// "batch 0, head 3, row 412, column 17"
std::string describe(const Dims& index);

/// A borrowed tensor, in host or device memory. Strides count elements and are never negative.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::f32;
  Dims size{};
  Dims stride{};
  bool present = false;  ///< An empty tensor is present too, whatever its `data`.

  static TensorView dense(void* data, DType dtype, const Dims& size) {
    return {data, dtype, size, dense_strides(size), true};
  }
  ATTN_HD explicit operator bool() const { return present; }
  ATTN_HD int64_t count() const { return count_of(size); }
  ATTN_HD int64_t offset(const Dims& i) const {
    return i[0] * stride[0] + i[1] * stride[1] + i[2] * stride[2] + i[3] * stride[3];
  }
  ATTN_HD double at(const Dims& index) const { return load(data, dtype, offset(index)); }
  ATTN_HD void set(const Dims& index, double value) const { store(data, dtype, offset(index), value); }

  /// Bytes from the first element to the end of the last.
  int64_t span_bytes() const;
  /// Row-major without gaps. Strides of axes of size 1 do not count.
  bool is_dense() const;
  TensorView slice(int axis, int64_t begin, int64_t length) const;
  /// The view with each axis of stride 0 cut to one element.
  TensorView without_broadcast() const;
};

}  // namespace attn
