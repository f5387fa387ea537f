#pragma once

// Which rows of a tensor belong to a sequence. The others are unused slots, which may hold anything.

#include "attention/problem.hpp"

namespace attn {

/// The same rows of every head in some batch entries, or pages.
struct RowBlock {
  int64_t batch, batches, row, rows;

  TensorView of(const TensorView& tensor) const {
    return tensor.slice(kBatch, batch, batches).slice(kRow, row, rows);
  }
};

/// For each sequence, the keys in pages that lie wholly left of all its windows. Engines give such pages to
/// other requests, so they belong to the sequence no more.
std::vector<int64_t> freed_keys(const Problem& problem);
/// The batch entry or page, and the row there, of a key of a sequence.
std::pair<int64_t, int64_t> place_of_key(const Problem& problem, int64_t sequence, int64_t key);

/// The parts of a merge lie at fixed keys, so that a row's parts do not depend on the keys that it cannot
/// see. The last one has all further keys.
constexpr int64_t first_key_of_part(int64_t part) { return 5 * part * part; }

/// Rows that a call appends, which lie side by side both among Q's rows and in the cache.
struct NewRun {
  RowBlock given, cached;
};
std::vector<NewRun> new_runs(const Problem& problem);
/// Why the problem's queries cannot each append a key, if they cannot.
std::optional<std::string> obstacle_to_appending(const Problem& problem);
/// Whether an element of K or V lies in a row that the call appends.
bool is_appended(std::span<const NewRun> runs, const Dims& at);
/// In (batch, row) order.
std::vector<RowBlock> live_blocks(const Problem& problem, Role role);
std::vector<RowBlock> unused_blocks(const Problem& problem, Role role);

}  // namespace attn
