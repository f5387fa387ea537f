// P is recomputed from LSE twice: by a kernel that owns rows and sums dQ, and by one that owns keys and sums
// dK and dV. That costs seven products where five would do, but needs no atomics, so every run gives the same
// bits.
#include "kernels/common/tiles.cuh"
#include "kernels/cuda/params.hpp"

namespace attn::kernels::cuda {
namespace {

/// What both kernels need of a query row. The workspace holds one for each.
struct alignas(8) RowTerms {
  float lse_log2;
  float delta;  ///< rowsum(dO * O)

  /// From a score in base 2. It cannot pass 1, whatever the rounding of a huge LSE.
  __device__ float probability(float score) const {
    float exponent;
    asm("min.NaN.f32 %0, %1, 0f00000000;" : "=f"(exponent) : "f"(score - lse_log2));
    return exp2_fast(exponent);
  }
};

__device__ RowTerms* terms_of(const Params& p, const Extent& queries, int head) {
  return reinterpret_cast<RowTerms*>(p.workspace) + (queries.batch * p.heads + head) * p.q_rows +
         queries.begin;
}

/// The rows of one head of one sequence that a thread block owns.
struct Share {
  int sequence, head;
  Extent queries, keys;
  Span rows;

  __device__ Share(const Params& p, uint32_t block, bool owns_keys, int size) {
    const uint32_t blocks = tiles_of((owns_keys ? p.keys : p.queries).longest, size);
    const uint32_t heads = owns_keys ? p.kv_heads : p.heads;
    sequence = block / blocks / heads;
    head = block / blocks % heads;
    queries = p.queries.extent(sequence);
    keys = p.keys.extent(sequence);
    // Under a causal mask the first keys and the last queries have the most work, so they start first.
    rows.begin = (owns_keys ? block % blocks : blocks - 1 - block % blocks) * size;
    rows.end = min(rows.begin + size, static_cast<int>((owns_keys ? keys : queries).length));
  }

  template <class T>
  __device__ T* query(const View& view, int of_head, int row) const {
    return view.at<T>(queries.batch, of_head, queries.begin + row);
  }
  template <class T>
  __device__ T* key(const View& view, int kv_head, int row) const {
    return view.at<T>(keys.batch, kv_head, keys.begin + row);
  }
};

constexpr int kLanesPerRow = 8;

template <class T>
__global__ void attention_backward_terms(const __grid_constant__ Params p) {
  const Share share(p, blockIdx.x, false, kThreads / kLanesPerRow);
  const int row = share.rows.begin + threadIdx.x / kLanesPerRow;
  const int part = threadIdx.x % kLanesPerRow;
  const bool live = row < share.rows.end;
  struct alignas(kVectorBytes) Vector {
    T values[8];
  };
  float delta = 0;
  for (int i = part; live && i * 8 < p.head_dim; i += kLanesPerRow) {
    const auto out =
        bits_as<Vector>(reinterpret_cast<const uint4*>(share.query<T>(p.out, share.head, row))[i]);
    const auto dout =
        bits_as<Vector>(reinterpret_cast<const uint4*>(share.query<T>(p.dout, share.head, row))[i]);
    for (int c = 0; c < 8; ++c)
      delta += static_cast<float>(out.values[c]) * static_cast<float>(dout.values[c]);
  }
  for (int distance = 1; distance < kLanesPerRow; distance *= 2)
    delta += __shfl_xor_sync(~0U, delta, distance);
  if (!live || part != 0) return;
  const float lse = *share.query<float>(p.lse, share.head, row);
  terms_of(p, share.queries, share.head)[row] =
      lse == -INFINITY ? RowTerms{0, 0} : RowTerms{lse * kLog2E, delta};
}

/// Turns scores into P, after dropout, and dP into dS times the scale. The rows of the fragments are queries
/// in one kernel and keys in the other, so `terms` and `keeps` take (half, column).
template <int kOthers, class Terms, class Keeps>
__device__ __forceinline__ void differentiate(const Params& p, Fragment<kOthers>& scores,
                                              Fragment<kOthers>& dp, Terms terms, Keeps keeps) {
  const auto finish = [&](auto factor, float kept_scale) {
    scores.for_each([&](float& score, int half, int column) {
      float& gradient = dp.values[column / 8][half * 2 + column % 2];
      const RowTerms row = terms(half, column);
      const float probability = row.probability(score);
      gradient = probability * p.scale * (gradient * (factor(half, column) * kept_scale) - row.delta);
      score = probability * factor(half, column);
    });
  };
  if (!p.dropout.on()) return finish([](int, int) { return 1.F; }, 1.F);
  const Kept<kOthers> kept(keeps);
  finish([&](int half, int column) { return kept.factor(half, column); }, p.kept_scale);
}

/// Tile sizes. Each kernel keeps two tiles of its own rows, and two stages of two tiles of the others, in the
/// 99 KiB that every card from sm_80 on has.
template <class T, int kColumns, int kOwnStrips, int kStreamed>
struct Layout {
  static constexpr int kStrips = kOwnStrips;
  static constexpr int kOwn = 16 * kStrips * kWarps;
  static constexpr int kOthers = kStreamed;
  using OwnTile = Tile<T, kOwn, kColumns>;
  using OtherTile = Tile<T, kOthers, kColumns>;
  static constexpr int kSharedBytes = 2 * OwnTile::kBytes + 4 * OtherTile::kBytes;
  static_assert(kSharedBytes <= 96 * 1024);

