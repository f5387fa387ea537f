// Hopper's asynchronous units: TMA loads and warpgroup matrix products.
#pragma once

#include "kernels/common/mbarrier.cuh"
#include "kernels/hopper/params.hpp"

namespace attn::kernels::hopper {

/// A tile in shared memory is a row of panels, each (kTile, kPanelColumns) and swizzled by TMA.
inline constexpr int kRowBytes = kPanelColumns * 2;
inline constexpr int kPanelBytes = kTile * kRowBytes;
/// The swizzle repeats every 8 rows, and a panel must be aligned to that.
inline constexpr int kSwizzleBytes = 8 * kRowBytes;

/// A warpgroup's threads, and the rows of its products.
inline constexpr int kGroupThreads = 128;
inline constexpr int kGroupRows = 64;

/// A warpgroup's rows of P for one tile of keys, as operands of 16 keys each.
using Weights = uint32_t[kTile / 16][4];

/// Starts to load kTile rows, with zeros past the tensor's end. They complete one phase of `full`.
template <int kColumns>
__device__ void load_tile(uint32_t target, const CUtensorMap& map, int batch, int head, int row,
                          Barrier full) {
  full.arrive_and_expect(kTile * kColumns * 2);
#pragma unroll
  for (int panel = 0; panel < kColumns / kPanelColumns; ++panel) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(target + panel * kPanelBytes),
        "l"(&map), "r"(panel * kPanelColumns), "r"(row), "r"(head), "r"(batch), "r"(full.address)
        : "memory");
  }
}

/// Describes a matrix within one panel: its address, the distance between groups of 8 rows, and the swizzle.
__device__ inline uint64_t descriptor(uint32_t address) {
  constexpr uint64_t kGroups = kSwizzleBytes / 16;
  return (address & 0x3ffff) / 16 | kGroups << 16 | kGroups << 32 | uint64_t{1} << 62;
}

/// Shows this thread's writes to shared memory to TMA and wgmma.
__device__ inline void publish_writes() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until at most kPending committed groups still run.
template <int kPending>
__device__ void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving uses of an accumulator across the fence or wait beside this call.
template <int kColumns>
__device__ __forceinline__ void pin(Fragment<kColumns>& fragment) {
  fragment.for_each([](float& value, int, int) { asm volatile("" : "+f"(value)::"memory"); });
}

#define ATTN_4(c, i) "+f"((c)[i][0]), "+f"((c)[i][1]), "+f"((c)[i][2]), "+f"((c)[i][3])
#define ATTN_16(c, i) ATTN_4(c, i), ATTN_4(c, (i) + 1), ATTN_4(c, (i) + 2), ATTN_4(c, (i) + 3)
#define ATTN_32(c, i) ATTN_16(c, i), ATTN_16(c, (i) + 4)
#define ATTN_FIRST_32                                                      \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define ATTN_NEXT_32                                                                 \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

/// One wgmma on elements of type T. `operands` is the text after the types; its constraints follow.
#define ATTN_WGMMA(shape, operands, ...)                                                          \
  if constexpr (kIsHalf<T>) {                                                                     \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " operands : __VA_ARGS__);   \
  } else {                                                                                        \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 " operands : __VA_ARGS__); \
  }

/// c (64 x 128) = a (64 x 16) times b (128 x 16) transposed, plus c if `adds`.
template <class T>
__device__ __forceinline__ void multiply_transposed(Fragment<128>& c, uint64_t a, uint64_t b, bool adds) {
  if (adds) {
    ATTN_WGMMA("m64n128k16", "{" ATTN_FIRST_32 ", " ATTN_NEXT_32 "}, %64, %65, 1, 1, 1, 0, 0;",
               ATTN_32(c.values, 0), ATTN_32(c.values, 8) : "l"(a), "l"(b))
  } else {
    ATTN_WGMMA("m64n128k16", "{" ATTN_FIRST_32 ", " ATTN_NEXT_32 "}, %64, %65, 0, 1, 1, 0, 0;",
               ATTN_32(c.values, 0), ATTN_32(c.values, 8) : "l"(a), "l"(b))
  }
}

/// One panel of c (64 x 64) += a (64 x 16, in registers) times b (16 x 64).
template <class T, int kColumns>
__device__ __forceinline__ void multiply_add(Fragment<kColumns>& c, int panel, const uint32_t (&a)[4],
                                             uint64_t b) {
  ATTN_WGMMA("m64n64k16", "{" ATTN_FIRST_32 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;",
             ATTN_32(c.values, 8 * panel) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
}

/// The same with a in shared memory.
template <class T, int kColumns>
__device__ __forceinline__ void multiply_add(Fragment<kColumns>& c, int panel, uint64_t a, uint64_t b) {
  ATTN_WGMMA("m64n64k16", "{" ATTN_FIRST_32 "}, %32, %33, 1, 1, 1, 0, 1;",
             ATTN_32(c.values, 8 * panel) : "l"(a), "l"(b))
}

#undef ATTN_WGMMA
#undef ATTN_NEXT_32
#undef ATTN_FIRST_32
#undef ATTN_32
#undef ATTN_16
#undef ATTN_4

}  // namespace attn::kernels::hopper
