#pragma once

// The scans that would cost too much at every call, and are made once the others have seen trouble.

#include "capture/scan_rules.hpp"

namespace attn::capture {

using Sights = PerRole<Sight>;

/// The keys that one sequence's queries can see in a paged cache.
struct LiveSlots {
  const Tensors& tensors;
  int64_t window_left;  ///< Servers give away the pages behind a window.

  ATTN_HD int64_t entry(Role table, int64_t at) const {
    return static_cast<const int32_t*>(tensors[table].data)[at];
  }
  ATTN_HD int64_t sequence_of(const Dims& query) const {
    if (!tensors[Role::cu_seqlens_q]) return query[kBatch];
    int64_t sequence = 0;
    while (sequence + 1 < tensors[Role::block_table].size[kBatch] &&
           entry(Role::cu_seqlens_q, sequence + 1) <= query[kRow])
      ++sequence;
    return sequence;
  }
  ATTN_HD int64_t end(int64_t sequence) const {
    const int64_t most = tensors[Role::block_table].size[kColumn] * tensors[Role::k].size[kRow];
    if (tensors[Role::seqused_k]) return std::min(entry(Role::seqused_k, sequence), most);
    if (!tensors[Role::cu_seqlens_k]) return most;
    return std::min(entry(Role::cu_seqlens_k, sequence + 1) - entry(Role::cu_seqlens_k, sequence), most);
  }
  ATTN_HD int64_t begin(int64_t sequence) const {
    const int64_t queries = tensors[Role::cu_seqlens_q] ? entry(Role::cu_seqlens_q, sequence + 1) -
                                                              entry(Role::cu_seqlens_q, sequence)
                                                        : tensors[Role::q].size[kRow];
    if (queries <= 0) return end(sequence);
    return window_left < 0 ? 0 : std::max<int64_t>(end(sequence) - queries - window_left, 0);
  }

  /// One worker's share of one head. A page number outside the pool is the kernel's to trip over.
  ATTN_HD Sight scan(Role role, int64_t sequence, int64_t kv_head, int worker, int workers) const {
    const TensorView& pool = tensors[role];
    const int64_t columns = pool.size[kColumn];
    const int64_t last = end(sequence) * columns;
    Sight sight{};
    for (int64_t i = begin(sequence) * columns + worker; i < last; i += workers) {
      const int64_t key = i / columns;
      const int64_t page = entry(Role::block_table,
                                 tensors[Role::block_table].offset({sequence, 0, 0, key / pool.size[kRow]}));
      if (page < 0 || page >= pool.size[kBatch]) continue;
      const int64_t row = (page * pool.size[kHead] + kv_head) * pool.size[kRow] + key % pool.size[kRow];
      sight.add(pool.at({page, kv_head, key % pool.size[kRow], i % columns}), row * columns + i % columns);
    }
    return sight;
  }
};

struct CloserLook {
  /// The inputs of a large backward call, of which the scan has only hashed a part.
  Target targets[4];
  int count = 0;
  int64_t window_left = -1;
  bool at_every_slot = false;  ///< Of a paged cache. Otherwise only at those behind the first bad output.

  /// Passes one worker's share of each tensor to `merge`, with its role.
  template <class Merge>
  ATTN_HD void take(const Tensors& tensors, const Sight& out, bool is_troubled, int worker, int workers,
                    const Merge& merge) const {
    for (int i = 0; is_troubled && i < count; ++i) {
      const rules::Walk& walk = targets[i].walk;
      merge(targets[i].role, scan_share(targets[i], {worker, walk.packets, workers, walk.place_of(workers)}));
    }
    if (!tensors[Role::block_table] || !(at_every_slot || out.is_bad())) return;
    const LiveSlots slots{tensors, window_left};
    const int64_t kv_heads = tensors[Role::k].size[kHead];
    int64_t first = 0;
    int64_t end = tensors[Role::block_table].size[kBatch] * kv_heads;
    if (!at_every_slot) {
      const Dims index = unflatten(out.first(), tensors[Role::out].size);
      first = slots.sequence_of(index) * kv_heads + index[kHead] / (tensors[Role::q].size[kHead] / kv_heads);
      end = first + 1;
    }
    for (int64_t head = first; head < end; ++head) {
      merge(Role::k, slots.scan(Role::k, head / kv_heads, head % kv_heads, worker, workers));
      merge(Role::v, slots.scan(Role::v, head / kv_heads, head % kv_heads, worker, workers));
    }
  }
};

}  // namespace attn::capture
