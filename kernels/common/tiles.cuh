// Tiles of 16-bit rows in shared memory, and a warp's products with them.
#pragma once

#include "kernels/common/fragments.cuh"
#include "kernels/common/gpu_call.hpp"

namespace attn::kernels {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = 32 * kWarps;

__device__ inline int warp() { return threadIdx.x / 32; }

/// Calls `visit(T{}, columns)`, with the head size rounded up to one that is compiled.
template <class Params, class Visit>
void with_tile_type(const Params& params, Visit visit) {
  with_element_type(params.dtype, [&](auto element) {
    if (params.head_dim <= 64) return visit(element, std::integral_constant<int, 64>{});
    if (params.head_dim <= 128) return visit(element, std::integral_constant<int, 128>{});
    visit(element, std::integral_constant<int, 256>{});
  });
}

__device__ inline uint32_t shared_base() {
  extern __shared__ __align__(128) char shared[];
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
}

__device__ inline void copy_async(uint32_t target, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
}

/// Waits for this thread's copies only: a barrier must follow before another thread reads them.
__device__ inline void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Ends a group of this thread's copies.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kLatestGroups>
__device__ void await_copies_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kLatestGroups) : "memory");
}

/// Vector v of row r lies at position v ^ (r % 8), so that 8 rows of one column fall in different banks.
template <class T, int kRows, int kColumns>
struct Tile {
  static_assert(kRows % 16 == 0 && kColumns % 64 == 0);
  static constexpr int kPitch = kColumns * 2;
  static constexpr int kBytes = kRows * kPitch;
  static constexpr int kVectors = kColumns / 8;
  static constexpr int kRowsAtOnce = kThreads / kVectors;

  uint32_t base;

  __device__ static uint32_t offset(int row, int vector) { return row * kPitch + (vector ^ (row & 7)) * 16; }

  /// Starts to copy `rows` rows from `address(row)`, and fills the rest up to `filled_rows` with zeros.
  /// kLoaders threads call it.
  template <int kLoaders = kThreads, class Address>
  __device__ __forceinline__ void gather(Address address, int rows, int columns,
                                         int filled_rows = kRows) const {
    const int vector = threadIdx.x % kVectors;
#pragma unroll 1
    for (int row = threadIdx.x % kLoaders / kVectors; row < min(filled_rows, kRows);
         row += kLoaders / kVectors) {
      if (row < rows && vector * 8 < columns) {
        copy_async(base + offset(row, vector), address(row) + vector * 8);
      } else {
        asm volatile("st.shared.v4.b32 [%0], {0, 0, 0, 0};" ::"r"(base + offset(row, vector)) : "memory");
      }
    }
  }

  /// The same for evenly spaced rows, with no test per row in a whole tile.
  __device__ __forceinline__ void load(const T* first, int64_t stride, int rows, int columns) const {
    const int vector = threadIdx.x % kVectors;
    const int row = threadIdx.x / kVectors;
    if (rows < kRows || vector * 8 >= columns) {
      return gather([&](int r) { return first + r * stride; }, rows, columns);
    }
    const T* source = first + row * stride + vector * 8;
#pragma unroll
    for (int step = 0; step < kRows; step += kRowsAtOnce, source += kRowsAtOnce * stride) {
      copy_async(base + offset(row + step % 8, vector) + step / 8 * 8 * kPitch, source);
    }
  }

  /// Four 8 x 8 matrices from the 16 x 16 block at (16 * down, 16 * across). `lane_offset` picks their order.
  template <bool kTransposed>
  __device__ __forceinline__ void read(uint32_t lane_offset, int down, int across, uint32_t (&r)[4]) const {
    const uint32_t address = base + (lane_offset ^ (across % 4 * 32)) + across / 4 * 128 + down * 16 * kPitch;
    if constexpr (kTransposed) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                   : "r"(address)
                   : "memory");
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                   : "r"(address)
                   : "memory");
    }
  }
  __device__ static uint32_t down_first() { return offset(lane() % 16, lane() / 16); }
  __device__ static uint32_t across_first() { return offset(lane() % 8 + lane() / 16 * 8, lane() / 8 % 2); }
};

/// c (16 x 8) += a (16 x 16) times b (16 x 8)
template <class T>
__device__ __forceinline__ void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define ATTN_MMA(type)                                                       \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kIsHalf<T>) {
    ATTN_MMA("f16");
  } else {
    ATTN_MMA("bf16");
  }
#undef ATTN_MMA
}

/// c += this warp's rows of a, times b transposed. A warp has kStrips strips of 16 rows.
template <class T, int kStrips, int kOthers, int kColumns>
__device__ __forceinline__ void add_dots(Fragment<kOthers> (&c)[kStrips],
                                         Tile<T, 16 * kStrips * kWarps, kColumns> a,
                                         Tile<T, kOthers, kColumns> b) {
  const uint32_t own_rows = a.down_first() + warp() * kStrips * 16 * a.kPitch;
#pragma unroll
  for (int step = 0; step < kColumns / 16; ++step) {
    uint32_t left[kStrips][4];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) a.template read<false>(own_rows, strip, step, left[strip]);
#pragma unroll
    for (int n = 0; n < kOthers / 16; ++n) {
      uint32_t right[4];
      b.template read<false>(b.across_first(), n, step, right);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        mma<T>(c[strip].values[2 * n], left[strip], right[0], right[1]);
        mma<T>(c[strip].values[2 * n + 1], left[strip], right[2], right[3]);
      }
    }
  }
}

/// c += weights, rounded to T, times kWidth columns of b from `first_column`, a multiple of 64.
template <class T, int kStrips, int kWidth, int kOthers, int kColumns>
__device__ __forceinline__ void add_weighted(Fragment<kWidth> (&c)[kStrips],
                                             const Fragment<kOthers> (&weights)[kStrips],
                                             Tile<T, kOthers, kColumns> b, int first_column = 0) {
#pragma unroll
  for (int step = 0; step < kOthers / 16; ++step) {
    uint32_t left[kStrips][4];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip)
      weights[strip].template round_to_operand<T>(step, left[strip]);
#pragma unroll
    for (int n = 0; n < kWidth / 16; ++n) {
      uint32_t right[4];
      b.template read<true>(b.down_first() + first_column * 2, step, n, right);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        mma<T>(c[strip].values[2 * n], left[strip], right[0], right[1]);
        mma<T>(c[strip].values[2 * n + 1], left[strip], right[2], right[3]);
      }
    }
  }
}

/// The dropout decisions for one fragment. The hash runs in a rolled loop, to keep the code small.
template <int kColumns>
class Kept {
 public:
  static_assert(kColumns <= 64);

  /// `keeps(half, column)` decides an element.
  template <class Keeps>
  __device__ __forceinline__ explicit Kept(Keeps keeps) {
#pragma unroll 1
    for (int i = 0; i < kColumns / 2; ++i) {
      bits_ |= uint32_t{keeps(i / 2 % 2, i / 4 * 8 + i % 2 + fragment_column())} << i;
    }
  }

  __device__ __forceinline__ float factor(int half, int column) const {
    return (bits_ >> (column / 8 * 4 + half * 2 + column % 2) & 1) != 0 ? 1 : 0;
  }

 private:
  uint32_t bits_ = 0;
};

}  // namespace attn::kernels
