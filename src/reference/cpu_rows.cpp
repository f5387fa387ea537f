#include "reference/cpu_rows.hpp"

#include <algorithm>

namespace attn::reference {
namespace {

/// With the dtype and the stride known, the loop vectorises.
template <DType kDType>
void widen_dense(double* to, const void* data, int64_t first, int count) {
#pragma omp simd
  for (int c = 0; c < count; ++c) to[c] = load(data, kDType, first + c);
}

void widen(double* to, const TensorView& tensor, int64_t first, int count) {
  const bool dense = tensor.stride[kColumn] == 1;
  if (dense && tensor.dtype == DType::bf16) return widen_dense<DType::bf16>(to, tensor.data, first, count);
  if (dense && tensor.dtype == DType::f16) return widen_dense<DType::f16>(to, tensor.data, first, count);
  if (dense && tensor.dtype == DType::f32) return widen_dense<DType::f32>(to, tensor.data, first, count);
  for (int c = 0; c < count; ++c) to[c] = load(tensor.data, tensor.dtype, first + c * tensor.stride[kColumn]);
}

}  // namespace

void Rows::load(const Call& call, const Unit& unit, Role role, Range numbers) {
  const TensorView& tensor = call.inputs[role];
  count_ = static_cast<int>(numbers.size());
  columns_ = call.columns_of(role);
  // An odd number of cache lines, so that a column spreads over the sets of the cache.
  pitch_ = static_cast<int>(round_up(columns_, kLineStep)) | kLineStep;
  values_.resize(std::max<size_t>(values_.size(), round_up(count_, kLineStep) * pitch_));
  with_simd([&](auto) {
    for (int i = 0; i < count_; ++i) {
      double* to = &values_[static_cast<size_t>(i) * pitch_];
      widen(to, tensor, tensor.offset(unit.position(call, has_key_rows(role), numbers.begin + i)), columns_);
      double squares = 0;
#pragma omp simd reduction(+ : squares)
      for (int c = 0; c < columns_; ++c) squares += to[c] * to[c];
      norms_[i] = std::sqrt(squares);
    }
  });
}

void Rows::transpose_to(std::vector<Line>& lines) const {
  lines.resize(std::max<size_t>(lines.size(), columns_));
  const auto padded = static_cast<int>(round_up(count_, kOwnerStep));
  for (int c = 0; c < columns_; ++c) {
    for (int i = 0; i < padded; ++i) lines[c][i] = i < count_ ? row(i)[c] : 0;
  }
}

void Rows::take_magnitudes() {
  with_simd([values = values_.data(), count = count_ * pitch_](auto) {
#pragma omp simd
    for (int i = 0; i < count; ++i) values[i] = std::abs(values[i]);
  });
}

void Rows::take_squares() {
  with_simd([values = values_.data(), count = count_ * pitch_](auto) {
#pragma omp simd
    for (int i = 0; i < count; ++i) values[i] *= values[i];
  });
}

}  // namespace attn::reference
