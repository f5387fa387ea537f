#pragma once

// The folders that FlashInfer writes with FLASHINFER_LOGLEVEL=10: one for each call of its API, holding
// metadata.jsonl, and inputs and outputs as .pt or .safetensors.

#include "io/formats/sources.hpp"

namespace attn {

bool is_api_dump(const std::filesystem::path& folder);

/// The "inputs" or "outputs" of a call, if they were written.
std::optional<SourceFile> open_dumped(const std::filesystem::path& folder, std::string_view stem);

/// At least one call. A wrapper's `run` is joined to its last `plan`, which may lie in any sibling folder.
/// Attention calls that are not modelled become doubts of the first call. Throws as read_calls does.
std::vector<SavedCall> read_api_dumps(const std::vector<std::filesystem::path>& folders,
                                      const ReadOptions& options);

}  // namespace attn
