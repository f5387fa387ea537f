// Unlike plain attention, a thread block keeps a block of Q in shared memory and streams K and V past it,
// with a running softmax in registers. V arrives while the scores are computed, and the next K while V is
// used.
#pragma once

#include "kernels/common/tiles.cuh"
#include "kernels/cuda/params.hpp"

namespace attn::kernels::cuda {

enum class Flavor {
  dense,
  paged,   ///< Rows of all the heads that share a KV head form one block, and short queries split the keys.
  faulty,  ///< The only one that holds code for planted defects.
};

template <class T, int kColumns, Flavor kFlavor>
class Forward {
 public:
  static constexpr bool kPaged = kFlavor == Flavor::paged;
  static constexpr int kStrips = kFlavor == Flavor::dense && kColumns <= 128 ? 2 : 1;
  static constexpr int kRows = 16 * kStrips * kWarps;
  static constexpr int kKeys = 64;
  using QueryTile = Tile<T, kRows, kColumns>;
  using KeyTile = Tile<T, kKeys, kColumns>;
  static constexpr int kSharedBytes = QueryTile::kBytes + 2 * KeyTile::kBytes;

  /// The heads whose rows are interleaved in one block.
  __host__ __device__ static int stacked(const Params& p) { return kPaged ? p.group : 1; }
  __host__ __device__ static int row_blocks(const Params& p) {
    return tiles_of(p.queries.longest * stacked(p), kRows);
  }
  __host__ __device__ static int splits(const Params& p) { return kPaged ? p.splits : 1; }
  static int64_t blocks(const Params& p) {
    return p.batch * (p.heads / stacked(p)) * row_blocks(p) * splits(p);
  }

  __device__ explicit Forward(const Params& params) : p(params) {
    const uint32_t block = blockIdx.x / splits(p);
    const uint32_t stack = block / row_blocks(p);
    split_ = blockIdx.x % splits(p);
    // The last rows have the most keys under a causal mask, so they start first.
    first_slot_ = (row_blocks(p) - 1 - block % row_blocks(p)) * kRows;
    first_head_ = stack % (p.heads / stacked(p)) * stacked(p);
    sequence_ = stack / (p.heads / stacked(p));
    queries_ = p.queries.extent(sequence_);
    keys_ = p.keys.extent(sequence_);
    slots_ = min(kRows, static_cast<int>(queries_.length) * stacked(p) - first_slot_);
    reach_ = Reach::of_queries(p.band, queries_.length, keys_.length);
  }