  __device__ static OwnTile own(int which) { return {shared_base() + which * OwnTile::kBytes}; }
  __device__ static OtherTile other(int stage, int which) {
    return {shared_base() + 2 * OwnTile::kBytes + (2 * stage + which) * OtherTile::kBytes};
  }
};

template <class T, int kColumns>
using QueryLayout = Layout<T, kColumns, kColumns <= 128 ? 2 : 1, kColumns <= 128 ? 32 : 16>;
template <class T, int kColumns>
using KeyLayout = Layout<T, kColumns, 1, kColumns <= 128 ? 64 : 16>;

/// The columns of dK and dV that fit in registers. A wider head takes one thread block for each slice.
constexpr int kSlice = 128;

template <class T, int kColumns>
__global__ void __launch_bounds__(kThreads) attention_backward_dq(const __grid_constant__ Params p) {
  using L = QueryLayout<T, kColumns>;
  const Share share(p, blockIdx.x, false, L::kOwn);
  const Span rows = share.rows;
  if (rows.end <= rows.begin) return;
  const Reach reach = Reach::of_queries(p.band, share.queries.length, share.keys.length);
  const Span span = reach.span(rows);
  const auto row_of = [&](int strip, int half) {
    return rows.begin + (warp() * L::kStrips + strip) * 16 + fragment_row(half);
  };
  const auto load_keys = [&](int stage, int key) {
    const int kv_head = share.head / p.group;
    L::other(stage, 0).load(share.key<T>(p.k, kv_head, key), p.k.row_stride, span.end - key, p.head_dim);
    L::other(stage, 1).load(share.key<T>(p.v, kv_head, key), p.v.row_stride, span.end - key, p.head_dim);
  };
  if (span.begin < span.end) {
    const int count = rows.end - rows.begin;
    L::own(0).gather([&](int i) { return share.query<T>(p.q, share.head, rows.begin + i); }, count,
                     p.head_dim);
    L::own(1).gather([&](int i) { return share.query<T>(p.dout, share.head, rows.begin + i); }, count,
                     p.head_dim);
    load_keys(0, span.begin);
  }
  RowTerms terms[L::kStrips][2];
#pragma unroll
  for (int i = 0; i < 2 * L::kStrips; ++i) {
    terms[i / 2][i % 2] = terms_of(p, share.queries, share.head)[min(row_of(i / 2, i % 2), rows.end - 1)];
  }

  Fragment<kColumns> dq[L::kStrips] = {};
  for (int key = span.begin, stage = 0; key < span.end; key += L::kOthers, stage ^= 1) {
    await_copies();
    __syncthreads();  // This stage has arrived, and every warp is done with the other.
    if (key + L::kOthers < span.end) load_keys(stage ^ 1, key + L::kOthers);
    Fragment<L::kOthers> scores[L::kStrips] = {};
    Fragment<L::kOthers> dp[L::kStrips] = {};
    add_dots(scores, L::own(0), L::other(stage, 0));
    add_dots(dp, L::own(1), L::other(stage, 1));
#pragma unroll
    for (int strip = 0; strip < L::kStrips; ++strip) {
      scores[strip].scale(p.scale_log2);
      if (reach.cuts(rows, {key, key + L::kOthers})) {
        reach.mask(scores[strip], {row_of(strip, 0), row_of(strip, 1)}, key, -INFINITY);
        reach.mask(dp[strip], {row_of(strip, 0), row_of(strip, 1)}, key, 0);
      }
      differentiate(
          p, scores[strip], dp[strip], [&](int half, int) { return terms[strip][half]; },
          [&](int half, int column) {
            return p.dropout.keeps(p.dropout.head_state(share.sequence, share.head), row_of(strip, half),
                                   key + column);
          });
    }
    add_weighted(dq, dp, L::other(stage, 0));
  }
#pragma unroll
  for (int i = 0; i < 2 * L::kStrips; ++i) {
    const int row = row_of(i / 2, i % 2);
    if (row < rows.end) dq[i / 2].store_row(i % 2, share.query<T>(p.dq, share.head, row), p.head_dim, 1);
  }
}

template <class T, int kColumns>
__global__ void __launch_bounds__(kThreads) attention_backward_dk_dv(const __grid_constant__ Params p) {
  using L = KeyLayout<T, kColumns>;
  constexpr int kSlices = tiles_of(kColumns, kSlice);
  __shared__ __align__(16) RowTerms terms[2][L::kOthers];
  const Share share(p, blockIdx.x / kSlices, true, L::kOwn);
  const int first_column = blockIdx.x % kSlices * kSlice;
  const Span keys = share.rows;
  if (keys.end <= keys.begin) return;
  const Reach reach = Reach::of_keys(p.band, share.queries.length, share.keys.length);
  const Span span = reach.span(keys);
  const auto key_of = [&](int half) { return keys.begin + warp() * 16 + fragment_row(half); };
  const auto load_queries = [&](int stage, int head, int row) {
    const int count = span.end - row;
    L::other(stage, 0).load(share.query<T>(p.q, head, row), p.q.row_stride, count, p.head_dim);
    L::other(stage, 1).load(share.query<T>(p.dout, head, row), p.dout.row_stride, count, p.head_dim);
    if (threadIdx.x >= L::kOthers) return;
    const RowTerms* source =
        terms_of(p, share.queries, head) + row + min(static_cast<int>(threadIdx.x), count - 1);
    const auto target = static_cast<uint32_t>(__cvta_generic_to_shared(&terms[stage][threadIdx.x]));
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(target), "l"(source) : "memory");
  };
  int head = share.head * p.group;
  const int end_head = span.begin < span.end ? head + p.group : head;
  if (head < end_head) {
    const int count = keys.end - keys.begin;
    L::own(0).gather([&](int i) { return share.key<T>(p.k, share.head, keys.begin + i); }, count, p.head_dim);
    L::own(1).gather([&](int i) { return share.key<T>(p.v, share.head, keys.begin + i); }, count, p.head_dim);
    load_queries(0, head, span.begin);
  }

