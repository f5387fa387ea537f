#include "io/formats/numpy.hpp"

#include <algorithm>
#include <charconv>

namespace attn {
namespace {

/// What follows `'key':` in the header, which is a Python dict of three literals.
std::string_view field(std::string_view header, std::string_view key) {
  const size_t start =
      header.find_first_not_of("'\": ", std::min(header.find(key), header.size()) + key.size());
  if (start == std::string_view::npos) reject("damaged: the .npy header has no '{}'", key);
  return header.substr(start);
}

Shape parse_shape(std::string_view text) {
  if (!text.starts_with('(') || text.find(')') == std::string_view::npos) {
    reject("damaged: the shape in the .npy header is no tuple");
  }
  text = text.substr(1, text.find(')') - 1);
  Shape shape;
  for (size_t at = 0; (at = text.find_first_not_of(", L", at)) != std::string_view::npos;) {
    const auto [end, error] = std::from_chars(&text[at], text.data() + text.size(), shape.emplace_back());
    if (error != std::errc{})
      reject("damaged: the shape in the .npy header holds something other than sizes");
    at = end - text.data();
  }
  return shape;
}

Bytes elements_in(const Bytes& data, Element element, const Shape& shape) {
  return data.slice(0, element_count(shape) * size_of(element), "an array of shape " + shape_text(shape));
}

std::string_view without_byte_order(std::string_view type) {
  return type.substr(std::min(type.find_first_not_of("<>|="), type.size()));
}

/// The bytes of an array of a type such as "U12" or "c8", or more than any file has if that is not known.
int64_t size_of_other(std::string_view code, const Shape& shape) {
  uint8_t width = 0;
  if (code.size() < 2 || std::from_chars(&code[1], code.data() + code.size(), width).ec != std::errc{} ||
      element_count(shape) > int64_t{1} << 48) {
    return INT64_MAX;
  }
  return element_count(shape) * width * (code[0] == 'U' ? 4 : 1);
}

}  // namespace

Value numpy_value(const Bytes& data, const NumpyLayout& layout) {
  const std::string_view code = without_byte_order(layout.type);
  if ((code.starts_with('U') || code.starts_with('S')) && element_count(layout.shape) == 1) {
    // Options are ASCII, which UTF-32 of either byte order only pads with zeros.
    std::string text(data.text().substr(0, 1024));
    std::erase(text, '\0');
    return text;
  }
  const Element element = parse_element(code, Spelling::numpy);
  if (element == Element::other) return Array{};
  Bytes elements = elements_in(data, element, layout.shape);
  if (layout.type.starts_with('>')) {
    elements = copy_of(elements);
    for (int64_t at = 0; at < elements.size; at += size_of(element)) {
      std::reverse(elements.data + at, elements.data + at + size_of(element));
    }
  }
  if (!layout.fortran_order) return dense_array(elements, element, layout.shape);
  Array array = dense_array(elements, element, {layout.shape.rbegin(), layout.shape.rend()});
  std::ranges::reverse(array.shape);
  std::ranges::reverse(array.stride);
  return array;
}

int64_t read_npy(const Bytes& file, const std::string& name, Entries& entries) {
  if (!file.text().starts_with("\x93NUMPY")) reject("damaged: '{}' is not in the .npy format", name);
  const auto version = file.number<uint8_t>(6, "the .npy header");
  if (version < 1 || version > 3) reject("version {} of the .npy format is not supported", version);
  const int64_t start = version == 1 ? 10 : 12;
  const int64_t length = version == 1 ? file.number<uint16_t>(8, "the .npy header")
                                      : file.number<uint32_t>(8, "the .npy header");
  const std::string_view header = file.slice(start, length, "the .npy header").text().substr(0, 1 << 16);
  const Bytes data = file.slice(start + length, file.size - start - length, "the array");

  const std::string_view type = field(header, "descr");
  if (type.starts_with('[')) {
    entries.add(name, Array{});
    return file.size;
  }
  const NumpyLayout layout{std::string(type.substr(0, type.find_first_of("'\""))),
                           parse_shape(field(header, "shape")),
                           field(header, "fortran_order").starts_with("True")};
  const std::string_view code = without_byte_order(layout.type);
  if (code == "O") return start + length + read_pickle(data, name, entries);
  if (parse_element(code, Spelling::numpy) == Element::other) {
    const Bytes elements = data.slice(0, std::min(data.size, size_of_other(code, layout.shape)), "the array");
    entries.add(name, numpy_value(elements, layout));
    return start + length + elements.size;
  }
  entries.add_later(name, [data, layout] { return numpy_value(data, layout); });
  return start + length + elements_in(data, parse_element(code, Spelling::numpy), layout.shape).size;
}

}  // namespace attn