  __device__ __forceinline__ void run() {
    if (slots_ <= 0) return;
    const Span rows{row_of(0), row_of(slots_ - 1) + 1};
    Span span = reach_.span(rows);
    if (is_split()) {
      if (split_ * kSplitKeys >= keys_.length) return;
      span = {max(span.begin, split_ * kSplitKeys), min(span.end, (split_ + 1) * kSplitKeys)};
      reach_.columns = span.end;
    } else if (split_ > 0) {
      return;
    }
    if (has(Defect::deadlock)) await_two_live_warps();

    const QueryTile q{shared_base()};
    const KeyTile k{q.base + QueryTile::kBytes};
    const KeyTile v{k.base + KeyTile::kBytes};
    Fragment<kColumns> out[kStrips] = {};
    Softmax softmax[kStrips];
    const int last = span.begin + (span.tiles(kKeys) - 1) * kKeys;
    if (last >= span.begin) {
      q.gather([&](int slot) { return query_address<const T>(p.q, slot); }, slots_, p.head_dim);
      load_k(k, last, span.end);
    }
    for (int key = last; key >= span.begin; key -= kKeys) {
      const bool v_early = has(Defect::rare_race) && blockIdx.x == 0 && key == last - kKeys;
      await_copies();
      if (v_early) load_v(v, key, span.end);
      __syncthreads();  // K has arrived, and every warp is done with the last V.
      if (!v_early) load_v(v, key, span.end);
      Fragment<kKeys> scores[kStrips] = {};
      add_dots(scores, q, k);
      await_copies();
      if (!has(Defect::missing_barrier)) __syncthreads();  // V has arrived, and every warp is done with K.
      if (key > span.begin) load_k(k, key - kKeys, span.end);

      const bool cut = reach_.cuts(rows, {key, key + kKeys});
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        scores[strip].scale(p.scale_log2);
        if (cut)
          reach_.mask(scores[strip], {row_of(slot_of(strip, 0)), row_of(slot_of(strip, 1))}, key, -INFINITY);
        float shrink[2];
        softmax[strip].add(scores[strip], shrink);
        out[strip].scale_rows(shrink);
      }
      if (p.dropout.on()) drop(scores, key);
      add_weighted(out, scores, v);
    }
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      softmax[strip].finish();
      store(out[strip], softmax[strip], slot_of(strip, 0), 0);
      store(out[strip], softmax[strip], slot_of(strip, 1), 1);
    }
  }

 private:
  __device__ bool has(Defect defect) const { return kFlavor == Flavor::faulty && p.defect == defect; }
  __device__ bool is_split() const { return kPaged && queries_.length <= kDecodeRows; }
  /// A slot is a row of the block.
  __device__ static int slot_of(int strip, int half) {
    return (warp() * kStrips + strip) * 16 + fragment_row(half);
  }
  __device__ int row_of(int slot) const { return (first_slot_ + slot) / stacked(p); }
  __device__ int head_of(int slot) const { return first_head_ + (first_slot_ + slot) % stacked(p); }

  template <class Element>
  __device__ Element* address(const View& view, int64_t batch, int head, int64_t row) const {
    int64_t offset = view.offset(batch, head, row);
    if (has(Defect::index_32)) offset = static_cast<int32_t>(offset);
    if (has(Defect::index_u32)) offset = static_cast<uint32_t>(offset);
    return static_cast<Element*>(view.data) + offset;
  }

  template <class Element>
  __device__ Element* query_address(const View& view, int slot) const {
    return address<Element>(view, queries_.batch, head_of(slot), queries_.begin + row_of(slot));
  }

  __device__ const T* key_address(const View& view, int key) const {
    const int kv_head = first_head_ / p.group;
    if (!kPaged) return address<const T>(view, keys_.batch, kv_head, keys_.begin + key);
    const int page = p.block_table[int64_t{sequence_} * p.table_width + key / p.page_size];
    return address<const T>(view, page, kv_head, key % p.page_size);
  }

  __device__ __forceinline__ void load_keys(KeyTile tile, const View& view, int key, int rows,
                                            int filled) const {
    if constexpr (kFlavor == Flavor::dense) {
      tile.load(key_address(view, key), view.row_stride, rows, p.head_dim);
    } else {
      tile.gather([&](int row) { return key_address(view, key + row); }, rows, p.head_dim, filled);
    }
  }
  __device__ __forceinline__ void load_k(KeyTile tile, int key, int end) const {
    load_keys(tile, p.k, key, has(Defect::read_past_end) ? kKeys : end - key, kKeys);
  }
  __device__ __forceinline__ void load_v(KeyTile tile, int key, int end) const {
    load_keys(tile, p.v, key, end - key, has(Defect::stale_shared) ? end - key : kKeys);
  }

  __device__ __forceinline__ void drop(Fragment<kKeys> (&weights)[kStrips], int key) const {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const Kept<kKeys> kept([&](int half, int column) {
        const int slot = slot_of(strip, half);
        return p.dropout.keeps(p.dropout.head_state(sequence_, head_of(slot)), row_of(slot), key + column);
      });
      weights[strip].for_each(
          [&](float& weight, int half, int column) { weight *= kept.factor(half, column); });
    }
  }

  __device__ __forceinline__ void store(Fragment<kColumns>& out, const Softmax& softmax, int slot,
                                        int half) const {
    const bool overruns = has(Defect::write_past_end) && slot == slots_ && sequence_ == p.batch - 1 &&
                          first_head_ == p.heads - 1 && queries_.begin + row_of(slot) == p.q_rows;
    if (slot >= slots_ && !overruns) return;
    if (is_split()) {
      float* partial = p.workspace + p.partial_offset(sequence_, head_of(slot), row_of(slot), split_);
      out.for_each([&](float& value, int of_half, int column) {
        if (of_half == half && column < p.head_dim) partial[column + fragment_column()] = value;
      });
      if (fragment_column() != 0) return;
      partial[p.head_dim] = softmax.max[half];
      partial[p.head_dim + 1] = softmax.sum[half];
      return;
    }
    out.store_row(half, query_address<T>(p.out, slot), p.head_dim, softmax.normaliser(half) * p.kept_scale);
    if (p.lse.data != nullptr && fragment_column() == 0 && !overruns) {
      *query_address<float>(p.lse, slot) = softmax.lse(half);
    }
  }

  /// A hand-made barrier for the blocks after the first, which forgets that a tail may occupy one warp alone.
  __device__ void await_two_live_warps() const {
    __shared__ int arrived;
    if (threadIdx.x == 0) arrived = 0;
    __syncthreads();  // The count is 0 before any warp adds to it.
    if (first_slot_ == 0 || lane() != 0 || warp() * 16 >= slots_) return;
    atomicAdd(&arrived, 1);
    const uint64_t limit = nanoseconds() + 40'000'000'000;
    while (atomicAdd(&arrived, 0) < 2) {
      if (nanoseconds() > limit) __trap();
    }
  }

  const Params& p;
  int sequence_, first_head_, first_slot_, slots_, split_;
  Extent queries_, keys_;
  Reach reach_;
};

template <class Algorithm>
__global__ void __launch_bounds__(kThreads) attention_forward(const __grid_constant__ Params params) {
  Algorithm(params).run();
}

template <Flavor kFlavor>
void launch_flavor(const Params& params, void* stream) {
  with_tile_type(params, [&](auto element, auto columns) {
    using Algorithm = Forward<decltype(element), decltype(columns)::value, kFlavor>;
    launch(attention_forward<Algorithm>, Algorithm::blocks(params), kThreads, Algorithm::kSharedBytes, stream,
           params);
  });
}

}  // namespace attn::kernels::cuda