  Fragment<kColumns / kSlices> dk[1] = {};
  Fragment<kColumns / kSlices> dv[1] = {};
  for (int row = span.begin, stage = 0; head < end_head; stage ^= 1) {
    const bool wraps = row + L::kOthers >= span.end;
    const int next_head = wraps ? head + 1 : head;
    const int next_row = wraps ? span.begin : row + L::kOthers;
    await_copies();
    __syncthreads();  // This stage has arrived, and every warp is done with the other.
    if (next_head < end_head) load_queries(stage ^ 1, next_head, next_row);
    Fragment<L::kOthers> scores[1] = {};
    Fragment<L::kOthers> dp[1] = {};
    add_dots(scores, L::own(0), L::other(stage, 0));
    add_dots(dp, L::own(1), L::other(stage, 1));
    scores[0].scale(p.scale_log2);
    if (reach.cuts(keys, {row, row + L::kOthers})) {
      reach.mask(scores[0], {key_of(0), key_of(1)}, row, -INFINITY);
      reach.mask(dp[0], {key_of(0), key_of(1)}, row, 0);
    }
    differentiate(
        p, scores[0], dp[0], [&](int, int column) { return terms[stage][column + fragment_column()]; },
        [&](int half, int column) {
          return p.dropout.keeps(p.dropout.head_state(share.sequence, head), row + column, key_of(half));
        });
    add_weighted(dv, scores, L::other(stage, 1), first_column);
    add_weighted(dk, dp, L::other(stage, 0), first_column);
    head = next_head;
    row = next_row;
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (key_of(half) >= keys.end) continue;
    const int columns = p.head_dim - first_column;
    dk[0].store_row(half, share.key<T>(p.dk, share.head, key_of(half)) + first_column, columns, 1);
    dv[0].store_row(half, share.key<T>(p.dv, share.head, key_of(half)) + first_column, columns, p.kept_scale);
  }
}

struct Gradient {
  View view;
  Packing packing;
  int64_t sequences, heads, rows, columns, total_rows;
};

/// One thread for each row.
__global__ void clear_unowned_rows(const Gradient g) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t batch = index / g.rows / g.heads;
  if (index >= g.total_rows || g.packing.owns(g.sequences, batch, index % g.rows)) return;
  auto* row = reinterpret_cast<uint4*>(g.view.at<uint16_t>(batch, index / g.rows % g.heads, index % g.rows));
  for (int i = 0; i < g.columns / 8; ++i) row[i] = {};
}

}  // namespace

