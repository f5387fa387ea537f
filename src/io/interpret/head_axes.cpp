#include "io/interpret/head_axes.hpp"

namespace attn {
namespace {

Array* array_in(Field& field) {
  auto* array = std::get_if<Array>(&field.value);
  return array != nullptr && array->element != Element::other ? array : nullptr;
}

void split_last_axis(Field& field, int64_t heads) {
  Array* array = array_in(field);
  if (array == nullptr || array->shape.size() != 3) return;
  if (heads <= 0 || array->shape[2] % heads != 0)
    reject("{} has shape {}, whose last axis does not hold {} heads", field.label, shape_text(array->shape),
           heads);
  const int64_t columns = array->shape[2] / heads;
  array->shape = {array->shape[0], array->shape[1], heads, columns};
  array->stride = {array->stride[0], array->stride[1], array->stride[2] * columns, array->stride[2]};
}

/// (batch, row, heads * columns). Results may stay so.
bool split_heads(Fields& fields) {
  const Shape shape = fields.named.at("q").array().shape;
  const Field* stated = fields.find("q_num_heads");
  if (shape.size() != 3 || (stated == nullptr && fields.find("num_heads") == nullptr)) return false;
  const int64_t heads = (stated != nullptr ? stated : fields.find("num_heads"))->integer();
  // Beside a name that is not ONNX's, another axis may be the heads, or hold them.
  if (stated == nullptr &&
      (heads <= 0 || shape[2] % heads != 0 || shape[1] == heads || shape[0] % heads == 0))
    return false;
  const int64_t columns = heads > 0 ? shape[2] / heads : 0;
  const Shape& keys = fields.named.at("k").array().shape;
  const Field* kv = fields.find("kv_num_heads");
  const int64_t kv_heads =
      kv != nullptr ? kv->integer() : (columns > 0 && !keys.empty() ? keys.back() / columns : heads);
  for (FieldMap* pass : {&fields.named, &fields.backward}) {
    for (auto& [name, field] : *pass) {
      if (name == "q" || name == "k" || name == "v") split_last_axis(field, name == "q" ? heads : kv_heads);
    }
  }
  return true;
}

/// Joins `axis` and the next.
void merge_axes(Array& array, size_t axis) {
  if (array.shape[axis] > 1 && array.shape[axis + 1] > 1 &&
      array.stride[axis] != array.stride[axis + 1] * array.shape[axis + 1]) {
    if (!has_dtype(array.element)) return;
    array = converted(array, static_cast<DType>(array.element));
    if (array.stride[axis] != array.stride[axis + 1] * array.shape[axis + 1]) return;
  }
  const int64_t size = array.shape[axis] * array.shape[axis + 1];
  if (size == 0) return;
  const size_t kept = array.shape[axis + 1] > 1 ? axis : axis + 1;
  array = select(array, kept, 0);
  array.shape[axis] = size;
}

/// The axis of the KV heads in a Q of five axes, which the members of their groups follow.
std::optional<size_t> grouped_axis(const Array& q, const Array& k) {
  if (q.shape.size() != 5) return std::nullopt;
  if (k.shape.size() == 4) return q.shape[2] == k.shape[2] ? 2 : 1;
  for (const size_t axis : {1, 2}) {
    const bool shared = k.shape.size() == 5 && (k.shape[axis + 1] == 1 || k.stride[axis + 1] == 0);
    if (shared && k.shape[axis] == q.shape[axis]) return axis;
  }
  return std::nullopt;
}

std::optional<Layout> merge_groups(Fields& fields) {
  const Array q = fields.named.at("q").array();
  const std::optional<size_t> axis = grouped_axis(q, fields.named.at("k").array());
  if (!axis) return std::nullopt;
  const auto merge = [&](std::string_view name, Field& field) {
    Array* array = array_in(field);
    if (array == nullptr || array->shape.size() < 4) return;
    // The LSE and the scores have their heads first in either layout.
    const size_t at = name == "lse" || name == "bias" || name == "dropout_keep" ? 1 : *axis;
    const bool both = array->shape[at] == q.shape[*axis] && array->shape[at + 1] == q.shape[*axis + 1];
    if (array->shape.size() != 5 && !(name == "lse" && both)) return;
    if ((name == "k" || name == "v") && array->stride[at + 1] == 0) array->shape[at + 1] = 1;
    blaming(field.label, [&] { merge_axes(*array, at); });
  };
  for (FieldMap* pass : {&fields.named, &fields.backward}) {
    for (auto& [name, field] : *pass) merge(name, field);
  }
  for (Leftover& leftover : fields.leftovers) merge("", leftover.field);
  return *axis == 1 ? Layout::bhsd : Layout::bshd;
}

}  // namespace

std::optional<Layout> give_heads_one_axis(Fields& fields) {
  if (fields.find("q") == nullptr || fields.find("k") == nullptr) return std::nullopt;
  if (split_heads(fields)) {
    fields.assumed.emplace_back(
        "the last axis of q, k and v holds all their heads, as the stored count says");
    return Layout::bshd;
  }
  const std::optional<Layout> layout = merge_groups(fields);
  if (layout)
    fields.assumed.emplace_back("q has one axis for the KV heads, and the next for the heads of each");
  return layout;
}

}  // namespace attn
