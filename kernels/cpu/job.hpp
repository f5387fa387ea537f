#pragma once

#include <functional>

#include "kernels/common/dropout.hpp"
#include "kernels/common/geometry.hpp"
#include "kernels/cpu/cache.hpp"
#include "kernels/cpu/lists.hpp"

namespace attn::kernels::cpu {

/// The rows, and the keys, of one tile of scores.
inline constexpr int kTile = 64;

/// One head of one sequence.
struct Head {
  int64_t sequence, head, kv_head;
  Extent queries, keys;
  int64_t diagonal;  ///< The key on the diagonal of row 0.
  int64_t key_end;   ///< No key from here on is seen.
  float scale;       ///< With the descale factors of Q and K.
  float v_descale;
  uint64_t dropout_state;

  RowIndex query(int64_t row) const { return {queries.batch, head, queries.begin + row}; }
};

/// One pass of one call, in the form that the tiles need.
struct Job {
  Job(Defect planted, const AttnCall& arguments, int32_t pass);

  bool has(Defect wanted) const { return defect == wanted; }
  bool bends_scores() const { return call.softcap > 0 || call.score_mod != nullptr; }
  Head head(int64_t sequence, int64_t head) const;
  /// Where a key lies in K, V and their gradients.
  RowIndex key(const Head& head, int64_t key) const;
  /// Whether the keys of a sequence lie one after the other.
  bool has_plain_keys() const { return call.block_table == nullptr && call.slot_lists == nullptr; }
  void read_value(RowIndex index, float* values) const {
    v_codes.present() ? v_codes.read(index, values) : v.read(index, values);
  }

  Defect defect;
  const AttnCall& call;
  Rows q, k, v, bias, out, lse, dout, dq, dk, dv;
  Codes k_codes, v_codes;
  std::vector<std::vector<int32_t>> slots;
  ListedBlocks blocks;
  Band band;
  Dropout dropout;
  float kept_scale;  ///< 1 / (1 - dropout rate)
};

/// The threads that a call is worth. It does not change the results.
int64_t count_workers(Defect defect, const AttnCall& call);

/// Calls `work(worker)` for each worker at once, the first on this thread.
void run_workers(int64_t workers, const std::function<void(int64_t)>& work);

size_t forward_workspace(Defect defect, const AttnCall& call);
size_t backward_workspace(const AttnCall& call);
void run_forward(const Job& job);
void run_backward(const Job& job);
void run_merge(const Job& job);

}  // namespace attn::kernels::cpu
