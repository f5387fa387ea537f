#pragma once

#include <deque>
#include <vector>

#include "io/bytes.hpp"

namespace attn {

/// A pickle as inert data: what Python would call is only written down. Nodes may form cycles.
class Pickle {
 public:
  enum class Kind { none, boolean, integer, real, text, bytes, list, dict, global, object, persistent };

  struct Node {
    Kind kind = Kind::none;
    int64_t integer = 0;
    double real = 0;
    std::string_view text;  ///< Of text and bytes; the name of a global, without its module.
    /// Of a list, tuple or set; keys and values in turn of a dict, or those set on an object.
    std::vector<Node*> items;
    const Node* maker = nullptr;      ///< What an object calls; the module of a global.
    const Node* arguments = nullptr;  ///< Of that call; the id of a persistent reference.
    const Node* state = nullptr;

    /// Item `index`, or None.
    const Node& operator[](size_t index) const;
    /// Argument `index`, or None.
    const Node& argument(size_t index) const;
    /// The name of the global that an object calls, if its module begins with `module`. Otherwise empty.
    std::string_view made_by(std::string_view module) const;
  };

  /// Reads protocols 2 to 5, from `offset` to the STOP opcode. Throws InputError.
  Pickle(Bytes source, int64_t offset);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  const Node& root() const { return *root_; }
  const std::deque<Node>& nodes() const { return nodes_; }
  /// The offset after the STOP opcode.
  int64_t end() const { return end_; }
  /// A node's text, as memory that keeps the source alive.
  Bytes bytes_of(const Node& node) const;

 private:
  Bytes source_;
  std::deque<Node> nodes_;
  const Node* root_ = nullptr;
  int64_t end_ = 0;
};

}  // namespace attn
