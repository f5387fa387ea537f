#pragma once

#include <map>

#include "attention/option.hpp"

namespace attn {

/// The order of a saved or Python tensor's axes: batch, heads, sequence, head size; or packed tokens.
enum class Layout { bhsd, bshd, thd };
inline std::string_view name_of(Layout layout) {
  return std::array{"bhsd", "bshd", "thd"}.at(static_cast<size_t>(layout));
}

/// How to understand saved tensors.
struct ReadOptions {
  std::optional<Layout> layout;
  std::map<std::string, std::string> names;  ///< `--map q=NAME`: our name to the file's.
  std::optional<DType> precision;
  ProblemFlags flags;
  bool shares_names = false;  ///< With a kernel, for whose parameters some may be meant.

  bool operator==(const ReadOptions&) const = default;
};

}  // namespace attn
