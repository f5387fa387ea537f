#pragma once

#include "io/bytes.hpp"
#include "io/named_values.hpp"

namespace attn {

using Shape = std::vector<int64_t>;

/// "(1, 97, 2, 32)"
std::string shape_text(const Shape& shape);
/// Throws InputError for a negative size, more than 16 axes, or a product of 2^56 or more.
int64_t element_count(const Shape& shape);
Shape row_major(const Shape& shape);

/// A number for Array::storage that no other array read from a file has.
int new_storage();
/// An array over `storage`, which is aligned. Throws InputError if it reaches outside.
Array view_of(const Bytes& storage, Element element, const Shape& shape, const Shape& stride, int64_t offset);
/// An array that fills `data`, which need not be aligned.
Array dense_array(const Bytes& data, Element element, const Shape& shape);
Array array_of(const std::vector<double>& numbers, DType dtype, const Shape& shape);
/// Entry `index` of `axis`, without that axis.
Array select(const Array& array, size_t axis, int64_t index);
/// With an axis of size 1 put before `axis`.
Array with_new_axis(Array array, size_t axis);

/// Throws InputError for a view that repeats a few elements into an enormous tensor.
void limit_repetition(const Array& array);
/// The elements in row-major order. The array is on the host, and holds numbers or booleans.
std::vector<double> numbers_of(const Array& array);
/// Whether a trip through `dtype` changes no more than `exceptions` of the values. A NaN stays what it is.
bool is_exact(const Array& array, DType dtype, int64_t exceptions);
/// A copy in another type. An axis of stride 0 stays one.
Array converted(const Array& array, DType dtype);
/// As NamedTensor::view. The array has a DType; further leading axes lie without gaps.
TensorView four_axes(const Array& array);

}  // namespace attn
