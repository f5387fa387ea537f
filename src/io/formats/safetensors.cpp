#include <algorithm>

#include "io/formats/json_text.hpp"

namespace attn {
namespace {

Shape sizes_of(const Json& list) {
  Shape sizes;
  for (const Json& item : list.items) {
    const auto* size = std::get_if<int64_t>(&item.value);
    if (size == nullptr || *size < 0) reject("damaged: a size is no whole number");
    sizes.push_back(*size);
  }
  return sizes;
}

/// Returns where its data ends.
int64_t add_tensor(const Bytes& body, const std::string& name, const Json& info, Entries& entries) {
  const Shape shape = sizes_of(info["shape"]);
  const Shape range = sizes_of(info["data_offsets"]);
  if (range.size() != 2) reject("damaged: data_offsets is no pair");
  const Bytes data = body.slice(range[0], range[1] - range[0], "the tensor");
  const Element element = parse_element(info["dtype"].text(), Spelling::safetensors);
  if (element == Element::other) {
    entries.add(name, Array{});
    return range[1];
  }
  if (element_count(shape) * size_of(element) != data.size) {
    reject("damaged: {} of shape {} does not take {} bytes", name_of(element), shape_text(shape), data.size);
  }
  entries.add_later(name, [data, element, shape] { return dense_array(data, element, shape); });
  return range[1];
}

}  // namespace

int64_t read_safetensors(const Bytes& file, const std::string& record, Entries& entries) {
  const Bytes header = file.slice(8, file.number<int64_t>(0, "the header"), "the header");
  const Bytes body = file.slice(8 + header.size, file.size - 8 - header.size, "the data");
  const Json json = parse_json(header.text(), "the safetensors header", 2 << 20);
  int64_t end = 0;
  for (size_t i = 0; i < json.keys.size(); ++i) {
    const std::string name = child_name(record, json.keys[i]);
    const Json& info = json.items[i];
    if (json.keys[i] != "__metadata__") {
      end = std::max(end, blaming(name, [&] { return add_tensor(body, name, info, entries); }));
      continue;
    }
    for (size_t j = 0; j < info.keys.size(); ++j)
      entries.add(child_name(record, info.keys[j]), info.items[j].value);
  }
  return 8 + header.size + end;
}

}  // namespace attn
