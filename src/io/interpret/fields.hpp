#pragma once

#include "io/array.hpp"

namespace attn {

/// A stored value that has a meaning. The accessors throw InputError, naming it, if it is of another kind.
struct Field {
  std::string label;
  Value value;

  const Array& array() const;
  /// Of a list, an array, a number, a flag, or a text that spells one of those.
  std::vector<double> numbers() const;
  double number() const;
  int64_t integer() const;
  std::vector<int32_t> indices() const;
  /// All 64 bits, which a double would not keep.
  uint64_t seed() const;
  /// In lower case. Empty if it is no text.
  std::string text() const;
  /// Whether it is anything but zero, false or empty.
  bool active() const;
};

using FieldMap = std::map<std::string_view, Field>;  ///< By KnownName::name.

/// An entry that has no part in the call by its name.
struct Leftover {
  Field field;       ///< Without a value if it is certain to play no part.
  std::string name;  ///< As NamedTensor::name.
  bool is_tensor = false;
  bool shared = false;         ///< It lies as near to other calls.
  bool describes_run = false;  ///< As "step" or "device" does.
  std::optional<Role> hint;    ///< The tensor that a word of its name means.
};

/// What the files say about one call.
struct Fields {
  std::string source;  ///< Begins each message.
  FieldMap named;
  FieldMap backward;  ///< Tensors that were dumped in both passes, as the backward pass saw them.
  FieldMap appended;  ///< The new rows of a cache, their slots, and the cache after the call.
  std::vector<std::string> assumed;
  std::vector<Leftover> leftovers;
  std::vector<std::string_view> mapped;  ///< The names that --map settles, so that no leftover takes them.
  std::optional<Element> bits;           ///< The integer type in which Q's bits were saved.

  const Field* find(std::string_view name) const {
    const auto found = named.find(name);
    return found == named.end() ? nullptr : &found->second;
  }
};

/// "a, b and 7 more"
std::string first_few(std::vector<std::string> names, int64_t shown = 8);

}  // namespace attn
