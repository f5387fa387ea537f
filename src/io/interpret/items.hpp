#pragma once

#include "attention/names.hpp"
#include "io/formats/sources.hpp"

namespace attn {

enum class PassMark { unmarked, forward, backward };

/// An entry of a file, with what its name and its place say about it.
struct Item {
  const SourceFile* file;
  const Entry* entry;
  bool named_by_file = false;  ///< It is the file's one tensor.
  std::string scope;  ///< The folders, file and keys around it, each ending in "/", without "fwd" or "bwd".
  std::string leaf;   ///< Its own name in lower case, likewise.
  std::string tag;    ///< The "layer0" of "layer0_q", which then is part of the scope.
  PassMark pass = PassMark::unmarked;
  const KnownName* known = nullptr;
  bool dismissed = false;  ///< By --map.

  bool is(std::string_view name) const { return known != nullptr && known->name == name; }
  bool holds_queries() const { return is("q") || is("qkv") || is("q_nope"); }
  /// "fwd_Q.pt", "dump.pt: layer.query"
  std::string label() const;
  /// "fwd_Q", "layer.query": without the paths that the user named.
  std::string short_name() const;
  /// Throws InputError, naming the file and the entry.
  Value value() const;
};

/// Names every entry that is not None. `names` is ReadOptions::names; `unmatched` gets those of its pairs
/// that fit no entry, as "q=NAME". The items point into `files`.
std::vector<Item> name_items(const std::vector<SourceFile>& files,
                             const std::map<std::string, std::string>& names,
                             std::vector<std::string>& unmatched);

}  // namespace attn
