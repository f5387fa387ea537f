#pragma once

#include "io/interpret/fields.hpp"

namespace attn {

using Arguments = std::map<std::string, Field, std::less<>>;

/// One call of FlashInfer's API, as its dump folder describes it. Throws InputError.
struct ApiRecord {
  std::filesystem::path folder;
  std::string function;  ///< "single_decode_with_kv_cache", "BatchDecodeWithPagedKVCacheWrapper.run"
  std::string owner;     ///< Tells apart the wrapper objects of all processes.
  std::string time;
  bool in_graph = false;

  explicit ApiRecord(std::filesystem::path dump);
  /// Those that were passed and are not None, by parameter name; the members of a tuple are NAME__0 and so
  /// on. Opening the tensors is optional, since a constructor's is a large workspace.
  Arguments arguments(bool with_tensors) const;
};

}  // namespace attn
