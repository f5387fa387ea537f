// Lets a cp.async land as late as PTX allows. A warp that sleeps only gives its copies more time, so a wait
// that is too short needs this instead: at the commit the target gets its old contents back, and the new ones
// come with the wait that covers them.
#pragma once

#include "delays/board.hpp"
#include "delays/thread.cuh"

namespace attn::delays {

__device__ __forceinline__ uint32_t read_shared(uint32_t address) {
  uint32_t word = 0;
  asm volatile("ld.volatile.shared.u32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}
__device__ __forceinline__ void write_shared(uint32_t address, uint32_t word) {
  asm volatile("st.volatile.shared.u32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

/// This thread's list, if it has one or `claims` a free one.
__device__ __forceinline__ LateCopies* late_copies(void* board, bool claims) {
  LateCopies* all = board != nullptr ? static_cast<Board*>(board)->late : nullptr;
  if (all == nullptr) return nullptr;
  uint64_t launch = 0;
  asm("mov.u64 %0, %%gridid;" : "=l"(launch));
  const uint64_t self = (launch + 1) << 32 | block_number();
  LateCopies* own = all + block_number() % kLateBlocks * kMostThreads + thread_number();
  if (*static_cast<volatile unsigned long long*>(&own->owner) == self) return own;
  if (!claims || atomicCAS(&own->owner, 0, self) != 0) return nullptr;
  own->count = 0;
  return own;
}

/// Just before the copy is issued.
__device__ __forceinline__ void note_copy(void* board, uint32_t target, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  if (__clusterSizeInBlocks() > 1) return;  // There an offset alone is no address in shared memory.
#endif
  LateCopies* late = late_copies(board, true);
  if (late == nullptr || late->count == late->copies.size()) return;
  LateCopy& copy = late->copies[late->count++];
  copy = {.target = target, .words = bytes / 4};
#pragma unroll 1
  for (uint32_t i = 0; i < copy.words; ++i) copy.before[i] = read_shared(target + 4 * i);
}

__device__ __forceinline__ void take_back_copies(void* board) {
  LateCopies* late = late_copies(board, false);
  if (late == nullptr) return;
  // A patch may not wait for copies. A word that has not changed after this long is left to land by itself.
  if (late->count > 0 && late->copies[late->count - 1].age == 0) sleep_for(3000);
#pragma unroll 1
  for (uint32_t n = 0; n < late->count; ++n) {
    LateCopy& copy = late->copies[n];
    if (copy.age++ > 0) continue;
#pragma unroll 1
    for (uint32_t i = 0; i < copy.words; ++i) {
      copy.after[i] = read_shared(copy.target + 4 * i);
      if (copy.after[i] != copy.before[i]) write_shared(copy.target + 4 * i, copy.before[i]);
    }
  }
}

/// Lands the copies of at least this age. What was written to a target meanwhile stays.
__device__ __forceinline__ void land_copies(void* board, uint32_t age) {
  LateCopies* late = late_copies(board, false);
  if (late == nullptr) return;
  uint32_t left = 0;
#pragma unroll 1
  for (uint32_t n = 0; n < late->count; ++n) {
    const LateCopy& copy = late->copies[n];
    if (copy.age < age) {
      late->copies[left++] = copy;
      continue;
    }
#pragma unroll 1
    for (uint32_t i = 0; i < copy.words && copy.age > 0; ++i) {
      const bool is_held_back =
          copy.after[i] != copy.before[i] && read_shared(copy.target + 4 * i) == copy.before[i];
      if (is_held_back) write_shared(copy.target + 4 * i, copy.after[i]);
    }
  }
  late->count = left;
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async;" ::: "memory");  // wgmma must see these stores, as it sees a copy's.
#endif
  if (left > 0) return;
  __threadfence();
  atomicExch(&late->owner, 0);
}

}  // namespace attn::delays
