#pragma once

#include <cstdint>

namespace attn::delays {

__device__ __forceinline__ uint32_t thread_number() {
  return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
}
__device__ __forceinline__ uint32_t block_number() {
  return blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
}

__device__ __forceinline__ uint64_t now() {
  uint64_t nanoseconds = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

__device__ __forceinline__ void sleep_for(uint32_t nanoseconds) {
  for (const uint64_t end = now() + nanoseconds; now() < end;) __nanosleep(500);
}

}  // namespace attn::delays
