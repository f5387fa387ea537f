#pragma once

#include "kernels/common/gpu_call.hpp"

namespace attn::kernels::ring {

enum class Defect { none, missing_barrier, early_release, short_wait, early_merge };

/// The rows of Q in a piece of work, and the warps that compute on them.
inline constexpr int kRows = 128;
inline constexpr int kConsumers = 4;
/// The one head size.
inline constexpr int kColumns = 64;

/// One call, as the device sees it.
struct Params {
  View q, k, v, out, lse;
  Band band;
  int64_t stacks;  ///< Batch entries times heads.
  int heads, group, q_len, kv_len;
  float scale_log2;
  float* partials;  ///< For each row and half of the keys: the unnormalised output, the maximum and the sum.
  int* tickets;     ///< For each warp's rows: how many halves are stored.
  Defect defect;

  ATTN_HD int row_blocks() const { return tiles_of(q_len, kRows); }
  ATTN_HD int64_t pieces() const { return 2 * stacks * row_blocks(); }
  ATTN_HD int64_t partial_offset(int64_t stack, int row, int half) const {
    return ((stack * q_len + row) * 2 + half) * (kColumns + 2);
  }
  size_t partial_bytes() const { return partial_offset(stacks, 0, 0) * sizeof(float); }
  size_t ticket_bytes() const { return pieces() / 2 * kConsumers * sizeof(int); }
};

void launch_forward(const Params& params, const AttnCall& call);

}  // namespace attn::kernels::ring
