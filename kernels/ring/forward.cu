// Unlike the `cuda` kernel, a block stays on its processor and takes one piece of work after another. One
// warp copies K and V into a ring of stages, ahead of the four that compute. A piece has every second tile of
// keys, and of the two warps that share some rows, the later one merges the halves.
//
// Each planted defect loses its race only if a warp or a copy is late by a microsecond or more.
#include "kernels/common/mbarrier.cuh"
#include "kernels/common/tiles.cuh"
#include "kernels/ring/params.hpp"

namespace attn::kernels::ring {
namespace {

constexpr int kKeys = 32;
constexpr int kStages = 4;
constexpr int kStrips = kRows / (16 * kConsumers);
constexpr int kAllThreads = kThreads + 32;
static_assert(kConsumers == kWarps);

__device__ void sync_consumers() { asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory"); }

/// A block of rows, and the even or the odd tiles of the keys that they see.
struct Piece {
  int64_t stack, batch;
  int head, half, tiles;
  Span rows, keys;
  Reach reach;

  __device__ Piece(const Params& p, int64_t number)
      : stack(number / 2 / p.row_blocks()),
        batch(stack / p.heads),
        head(stack % p.heads),
        half(number % 2),
        reach(Reach::of_queries(p.band, p.q_len, p.kv_len)) {
    rows.begin = number / 2 % p.row_blocks() * kRows;
    rows.end = min(rows.begin + kRows, p.q_len);
    keys = reach.span(rows);
    tiles = (keys.tiles(kKeys) + 1 - half) / 2;
  }
  __device__ int first_key(int tile) const { return keys.begin + (2 * tile + half) * kKeys; }
};

template <class T>
class Forward {
 public:
  using QueryTile = Tile<T, kRows, kColumns>;
  using KeyTile = Tile<T, kKeys, kColumns>;
  static constexpr int kTileBytes = 2 * QueryTile::kBytes + 2 * kStages * KeyTile::kBytes;
  static constexpr int kSharedBytes = kTileBytes + 3 * kStages * 8;

  __device__ explicit Forward(const Params& params) : p(params) {}

  __device__ __forceinline__ void run() {
    if (threadIdx.x < kStages) {
      k_full(threadIdx.x).init(32);
      v_full(threadIdx.x).init(32);
      empty(threadIdx.x).init(kThreads);
    }
    __syncthreads();  // The barriers exist before anyone uses them.
    if (warp() == kConsumers) return produce();
    load_q(0, blockIdx.x);
    await_copies();
    for (int64_t number = blockIdx.x, turn = 0; number < p.pieces(); number += gridDim.x, ++turn)
      consume(number, turn % 2);
    await_copies();
  }

 private:
  __device__ static QueryTile q(int buffer) { return {shared_base() + buffer * QueryTile::kBytes}; }
  /// The block's tile number i lies in stage i % kStages, and is phase i / kStages of that stage's barriers.
  __device__ static KeyTile k(uint32_t i) {
    return {shared_base() + 2 * QueryTile::kBytes + i % kStages * 2 * KeyTile::kBytes};
  }
  __device__ static KeyTile v(uint32_t i) { return {k(i).base + KeyTile::kBytes}; }
  __device__ static Barrier k_full(uint32_t i) { return {shared_base() + kTileBytes + i % kStages * 24}; }
  __device__ static Barrier v_full(uint32_t i) { return {k_full(i).address + 8}; }
  __device__ static Barrier empty(uint32_t i) { return {k_full(i).address + 16}; }
  __device__ bool has(Defect defect) const { return p.defect == defect; }

  __device__ __forceinline__ void produce() {
    for (int64_t number = blockIdx.x; number < p.pieces(); number += gridDim.x) {
      const Piece piece(p, number);
      for (int tile = 0; tile < piece.tiles; ++tile, ++next_) {
        if (next_ >= kStages) empty(next_).wait_or_trap(next_ / kStages - 1);
        fill(k(next_), k_full(next_), p.k, piece, tile);
        fill(v(next_), v_full(next_), p.v, piece, tile);
      }
    }
  }

  __device__ __forceinline__ void fill(KeyTile to, Barrier full, const View& from, const Piece& piece,
                                       int tile) const {
    const int key = piece.first_key(tile);
    const T* first = from.at<const T>(piece.batch, piece.head / p.group, key);
    to.template gather<32>([&](int row) { return first + row * from.row_stride; }, piece.keys.end - key,
                           kColumns);
    await_copies();
    full.arrive();
  }

  __device__ __forceinline__ void load_q(int buffer, int64_t number) const {
    const Piece piece(p, min(number, p.pieces() - 1));
    q(buffer).gather(
        [&](int row) { return p.q.at<const T>(piece.batch, piece.head, piece.rows.begin + row); },
        piece.rows.end - piece.rows.begin, kColumns);
    commit_copies();
  }

  __device__ __forceinline__ void consume(int64_t number, int buffer) {
    const Piece piece(p, number);
    if (!has(Defect::missing_barrier)) sync_consumers();  // Every warp is done with the last piece's Q.
    load_q(1 - buffer, number + gridDim.x);
    has(Defect::short_wait) ? await_copies_but<2>() : await_copies_but<1>();
    sync_consumers();  // This piece's Q has arrived.

    Fragment<kColumns> out[kStrips] = {};
    Softmax softmax[kStrips];
    if (piece.tiles > 0) k_full(next_).wait_or_trap(next_ / kStages);
    for (int tile = 0; tile < piece.tiles; ++tile, ++next_) {
      Fragment<kKeys> scores[kStrips] = {};
      add_dots(scores, q(buffer), k(next_));
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        scores[strip].scale(p.scale_log2);
        piece.reach.mask(scores[strip], {row_of(piece, strip, 0), row_of(piece, strip, 1)},
                         piece.first_key(tile), -INFINITY);
        float shrink[2];
        softmax[strip].add(scores[strip], shrink);
        out[strip].scale_rows(shrink);
      }
      v_full(next_).wait_or_trap(next_ / kStages);
      if (has(Defect::early_release)) empty(next_).arrive();
      if (tile + 1 < piece.tiles) k_full(next_ + 1).wait_or_trap((next_ + 1) / kStages);
      add_weighted(out, scores, v(next_));
      if (!has(Defect::early_release)) empty(next_).arrive();
    }
#pragma unroll
    for (Softmax& strip : softmax) strip.finish();

    for_each_row(piece, [&](int strip, int half, int row) { store_half(out[strip], piece, half, row); });
    int ticket = has(Defect::early_merge) ? count_half(number) : 0;
    for_each_row(piece,
                 [&](int strip, int half, int row) { store_weight(softmax[strip], piece, half, row); });
    if (!has(Defect::early_merge)) ticket = count_half(number);
    if (__shfl_sync(~0U, ticket, 0) == 0) return;
    __threadfence();  // The other half is read after its count.
    for_each_row(piece,
                 [&](int strip, int half, int row) { merge(out[strip], softmax[strip], piece, half, row); });
  }

  __device__ static int row_of(const Piece& piece, int strip, int half) {
    return piece.rows.begin + (warp() * kStrips + strip) * 16 + fragment_row(half);
  }

  /// Calls `visit(strip, half, row)` for this thread's rows that exist.
  template <class Visit>
  __device__ __forceinline__ static void for_each_row(const Piece& piece, Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      if (const int row = row_of(piece, i / 2, i % 2); row < piece.rows.end) visit(i / 2, i % 2, row);
    }
  }

