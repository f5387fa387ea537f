#include "core/tensor.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace attn {

Dims dense_strides(const Dims& size, const std::array<int, 4>& order) {
  Dims stride{};
  int64_t step = 1;
  for (int i = 3; i >= 0; --i) {
    stride[order[i]] = step;
    step *= std::max<int64_t>(size[order[i]], 1);
  }
  return stride;
}

std::string describe(const Dims& index) {
  return fmt::format("batch {}, head {}, row {}, column {}", index[0], index[1], index[2], index[3]);
}

int64_t TensorView::span_bytes() const {
  if (count() == 0) return 0;
  return (offset({size[0] - 1, size[1] - 1, size[2] - 1, size[3] - 1}) + 1) * size_of(dtype);
}

bool TensorView::is_dense() const {
  const Dims wanted = dense_strides(size);
  for (int axis = 0; axis < 4; ++axis) {
    if (size[axis] > 1 && stride[axis] != wanted[axis]) return false;
  }
  return true;
}

TensorView TensorView::slice(int axis, int64_t begin, int64_t length) const {
  TensorView part = *this;
  if (!present) return part;
  part.data = static_cast<std::byte*>(data) + begin * stride[axis] * size_of(dtype);
  part.size[axis] = length;
  return part;
}

TensorView TensorView::without_broadcast() const {
  TensorView part = *this;
  for (int axis = 0; axis < 4; ++axis) {
    if (stride[axis] == 0) part.size[axis] = std::min<int64_t>(size[axis], 1);
  }
  return part;
}

}  // namespace attn