void launch_backward(const Params& p, const AttnCall& call) {
  with_tile_type(p, [&](auto element, auto columns) {
    using T = decltype(element);
    constexpr int kColumns = decltype(columns)::value;
    using Queries = QueryLayout<T, kColumns>;
    using Keys = KeyLayout<T, kColumns>;
    const auto row_blocks = [&](int size) { return p.batch * p.heads * tiles_of(call.q_len, size); };
    const int64_t key_blocks =
        p.batch * p.kv_heads * tiles_of(call.kv_len, Keys::kOwn) * tiles_of(kColumns, kSlice);
    launch(attention_backward_terms<T>, row_blocks(kThreads / kLanesPerRow), kThreads, 0, call.stream, p);
    launch(attention_backward_dq<T, kColumns>, row_blocks(Queries::kOwn), kThreads, Queries::kSharedBytes,
           call.stream, p);
    launch(attention_backward_dk_dv<T, kColumns>, key_blocks, kThreads, Keys::kSharedBytes, call.stream, p);
  });
  for (const auto& [tensor, packing] :
       {std::pair{call.dq, p.queries}, {call.dk, p.keys}, {call.dv, p.keys}}) {
    if (packing.offsets == nullptr && packing.used == nullptr) continue;
    const int64_t* size = tensor->size;
    const Gradient gradient{View::of(tensor),           packing, p.batch, size[1], size[2], size[3],
                            size[0] * size[1] * size[2]};
    launch(clear_unowned_rows, tiles_of(gradient.total_rows, kThreads), kThreads, 0, call.stream, gradient);
  }
}

}  // namespace attn::kernels::cuda
