#pragma once

#include "kernels/common/fragments.cuh"

namespace attn::kernels {

/// An mbarrier in shared memory.
struct Barrier {
  uint32_t address;

  __device__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  __device__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  __device__ void arrive_and_expect(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  /// Waits until the barrier has completed phase number `phase`.
  __device__ __forceinline__ void wait(int phase) const {
    while (!passed(phase)) {
    }
  }

  /// The same, but ends the whole launch after 10 s, so as not to hang the GPU.
  __device__ __forceinline__ void wait_or_trap(int phase) const {
    for (const uint64_t limit = nanoseconds() + 10'000'000'000; !passed(phase);) {
      if (nanoseconds() > limit) __trap();
    }
  }

  __device__ __forceinline__ bool passed(int phase) const {
    uint32_t done;
#if __CUDA_ARCH__ >= 900
#define ATTN_LOOK "try_wait"
#else
#define ATTN_LOOK "test_wait"
#endif
    asm volatile("{ .reg .pred p; mbarrier." ATTN_LOOK
                 ".parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(address), "r"(phase & 1)
                 : "memory");
#undef ATTN_LOOK
    return done != 0;
  }
};

}  // namespace attn::kernels
