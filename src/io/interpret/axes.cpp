#include "io/interpret/axes.hpp"

#include <algorithm>
#include <utility>

namespace attn {
namespace {

TensorView swapped(TensorView view, int first, int second) {
  std::swap(view.size[first], view.size[second]);
  std::swap(view.stride[first], view.stride[second]);
  return view;
}

TensorView view_in(const Array& array, Order order) {
  if (order == Order::single_rows && array.shape.size() == 3) return four_axes(with_new_axis(array, 2));
  const TensorView view = four_axes(array);
  return order == Order::rows_first && array.shape.size() > 2 ? swapped(view, kHead, kRow) : view;
}

/// The array as `size`, if that takes only adding and dropping axes of size 1 and splitting others.
std::optional<TensorView> reshaped(const Array& array, const Dims& size) {
  if (element_count(array.shape) != count_of(size)) return std::nullopt;
  TensorView view = TensorView::dense(array.data, static_cast<DType>(array.element), size);
  if (count_of(size) == 0) return view;
  size_t from = array.shape.size();
  int64_t left = 1;
  int64_t step = 0;
  for (int axis = 3; axis >= 0; --axis) {
    while (left == 1 && size[axis] > 1) {
      left = array.shape[--from];
      step = array.stride[from];
    }
    if (left % size[axis] != 0) return std::nullopt;
    view.stride[axis] = step;
    left /= size[axis];
    step *= size[axis];
  }
  return view;
}

bool broadcast(TensorView& view, const Dims& size) {
  for (int axis = 0; axis < 4; ++axis) {
    if (view.size[axis] == size[axis]) continue;
    if (view.size[axis] != 1) return false;
    view.size[axis] = size[axis];
    view.stride[axis] = 0;
  }
  return true;
}

[[noreturn]] void misfit(const Field& field, const Dims& size) {
  reject("{} has shape {}, which does not fit batch {}, heads {}, rows {} and columns {}", field.label,
         shape_text(field.array().shape), size[0], size[1], size[2], size[3]);
}

}  // namespace

TensorView matrix_view(const Field& field, Order order) {
  const Array& array = field.array();
  if (array.shape.size() < 2 || array.shape.size() > 4) {
    reject("{} has shape {}, but needs 2 to 4 axes, with the head size last", field.label,
           shape_text(array.shape));
  }
  return view_in(array, order);
}

TensorView result_view(const Field& field, Order order, const Dims& size) {
  const Array& array = field.array();
  if (array.shape.size() > 4 || array.shape.empty()) misfit(field, size);
  // Attention layers hand their output on with the rows first, whatever the order of their inputs.
  for (const Order tried : {order, Order::rows_first}) {
    if (const TensorView view = view_in(array, tried); view.size == size) return view;
  }
  if (array.shape.back() == size[kHead] * size[kColumn]) {
    const auto view = reshaped(array, {size[kBatch], size[kRow], size[kHead], size[kColumn]});
    if (view) return swapped(*view, kHead, kRow);
  }
  misfit(field, size);
}

TensorView lse_view(const Field& field, const Problem& problem, std::optional<bool> rows_first) {
  const Dims size = problem.shape_of(Role::lse);
  const Array& array = field.array();
  const auto heads_first = reshaped(array, size);
  const auto other = rows_first ? reshaped(array, {size[kBatch], size[kRow], size[kHead], 1}) : std::nullopt;
  const auto last = std::find_if(array.shape.rbegin(), array.shape.rend(), [](int64_t n) { return n != 1; });
  const bool ends_in_heads = last != array.shape.rend() && *last == size[kHead];
  if (other && ends_in_heads && (*rows_first || size[kHead] != size[kRow]))
    return swapped(*other, kHead, kRow);
  if (heads_first) return *heads_first;

  // Kernels round the rows up to their tile.
  const int64_t padded = array.shape.empty() ? 0 : array.shape.back();
  if (padded > size[kRow] && padded % 16 == 0 && padded - size[kRow] < 256) {
    if (const auto view = reshaped(array, {size[kBatch], size[kHead], padded, 1}))
      return view->slice(kRow, 0, size[kRow]);
  }
  misfit(field, size);
}

TensorView scores_view(const Field& field, const Dims& size) {
  const Array& array = field.array();
  if (array.shape.size() > 4) misfit(field, size);
  if (TensorView view = four_axes(array); broadcast(view, size)) return view;
  // A padding mask has one row of keys for each batch entry.
  if (TensorView view = swapped(four_axes(array), kBatch, kRow);
      array.shape.size() == 2 && broadcast(view, size))
    return view;
  misfit(field, size);
}

TensorView per_head_view(const Field& field, const Dims& size) {
  const Array& array = field.array();
  for (const Dims& stored : {Dims{1, 1, 1, 1}, Dims{1, size[kHead], 1, 1}, size}) {
    if (auto view = reshaped(array, stored); view && broadcast(*view, size)) return *view;
  }
  misfit(field, size);
}

}  // namespace attn
