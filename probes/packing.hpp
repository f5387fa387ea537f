#pragma once

#include "core/random.hpp"
#include "trial/abilities.hpp"

namespace attn {

/// How the sequences of a batch lie in memory. The default is a dense batch.
struct Packing {
  bool queries = false;    ///< With cu_seqlens_q.
  bool keys = false;       ///< With cu_seqlens_k.
  bool used_keys = false;  ///< With seqused_k.
  int64_t page_size = 0;
  int64_t spare_rows = 0;  ///< Past the last offset.

  bool ragged() const { return queries || used_keys || page_size > 0; }
};

Packing packing_of(const Problem& problem);
/// Gives a problem this packing in place of its own. One sequence keeps the full lengths, the others get
/// shorter, and pages are shuffled.
void pack(Problem& problem, const Packing& packing, const Abilities& abilities, Random& random);

}  // namespace attn
