#pragma once

#include "commands/survey.hpp"
#include "probes/probe.hpp"

namespace attn {

struct Packing {
  bool queries = false;    ///< With cu_seqlens_q.
  bool keys = false;       ///< With cu_seqlens_k.
  bool used_keys = false;  ///< With seqused_k.
  int64_t page_size = 0;
  int64_t spare_rows = 0;  ///< Past the last offset.
};
/// Makes a problem ragged. One sequence keeps the full lengths, the others get shorter, and pages are
/// shuffled.
void pack(Problem& problem, const Packing& packing, const Abilities& abilities, Random& random);

/// An ordinary case for the probe to start from, with lengths around the edges of tiles. `most_work` bounds
/// its multiply-adds.
Trial draw_case(const Space& space, const Probe& probe, double most_work, Random& random);

}  // namespace attn
