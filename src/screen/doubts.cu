// Single rows of out and the LSE in fp64, with the reference's own allowances. On real activations a few rows
// of every head lie nearer to their allowances than the sweep's error, and whole heads in fp64 would cost
// all that the screen has saved.

#include "screen/bounds.cuh"

namespace attn::screening {
namespace {

constexpr int kThreads = 256;

/// One piece's sums: p @ V, e^2 @ V^2 and E @ |V|.
struct PieceSums {
  double values[kPieceColumns];
  float squares[kPieceColumns], bounds[kPieceColumns];
};

/// Returns whether the element is cleared.
__device__ bool compare(double actual, const reference::Result& expected, int at, Totals& totals) {
  const auto error = static_cast<float>(fabs(actual - expected.value[at]));
  const float typical = expected.typical[at];
  const float worst = expected.worst[at];
  if (!(error <= kMargin * fminf(typical, worst) && typical < INFINITY)) return false;
  atomicMax(&totals.typical, __float_as_uint(error / typical));
  atomicMax(&totals.worst, __float_as_uint(error / worst));
  return true;
}

template <class T, int kWidth>
__device__ void load_piece(float (&values)[kPieceColumns], const std::byte* tiles, int row, int piece) {
  const std::byte* from =
      tiles + int64_t{row / kTile} * tile_bytes(kWidth) + piece_offset(row % kTile, piece);
  unpack<T>(values, *reinterpret_cast<const uint4*>(from));
}

/// A block takes one doubt at a time. Each team of lanes takes one key, with a piece for each lane.
template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, 2)
    doubts_kernel(const __grid_constant__ Call call, const __grid_constant__ Job job) {
  using namespace reference;
  constexpr int kLanes = kWidth / kPieceColumns;
  constexpr int kTeams = kThreads / kLanes;
  __shared__ PieceSums pieces[kTeams][kLanes];
  __shared__ alignas(RowSums) std::byte memory[kTeams * sizeof(RowSums)];
  auto* rows = reinterpret_cast<RowSums*>(memory);
  const int team = static_cast<int>(threadIdx.x) / kLanes;
  const int piece = static_cast<int>(threadIdx.x) % kLanes;

  for (int i = static_cast<int>(blockIdx.x); i < min(*job.doubt_count, job.most_doubts); i += gridDim.x) {
    const Doubt doubt = job.doubts[i];
    volatile uint32_t& doubtful = job.head_facts[doubt.head].doubtful;
    // Also keeps this doubt's sums from overwriting the last one's too soon.
    if (__syncthreads_or(static_cast<int>(doubtful)) != 0) continue;
    const Head head = job.heads[doubt.head];
    const Unit unit(call, head.sequence, head.kv_head);
    const int query = head.first_tile[0] * kTile + doubt.query;
    const Range met = unit.met_by(call, false, {doubt.query, doubt.query + 1});
    float piece_values[kPieceColumns];
    load_piece<T, kWidth>(piece_values, job.tiles[0][kMain][kValues], query, piece);
    double q[kPieceColumns];
#pragma unroll
    for (int c = 0; c < kPieceColumns; ++c) q[c] = piece_values[c] * unit.scale;
    const auto dot_error =
        static_cast<float>(call.model.product * unit.scale * job.query_notes[query].norm[kMain]);
    const auto rel = static_cast<float>(base_rel(call));
    const auto one_sided = static_cast<float>(call.model.one_sided_sum);

    // The sweep's log of the sum is near enough to serve as the shift.
    RowSums row{job.query_facts[query].log_sum * kLn2};
    PieceSums sums{};
#pragma unroll 2
    for (auto first = static_cast<int>(met.begin); first < met.end; first += kTeams) {
      const int key = head.first_tile[1] * kTile + min(first + team, static_cast<int>(met.end) - 1);
      float k[kPieceColumns], v[kPieceColumns];
      load_piece<T, kWidth>(k, job.tiles[1][kMain][kValues], key, piece);
      load_piece<T, kWidth>(v, job.tiles[1][kPartner][kValues], key, piece);
      double score = 0;
      float squares = 0;
#pragma unroll
      for (int c = 0; c < kPieceColumns; ++c) score += q[c] * k[c], squares += k[c] * k[c];
      score = sum_of_lanes<kLanes>(score);
      const float g = dot_error * sqrtf(sum_of_lanes<kLanes>(squares));
      const double p = first + team < met.end ? exp_negative(score - row.top) : 0;
      const auto rough = static_cast<float>(p);
      const float e = rough * (rel + g) + fminf(rough, doubt.floor);
      row.add_key(p, g, e, 0);
#pragma unroll
      for (int c = 0; c < kPieceColumns; ++c) {
        sums.values[c] += p * v[c];
        sums.squares[c] += e * v[c] * (e * v[c]);
        sums.bounds[c] += (e + one_sided * rough) * fabsf(v[c]);
      }
    }
    pieces[team][piece] = sums;
    if (piece == 0) rows[team] = row;
    __syncthreads();  // Each column's thread reads the sums of all teams.

    const auto column = static_cast<int>(threadIdx.x);
    if (column >= call.v_dim) continue;
    RowSums total{row.top};
    double values = 0, squares = 0, bounds = 0;
    for (int other = 0; other < kTeams; ++other) {
      const PieceSums& theirs = pieces[other][column / kPieceColumns];
      values += theirs.values[column % kPieceColumns];
      squares += theirs.squares[column % kPieceColumns];
      bounds += theirs.bounds[column % kPieceColumns];
      total.add(rows[other]);
    }
    const FinishedRow finished(call, unit, total);
    FinishedRow::Delta unused;
    const int at = static_cast<int>(blockIdx.x) * kWidest + column;
    finished.store_out(at, values, squares, bounds, 0, unused);
    Dims position = unit.position(call, false, doubt.query);
    position[kColumn] = column;
    if (job.results[0] && !compare(job.results[0].at(position), call.out, at, job.totals[0])) doubtful = 1;
    if (column != 0 || !job.results[kLse]) continue;
    finished.store_lse(blockIdx.x);
    if (!compare(job.results[kLse].at(position), call.lse, static_cast<int>(blockIdx.x), job.totals[kLse]))
      doubtful = 1;
  }
}

}  // namespace

void judge_doubts(const Call& call, const Job& job, const Card& card) {
  with_tile_type(call, job, [&](auto element, auto width) {
    doubts_kernel<decltype(element), decltype(width)::value>
        <<<doubt_blocks(card), kThreads, 0, card.stream>>>(call, job);
  });
  gpu::require(cudaGetLastError(), kDoing);
}

}  // namespace attn::screening
