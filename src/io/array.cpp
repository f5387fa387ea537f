#include "io/array.hpp"

#include <algorithm>
#include <atomic>
#include <functional>

#include "core/text.hpp"

namespace attn {
namespace {

template <class T>
double load_as(const void* data, int64_t offset) {
  return static_cast<double>(static_cast<const T*>(data)[offset]);
}

double load_element(const Array& array, int64_t offset) {
  switch (array.element) {
    case Element::i8:
      return load_as<int8_t>(array.data, offset);
    case Element::u8:
    case Element::raw8:
      return load_as<uint8_t>(array.data, offset);
    case Element::i16:
      return load_as<int16_t>(array.data, offset);
    case Element::u16:
      return load_as<uint16_t>(array.data, offset);
    case Element::u32:
      return load_as<uint32_t>(array.data, offset);
    case Element::i64:
      return load_as<int64_t>(array.data, offset);
    case Element::u64:
      return load_as<uint64_t>(array.data, offset);
    case Element::raw16:
      return load(array.data, DType::bf16, offset);
    default:
      return load(array.data, static_cast<DType>(array.element), offset);
  }
}

/// The array with each axis of stride 0 cut to one element.
Array without_broadcast(Array array) {
  for (size_t axis = 0; axis < array.shape.size(); ++axis) {
    if (array.stride[axis] == 0) array.shape[axis] = std::min<int64_t>(array.shape[axis], 1);
  }
  return array;
}

/// Calls `visit(offset, length, step)` for each run along the last axis, in row-major order, while it
/// returns true.
bool for_each_row(const Array& array, const std::function<bool(int64_t, int64_t, int64_t)>& visit) {
  if (array.on_device) reject("it lies in device memory, and is needed on the host");
  if (array.element == Element::other) reject("it is not a plain tensor of a supported type");
  const Shape& shape = array.shape;
  if (shape.empty()) return visit(0, 1, 0);
  Shape index(shape.size());
  int64_t offset = 0;
  for (int64_t left = element_count(shape); left > 0; left -= shape.back()) {
    if (!visit(offset, shape.back(), array.stride.back())) return false;
    for (size_t axis = shape.size() - 1; axis-- > 0; index[axis] = 0) {
      if (++index[axis] < shape[axis]) {
        offset += array.stride[axis];
        break;
      }
      offset -= (shape[axis] - 1) * array.stride[axis];
    }
  }
  return true;
}

void store_all(const Array& array, void* target, DType dtype) {
  int64_t number = 0;
  for_each_row(array, [&](int64_t offset, int64_t length, int64_t step) {
    for (int64_t i = 0; i < length; ++i)
      store(target, dtype, number++, load_element(array, offset + i * step));
    return true;
  });
}

int64_t count_inexact(const Array& array, DType dtype, int64_t offset, int64_t length, int64_t step) {
  int64_t inexact = 0;
  if (array.element == Element::f32 && dtype == DType::bf16 && step == 1) {
    // The usual case, at the speed of memory: a bf16 is the upper half of an fp32.
    const uint32_t* words = static_cast<const uint32_t*>(array.data) + offset;
    uint32_t any = 0;
    for (int64_t i = 0; i < length; ++i) any |= words[i];
    if ((any & 0xffff) == 0) return 0;
  }
  for (int64_t i = 0; i < length; ++i) {
    const double value = load_element(array, offset + i * step);
    const bool kept = dtype == DType::boolean ? value == 0 || value == 1
                                              : std::isnan(value) || round_to(dtype, value) == value;
    inexact += kept ? 0 : 1;
  }
  return inexact;
}

/// Elements from the first to the last, as a double so that no header can overflow it.
double span_of(const Shape& shape, const Shape& stride) {
  double span = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    span += static_cast<double>(shape[axis] - 1) * static_cast<double>(stride[axis]);
  }
  return element_count(shape) == 0 ? 0 : span;
}

}  // namespace

std::string shape_text(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "(" + text + ")";
}

int64_t element_count(const Shape& shape) {
  if (shape.size() > 16) reject("a tensor has {} axes, above the limit of 16", shape.size());
  double bound = 1;
  int64_t count = 1;
  for (const int64_t size : shape) {
    bound *= static_cast<double>(std::max<int64_t>(size, 1));
    if (size < 0 || bound >= 0x1p56) reject("no tensor can have the shape {}", shape_text(shape));
    count *= size;
  }
  return count;
}

Shape row_major(const Shape& shape) {
  element_count(shape);
  Shape stride(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) {
    stride[axis - 1] = stride[axis] * std::max<int64_t>(shape[axis], 1);
  }
  return stride;
}

