#pragma once

#include "io/formats/entry.hpp"

namespace attn {

/// One opened file of tensors.
struct SourceFile {
  std::filesystem::path path;   ///< Empty for values in memory.
  std::filesystem::path inner;  ///< Its path within the folder that was named, or empty.
  std::vector<Entry> entries;

  /// Null if there is none of that name.
  const Entry* find(std::string_view name) const;
};

/// Tells the format from the first bytes, never from the name. Throws InputError, naming the file.
SourceFile open_source(const std::filesystem::path& path);

/// What the paths on a command line hold.
struct Sources {
  std::vector<SourceFile> files;
  std::vector<std::filesystem::path> api_dumps;  ///< FlashInfer's folders, one for each logged call.
  std::vector<std::string> skipped;              ///< Files of other kinds that lay in the folders.
};

/// Folders are searched to any depth, in the order of their names. Hidden files are left out.
Sources open_sources(const std::vector<std::filesystem::path>& paths);

}  // namespace attn
