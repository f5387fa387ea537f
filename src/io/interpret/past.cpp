#include "io/interpret/past.hpp"

#include "core/reject.hpp"

namespace attn {
namespace {

/// Of (batch, head, row, column), or of (batch, row, heads * columns).
TensorView by_head(const Array& array, int64_t heads) {
  const TensorView view = four_axes(array);
  if (array.shape.size() == 4) return view;
  const int64_t columns = view.size[3] / heads;
  return {view.data,
          view.dtype,
          {view.size[1], heads, view.size[2], columns},
          {view.stride[1], columns * view.stride[3], view.stride[2], view.stride[3]},
          true};
}

/// In the form of `fresh`.
Array joined(const Field& past, const Field& fresh) {
  const Array& old = past.array();
  const Array& added = fresh.array();
  Shape shape = added.shape;
  const bool fits = old.shape.size() == 4 && old.shape[1] > 0 && has_dtype(old.element) &&
                    old.element == added.element && !old.on_device && !added.on_device &&
                    (shape.size() == 4 ? shape == Shape{old.shape[0], old.shape[1], shape[2], old.shape[3]}
                                       : shape.size() == 3 && shape == Shape{old.shape[0], shape[1],
                                                                             old.shape[1] * old.shape[3]});
  require(fits, "{} of shape {} is no (batch, head, row, column) past of {}, which has shape {}", past.label,
          shape_text(old.shape), fresh.label, shape_text(shape));
  limit_repetition(old);
  limit_repetition(added);
  shape[shape.size() - 2] += old.shape[2];
  const Array all =
      dense_array(allocate_bytes(element_count(shape) * size_of(old.element)), old.element, shape);
  int64_t first = 0;
  for (const Array& part : {old, added}) {
    const TensorView from = by_head(part, old.shape[1]);
    const TensorView to = by_head(all, old.shape[1]).slice(kRow, first, from.size[kRow]);
    for (int64_t i = 0; i < from.count(); ++i)
      to.set(unflatten(i, from.size), from.at(unflatten(i, from.size)));
    first += from.size[kRow];
  }
  return all;
}

}  // namespace

void join_past(Fields& fields) {
  for (const char* name : {"q", "k", "v", "past_key", "past_value"}) {
    if (fields.find(name) == nullptr) return;
  }
  for (const auto& [past, fresh] : {std::pair{"past_key", "k"}, {"past_value", "v"}})
    fields.named.at(fresh).value = joined(fields.named.at(past), fields.named.at(fresh));
  const int64_t length = fields.named.at("past_key").array().shape[2];
  const auto rows = [&](const char* name) { return four_axes(fields.named.at(name).array()).size[kRow]; };
  if (rows("k") - rows("q") == length) {
    fields.named.try_emplace("align", Field{"align", std::string("bottom-right")});
  } else {
    fields.named.try_emplace("diagonal", Field{"diagonal", length});
  }
  fields.named.erase("past_key");
  fields.named.erase("past_value");
  fields.assumed.push_back(fmt::format("k and v follow a past of {} keys", length));
}

}  // namespace attn
