#pragma once

#include "io/formats/entry.hpp"

namespace attn {

/// JSON as plain data, which keeps the library's header out of the readers.
struct Json {
  Value value;                    ///< Of null, a boolean, a number or a string.
  std::vector<std::string> keys;  ///< Of an object.
  std::vector<Json> items;        ///< Of an array, or the values that go with the keys.

  /// A null if there is no such key.
  const Json& operator[](std::string_view key) const;
  /// Empty if it is no string.
  std::string text() const;
};

/// Throws InputError about `what`.
Json parse_json(std::string_view text, std::string_view what, size_t limit);

std::string problem_to_text(const Problem& problem);
Problem problem_from_text(std::string_view text);

}  // namespace attn