int new_storage() {
  static std::atomic<unsigned> count;
  return static_cast<int>(count++ % (1U << 30)) + (1 << 30);
}

Array view_of(const Bytes& storage, Element element, const Shape& shape, const Shape& stride,
              int64_t offset) {
  const auto invalid = [](int64_t step) { return step < 0 || step >= int64_t{1} << 56; };
  if (stride.size() != shape.size() || invalid(offset) || std::ranges::any_of(stride, invalid)) {
    reject("no tensor of shape {} can have strides {} and offset {}", shape_text(shape), shape_text(stride),
           offset);
  }
  const bool empty = element_count(shape) == 0;
  const int64_t room = storage.size / size_of(element);
  if (!empty && span_of(shape, stride) > static_cast<double>(room - offset)) {
    reject("a view of shape {}, strides {} and offset {} reaches outside its storage of {}",
           shape_text(shape), shape_text(stride), offset, counted(room, "element"));
  }
  if (empty) return {storage.data, element, shape, row_major(shape), false, 0, -1, storage.owner};
  return {storage.data + offset * size_of(element), element, shape, stride, false, offset, -1, storage.owner};
}

Array dense_array(const Bytes& data, Element element, const Shape& shape) {
  return view_of(aligned(data, size_of(element)), element, shape, row_major(shape), 0);
}

Array array_of(const std::vector<double>& numbers, DType dtype, const Shape& shape) {
  const Bytes data = allocate_bytes(std::ssize(numbers) * size_of(dtype));
  for (int64_t i = 0; i < std::ssize(numbers); ++i) store(data.data, dtype, i, numbers[i]);
  return dense_array(data, element_of(dtype), shape);
}

Array select(const Array& array, size_t axis, int64_t index) {
  Array part = array;
  const int64_t step = element_count(array.shape) == 0 ? 0 : index * array.stride[axis];
  part.data = static_cast<char*>(array.data) + step * size_of(array.element);
  part.offset += step;
  part.shape.erase(part.shape.begin() + static_cast<ptrdiff_t>(axis));
  part.stride.erase(part.stride.begin() + static_cast<ptrdiff_t>(axis));
  return part;
}

Array with_new_axis(Array array, size_t axis) {
  array.shape.insert(array.shape.begin() + static_cast<ptrdiff_t>(axis), 1);
  array.stride.insert(array.stride.begin() + static_cast<ptrdiff_t>(axis), 0);
  return array;
}

void limit_repetition(const Array& array) {
  const double span = span_of(array.shape, array.stride);
  if (static_cast<double>(element_count(array.shape)) <= 0x1p24 + 4096 * span) return;
  reject("its shape {} repeats only {}, above the limit of 4,096 times", shape_text(array.shape),
         counted(static_cast<int64_t>(span), "stored element"));
}

std::vector<double> numbers_of(const Array& array) {
  if (element_count(array.shape) > 1 << 24) {
    reject("its shape {} is above the limit of 2^24 entries for a table", shape_text(array.shape));
  }
  std::vector<double> numbers(element_count(array.shape));
  store_all(array, numbers.data(), DType::f64);
  return numbers;
}

bool is_exact(const Array& array, DType dtype, int64_t exceptions) {
  const Array distinct = without_broadcast(array);
  limit_repetition(distinct);
  return for_each_row(distinct, [&](int64_t offset, int64_t length, int64_t step) {
    return (exceptions -= count_inexact(array, dtype, offset, length, step)) >= 0;
  });
}

Array converted(const Array& array, DType dtype) {
  const Array distinct = without_broadcast(array);
  if (static_cast<double>(element_count(distinct.shape)) > 0x1p24 + span_of(array.shape, array.stride)) {
    reject("its elements overlap, and a copy of shape {} would be far larger than the file",
           shape_text(distinct.shape));
  }
  const Bytes data = allocate_bytes(element_count(distinct.shape) * size_of(dtype));
  store_all(distinct, data.data, dtype);
  Shape stride = row_major(distinct.shape);
  for (size_t axis = 0; axis < stride.size(); ++axis) stride[axis] *= array.stride[axis] == 0 ? 0 : 1;
  return view_of(data, element_of(dtype), array.shape, stride, 0);
}

TensorView four_axes(const Array& array) {
  TensorView view{array.data, static_cast<DType>(array.element), {1, 1, 1, 1}, {}, true};
  const auto rank = std::ssize(array.shape);
  for (int64_t axis = 0; axis < rank; ++axis) {
    const int64_t target = std::max<int64_t>(axis + 4 - rank, 0);
    view.size[target] *= array.shape[axis];
    view.stride[target] = array.stride[axis];
  }
  return view;
}

}  // namespace attn
