#pragma once

// How the GPU divides a call into tiles, and the tables that its kernels hand to each other.

#include <cuda_runtime.h>

#include "reference/totals.hpp"

namespace attn::reference::cuda {

inline constexpr int kTile = 32;    ///< Owners of a block, and streamed rows of a step.
inline constexpr int kChunk = 128;  ///< Columns held at a time.
inline constexpr int kStrip = 32;   ///< Columns of which each thread moves one packet.
inline constexpr int kThreads = 128;
inline constexpr int kWarps = kThreads / 32;
inline constexpr int kPacket = 8;       ///< 16-bit elements in one load.
inline constexpr int kFewQueries = 8;   ///< Units with no more have a kernel of their own.
inline constexpr int kWidestKey = 576;  ///< Of the wide variant.
inline constexpr int kWidestValue = 512;
/// Scores may pass their row's shift by so much before it is raised.
inline constexpr double kShiftSlack = 12;

/// Q and K are the main inputs of their sides, and dO and V their partners.
enum Part : int { kMain, kPartner };

ATTN_HD constexpr Role role_of(bool keys, int part) {
  if (keys) return part == kMain ? Role::k : Role::v;
  return part == kMain ? Role::q : Role::dout;
}

/// One row of an input. All zeros stand for a row of zeros, which is never read.
struct alignas(16) RowFacts {
  const std::byte* data;
  int norm_high;  ///< The upper half of the fp64 norm of the finite elements.
  int exponent;   ///< Dividing by 2^exponent brings the largest finite element near 1.

  __device__ double norm() const { return __hiloint2double(norm_high, 0); }
  __device__ float inverse_size() const { return __int_as_float((127 - exponent) << 23); }
};

/// All zeros stand for a query that sees no key.
struct alignas(16) QueryFacts {
  int first_key, end_key, head, row;
  RowState state;
};

/// What one split of the keys leaves of a row of the out pass, beside its columns.
struct PartialRow {
  RowSums sums;
  int unit;  ///< The errors in the columns are multiples of 2^unit.
};

/// Tiles and rows before a sequence, over all KV heads. Index 0 is for queries, and 1 for keys.
struct Start {
  int64_t tile[2], row[2];
};

/// Call::relative, worked out once for each diagonal.
struct DiagonalTable {
  double2* entries;  ///< The term and its error, by [sequence][head][key - row]. Null if there is no table.
  int sequence_stride, head_stride;
  int origin;  ///< Of the main diagonal.
  int count;

  __device__ double2 at(int64_t sequence, const Pair& pair) const {
    return __ldg(entries + (static_cast<int>(sequence) * sequence_stride + pair.head * head_stride + origin +
                            pair.key - pair.row));
  }
};

/// The tables number their rows unit by unit, whatever the layout of the inputs.
struct Plan {
  const Start* starts;  ///< batch + 1 of them.
  Start total;
  RowFacts* rows[2][2];  ///< [keys][part]
  QueryFacts* queries;
  bool packed[2][2];  ///< The rows of this input are whole, aligned packets.

  /// For each tile of owners, and each 32 tiles of the other side: a bit for those in which the mask shows
  /// some pair (x), and all (y). Null without a mask.
  uint2* seen[2];  ///< [keys own]
  int seen_pitch[2];
  DiagonalTable diagonals;  ///< It takes the place of Call::score.

  bool few_queries;
  int splits;                ///< So many blocks share the keys of one tile of the out pass.
  RowSums* normalisers;      ///< [split][query]. Null when no allowance needs the row's sum in advance.
  PartialRow* partial_rows;  ///< [split][query]
  Result partial;            ///< p @ V, e^2 @ V^2 and E @ |V|. With one split, the result's own arrays.
};

/// One tile of owners.
struct Task {
  Unit unit;
  int64_t first_row[2];  ///< Of the unit, in the tables.
  Range owners;
  int64_t seen_row;  ///< In Plan::seen. Where the mask is the same for all heads, that of the first.
};

__device__ inline Task find_task(const Call& call, const Plan& plan, bool keys, int64_t tile) {
  int64_t index = 0;
  for (int64_t end = call.batch; end - index > 1;) {
    const int64_t middle = (index + end) / 2;
    (plan.starts[middle].tile[keys] <= tile ? index : end) = middle;
  }
  const Start& start = plan.starts[index];
  const int64_t tiles = (plan.starts[index + 1].tile[keys] - start.tile[keys]) / call.kv_heads;
  const int64_t kv_head = (tile - start.tile[keys]) / tiles;
  const int64_t within = tile - start.tile[keys] - kv_head * tiles;
  // Under a causal mask the last queries and the first keys have the most work, so they start first.
  const int64_t first = (keys ? within : tiles - 1 - within) * kTile;
  const Unit unit(call, index, kv_head);
  return {unit,
          {start.row[0] + kv_head * unit.count(call, false), start.row[1] + kv_head * unit.count(call, true)},
          Range{first, first + kTile}.within(unit.count(call, keys)),
          call.visible.reads(Op::head) ? tile : start.tile[keys] + within};
}

/// The row of a query in Plan::partial.
__device__ inline int64_t partial_row(const Call& call, const Plan& plan, const Task& task, int split,
                                      int64_t number) {
  if (plan.splits == 1) return task.unit.result_row(call, false, number);
  return split * plan.total.row[0] + task.first_row[0] + number;
}

/// What the out pass knows of a query's sums before it starts.
__device__ inline RowSums known_sums(const Call& call, const Plan& plan, const Task& task, int64_t number,
                                     const QueryFacts& facts) {
  // Without the row's sum, the largest that it can be will do: underflow is then far below all rounding.
  if (plan.normalisers == nullptr || number >= task.owners.end)
    return {-kInfinity, std::exp(kShiftSlack) * static_cast<double>(task.unit.band.kv_len)};
  RowSums known = sink_sums(call, {facts.head, facts.row});
  for (int split = 0; split < plan.splits; ++split)
    known.add(plan.normalisers[split * plan.total.row[0] + task.first_row[0] + number]);
  return known;
}

using Kernel = void (*)(Call, Plan);
/// Does nothing for an empty grid. With `clustered`, the blocks that differ only in y form a cluster.
void launch(Kernel kernel, dim3 grid, int shared_bytes, const Call& call, const Plan& plan,
            cudaStream_t stream, int threads = kThreads, bool clustered = false);
/// kHasClusters, in the build of `kernel` that this GPU runs.
bool was_built_with_clusters(Kernel kernel);

/// The sweeps are compiled five times. The lean ones take only plain calls on packed inputs of up to kChunk
/// columns. The narrow ones are lean ones for half as many, the wide ones for more and for the out pass
/// alone, and the scored ones are lean ones that run programs.
enum class Variant { narrow, lean, wide, scored, general };
ATTN_HD constexpr bool runs_programs(Variant variant) { return variant >= Variant::scored; }
ATTN_HD constexpr bool is_lean(Variant variant) { return variant != Variant::general; }

template <Variant kVariant>
struct Sweeps {
  static void find_normalisers(const Call& call, const Plan& plan, cudaStream_t stream);
  static void sum_out(const Call& call, const Plan& plan, cudaStream_t stream);
  static void find_gradients(const Call& call, const Plan& plan, cudaStream_t stream);
};

/// Stands in for the lean sum_out() when no unit has more than kFewQueries. It needs no table of the keys.
void sum_out_of_few_queries(const Call& call, const Plan& plan, cudaStream_t stream);

}  // namespace attn::reference::cuda
