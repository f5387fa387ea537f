#pragma once

// Matrices in registers, whose layout mma.sync and wgmma share. A warp holds 16 rows. Of each 8 columns, a
// lane holds two adjacent ones in row lane / 4, and the same in the row 8 further on.

#include "screen/launches.cuh"

namespace attn::screening {

__device__ inline int lane() { return static_cast<int>(threadIdx.x) % 32; }
/// Tells the compiler that all lanes have the same value.
__device__ inline int uniform(int value) { return __shfl_sync(~0U, value, 0); }

template <int kColumns>
struct Fragment {
  static constexpr int kCount = kColumns / 2;
  float at[kCount];

  /// Which of the lane's two rows an element is in, and its column.
  __device__ static constexpr int half_of(int i) { return i / 2 % 2; }
  __device__ static int column_of(int i) { return i / 4 * 8 + i % 2 + lane() % 4 * 2; }

  /// Keeps the compiler from moving their uses across the fence or wait beside this call.
  __device__ __forceinline__ void pin() {
#pragma unroll
    for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(at[i])::"memory");
  }
};

/// The weights of one tile, as left factors. Word i holds elements 2i and 2i + 1 of their Fragment.
using Weights = uint32_t[kTile / 4];

/// Traps after some seconds, so that a fault of ours cannot hang the GPU. Beside a running wgmma it must not.
template <bool kMayTrap = true>
__device__ __forceinline__ void await_phase(uint32_t barrier, int phase) {
  for (uint32_t tries = 0;; ++tries) {
    uint32_t done = 0;
#if __CUDA_ARCH__ >= 900
#define ATTN_WAIT "mbarrier.try_wait.parity.shared.b64"
#else
#define ATTN_WAIT "mbarrier.test_wait.parity.shared.b64"
#endif
    asm volatile("{ .reg .pred p; " ATTN_WAIT " p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(barrier), "r"(phase)
                 : "memory");
#undef ATTN_WAIT
    if (done != 0) return;
    if (kMayTrap && tries == 1U << 24) __trap();
  }
}

}  // namespace attn::screening
