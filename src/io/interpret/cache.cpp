#include "io/interpret/cache.hpp"

#include <algorithm>

#include "core/reject.hpp"

namespace attn {
namespace {

const Array& plain_array(const Field& field) {
  const Array& array = field.array();
  require(has_dtype(array.element) && !array.on_device && array.shape.size() >= 2 && array.shape.size() <= 4,
          "{} must be a tensor of numbers on the host, with 2 to 4 axes", field.label);
  limit_repetition(array);
  return array;
}

/// A dense copy, with the columns of each part after those of the one before.
Array side_by_side(std::initializer_list<const Field*> parts) {
  const Array& first = plain_array(**parts.begin());
  Shape shape = first.shape;
  shape.back() = 0;
  for (const Field* part : parts) {
    const Array& array = plain_array(*part);
    require(array.element == first.element &&
                std::equal(shape.begin(), shape.end() - 1, array.shape.begin(), array.shape.end() - 1),
            "{} of shape {} does not go with {} of shape {}", part->label, shape_text(array.shape),
            (*parts.begin())->label, shape_text(first.shape));
    shape.back() += array.shape.back();
  }
  const Array all =
      dense_array(allocate_bytes(element_count(shape) * size_of(first.element)), first.element, shape);
  int64_t column = 0;
  for (const Field* part : parts) {
    const TensorView from = four_axes(part->array());
    const TensorView to = four_axes(all).slice(kColumn, column, from.size[kColumn]);
    for (int64_t i = 0; i < from.count(); ++i)
      to.set(unflatten(i, from.size), from.at(unflatten(i, from.size)));
    column += from.size[kColumn];
  }
  return all;
}

void join_parts(Fields& fields, std::string_view whole, std::string_view content, std::string_view rotary) {
  const Field* first = fields.find(content);
  const Field* second = fields.find(rotary);
  if ((first == nullptr && second == nullptr) || fields.find(whole) != nullptr) return;
  if (first == nullptr) reject("there is {}, but no {}", second->label, content);
  require(second != nullptr, "there is {}, but no {}", first->label, rotary);
  fields.named[whole] = {first->label + " with " + second->label, side_by_side({first, second})};
}

/// Without an axis of heads, a cache with tables is (pages, page size, columns).
void add_head_axis(Fields& fields) {
  Field& cache = fields.named.at("k");
  const bool has_tables = fields.find("block_table") != nullptr || fields.find("indices") != nullptr;
  if (!has_tables || cache.array().shape.size() != 3) return;
  cache.value = with_new_axis(cache.array(), 2);
  fields.named.try_emplace("kv_layout", Field{"kv_layout", std::string("nhd")});
}

/// (slots, 1, KV heads, columns)
Array by_slot(const Field& cache) {
  const Array& given = cache.array();
  const Shape& shape = given.shape;
  require(
      shape.size() == 3 || shape.size() == 4,
      "{} has shape {}, but index lists need (slots, heads, columns) or (pages, page size, heads, columns)",
      cache.label, shape_text(shape));
  if (shape.size() == 3) return with_new_axis(given, 1);
  const bool are_in_step =
      given.stride.empty() || shape[0] == 1 || given.stride[0] == shape[1] * given.stride[1];
  Array slots = are_in_step ? given : side_by_side({&cache});
  if (slots.stride.empty()) slots.stride = row_major(shape);
  slots.stride[0] = slots.stride[1];
  slots.shape = {shape[0] * shape[1], 1, shape[2], shape[3]};
  return slots;
}

}  // namespace

void unfold_latent(Fields& fields, const ProblemFlags& flags) {
  join_parts(fields, "q", "q_nope", "q_pe");
  join_parts(fields, "k", "ckv", "kpe");
  join_parts(fields, "dq", "dq_nope", "dq_pe");
  join_parts(fields, "dk", "dckv", "dkpe");
  if (const Field* content = fields.find("ckv"))
    fields.named.try_emplace("latent", Field{content->label, plain_array(*content).shape.back()});
  if (const Problem* stated = flags.find(kLatent)) fields.named["latent"] = {kLatent.flag(), stated->latent};
  const Field* latent = fields.find("latent");
  if (latent == nullptr || latent->integer() == 0) return;
  if (fields.find("k") == nullptr && fields.find("kv") != nullptr) {
    fields.named["k"] = fields.named.extract("kv").mapped();
    if (auto gradient = fields.named.extract("dkv")) fields.named.try_emplace("dk", gradient.mapped());
  }
  if (fields.find("k") == nullptr) return;
  if (const Field* values = fields.find("v")) {
    // Such a name may also give the size of a V that is a tensor of its own.
    if (values->array().data != fields.find("k")->array().data) fields.named.erase("latent");
    return;
  }
  add_head_axis(fields);
  Field& cache = fields.named.at("k");
  Array columns = cache.array();
  require(!columns.shape.empty() && latent->integer() > 0 && latent->integer() <= columns.shape.back(),
          "{} is {}, but {} has shape {}", latent->label, latent->integer(), cache.label,
          shape_text(columns.shape));
  if (columns.stride.empty()) columns.stride = row_major(columns.shape);
  if (columns.storage < 0) columns.storage = new_storage();
  cache.value = columns;
  columns.shape.back() = latent->integer();
  fields.named["v"] = {cache.label, columns};
}

void unfold_index_lists(Fields& fields) {
  const Field* lists = fields.find("indices");
  if (lists == nullptr || fields.find("k") == nullptr || fields.find("v") == nullptr) return;
  const Shape& queries = fields.named.at("q").array().shape;
  const auto* array = std::get_if<Array>(&lists->value);
  const Shape shape = array != nullptr ? array->shape : Shape{};
  if (queries.size() != 3 || shape.size() < 2 || element_count(shape) != queries[0] * shape.back()) {
    // They are no lists for each token, but something else under a common name.
    fields.leftovers.push_back({*lists, lists->label, true});
    fields.named.erase("indices");
    return;
  }
  for (const char* name : {"k", "v"}) fields.named.at(name).value = by_slot(fields.named.at(name));
  const int64_t slots = fields.named.at("k").array().shape[0];
  const int64_t width = shape.back();
  const std::vector<int32_t> lanes = lists->indices();
  const Field* lengths = fields.find("topk_length");
  const std::vector<int32_t> counts =
      lengths != nullptr ? lengths->indices() : std::vector(queries[0], static_cast<int32_t>(width));
  require(std::ssize(counts) == queries[0], "topk_length must hold {} counts, but holds {}", queries[0],
          counts.size());
  std::vector<double> table(lanes.size());
  std::vector<double> used(counts.size());
  for (int64_t row = 0; row < queries[0]; ++row) {
    require(counts[row] >= 0 && counts[row] <= width, "topk_length[{}] is {}, outside 0 to {}", row,
            counts[row], width);
    int64_t found = 0;
    for (int64_t lane = 0; lane < counts[row]; ++lane) {
      const int64_t slot = lanes[row * width + lane];
      require(slot >= -1 && slot < slots, "{}[{}, {}] is {}, outside the cache's {} slots", lists->label, row,
              lane, slot, slots);
      if (slot >= 0) table[row * width + found++] = static_cast<double>(slot);
    }
    used[row] = static_cast<double>(found);
  }
  fields.named["block_table"] = {lists->label, array_of(table, DType::i32, {queries[0], width})};
  fields.named["seqused_k"] = {lists->label, array_of(used, DType::i32, {queries[0]})};
  fields.named["kv_layout"] = {"kv_layout", std::string("nhd")};
}

}  // namespace attn