  /// Gives lane 0 a 1 if the other half of this warp's rows was counted before.
  __device__ int count_half(int64_t number) const {
    __threadfence();  // What the warp has stored is visible to every block before it is counted.
    __syncwarp();
    return lane() == 0 ? atomicAdd(&p.tickets[number / 2 * kConsumers + warp()], 1) : 0;
  }

  __device__ __forceinline__ void store_half(Fragment<kColumns>& out, const Piece& piece, int half,
                                             int row) const {
    float* partial = p.partials + p.partial_offset(piece.stack, row, piece.half) + fragment_column();
    out.for_each([&](float& value, int of_half, int column) {
      if (of_half == half) partial[column] = value;
    });
  }

  __device__ __forceinline__ void store_weight(const Softmax& softmax, const Piece& piece, int half,
                                               int row) const {
    float* partial = p.partials + p.partial_offset(piece.stack, row, piece.half);
    if (fragment_column() == 0)
      *reinterpret_cast<float2*>(partial + kColumns) = {softmax.max[half], softmax.sum[half]};
  }

  /// No product is fused into a sum, so that the bits do not depend on which half came later.
  __device__ __forceinline__ void merge(Fragment<kColumns>& out, Softmax& softmax, const Piece& piece,
                                        int half, int row) const {
    const float* other = p.partials + p.partial_offset(piece.stack, row, 1 - piece.half);
    const float other_max = __ldcg(other + kColumns);
    const float top = fmaxf(softmax.max[half], other_max);
    const float shift = top == -INFINITY ? 0 : top;
    const float weights[] = {exp2_fast(softmax.max[half] - shift), exp2_fast(other_max - shift)};
    const auto add = [&](float& own, int column) {
      own = __fadd_rn(__fmul_rn(weights[0], own), __fmul_rn(weights[1], __ldcg(other + column)));
    };
    softmax.max[half] = top;
    add(softmax.sum[half], kColumns + 1);
    out.for_each([&](float& value, int of_half, int column) {
      if (of_half == half) add(value, column + fragment_column());
    });
    out.store_row(half, p.out.at<T>(piece.batch, piece.head, row), kColumns, softmax.normaliser(half));
    if (p.lse.data != nullptr && fragment_column() == 0)
      *p.lse.at<float>(piece.batch, piece.head, row) = softmax.lse(half);
  }

  const Params& p;
  uint32_t next_ = 0;  ///< The number of the block's next tile.
};

template <class T>
__global__ void __launch_bounds__(kAllThreads) attention_forward(const __grid_constant__ Params params) {
  Forward<T>(params).run();
}

}  // namespace

void launch_forward(const Params& params, const AttnCall& call) {
  int processors = 0;
  check_cuda(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, call.device_index));
  // Two halves run side by side, and a block has a next piece to load ahead.
  const int64_t pairs = std::min<int64_t>(tiles_of(params.pieces(), 4), std::max(processors / 2, 1));
  with_element_type(call.q->dtype, [&](auto element) {
    using T = decltype(element);
    launch(attention_forward<T>, 2 * pairs, kAllThreads, Forward<T>::kSharedBytes, call.stream, params);
  });
}

}  // namespace attn::kernels::ring
