#pragma once

#include <variant>

#include "io/element.hpp"
#include "io/saved_case.hpp"

namespace attn {

/// A borrowed array of any rank, in its owner's axis order.
struct Array {
  void* data = nullptr;  ///< The first element.
  Element element = Element::other;
  std::vector<int64_t> shape;
  std::vector<int64_t> stride;  ///< In elements. Empty means row-major without gaps.
  bool on_device = false;       ///< Then `data` is never read. Index tables and options must be on the host.
  int64_t offset = 0;           ///< As in Origin.
  int storage = -1;
  std::shared_ptr<const void> keep_alive;  ///< Optional. The cases made from the array hold on to it.
};

/// None, a flag, a number, a text, a list of numbers such as a window, or an array.
using Value = std::variant<std::monostate, bool, int64_t, double, std::string, std::vector<double>, Array>;

/// A tensor or an option, under any name that a saved file may use: "query", "is_causal", "window_size".
struct NamedValue {
  std::string name;
  Value value;
};

/// Understands values in memory as read_calls does those of a file. Messages begin with `source`.
/// Device arrays are taken at their own dtype, and a device array that would need converting (a mask of
/// integers) is an InputError. Throws as read_calls does.
SavedCall make_call(const std::string& source, const std::vector<NamedValue>& values,
                    const ReadOptions& options);

}  // namespace attn
