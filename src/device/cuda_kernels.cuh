#pragma once

#include "device/walk.hpp"

namespace attn::gpu {

inline constexpr int kThreads = 256;
inline constexpr int kWarps = kThreads / 32;

/// Leaves the merged state of the first kCount lanes in lane 0.
template <int kCount, class State>
__device__ void merge_lanes(State& state) {
  using Words = std::array<uint32_t, sizeof(State) / 4>;
#pragma unroll 1
  for (int distance = kCount / 2; distance > 0; distance /= 2) {
    auto words = bits_as<Words>(state);
#pragma unroll
    for (uint32_t& word : words) word = __shfl_down_sync(~0U, word, distance);
    state.merge(bits_as<State>(words));
  }
}

/// Neighbouring threads take neighbouring packets. Each block writes its state to `states`, in host memory,
/// which spares a second launch and a copy. `step` is the grid's size as a place.
template <bool kWhole, class Rule>
__device__ __forceinline__ void walk_block(const rules::Walk& walk, const Rule& rule,
                                           const rules::Place& step, typename Rule::State* states) {
  using State = typename Rule::State;
  State state;
  rules::traverse<kWhole, kWhole ? Rule::kDepth : 1>(walk, rule, state, blockIdx.x * kThreads + threadIdx.x,
                                                     walk.packets, gridDim.x * kThreads, step);
  if constexpr (!std::is_empty_v<State>) {
    using Raw = std::array<uint64_t, sizeof(State) / 8>;
    __shared__ Raw of_warp[kWarps];
    merge_lanes<32>(state);
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = bits_as<Raw>(state);
    __syncthreads();  // The first warp reads what the others wrote.
    if (threadIdx.x >= 32) return;
    state = bits_as<State>(of_warp[threadIdx.x % kWarps]);
    merge_lanes<kWarps>(state);
    __syncwarp();  // All lanes have read before lane 0 writes.
    if (threadIdx.x == 0) of_warp[0] = bits_as<Raw>(state);
    __syncwarp();  // A word for each lane makes one transfer to the host, not one for each word.
    static_assert(sizeof(State) / 8 <= 32);
    if (threadIdx.x < sizeof(State) / 8) {
      reinterpret_cast<uint64_t*>(states + blockIdx.x)[threadIdx.x] = of_warp[0][threadIdx.x];
    }
  }
}

template <bool kWhole, class Rule>
__global__ void __launch_bounds__(kThreads, 2)
    apply_rule(const __grid_constant__ rules::Walk walk, const __grid_constant__ Rule rule,
               const rules::Place step, typename Rule::State* states) {
  walk_block<kWhole>(walk, rule, step, states);
}

/// As many errands as a kernel's arguments have room for.
template <class Rule>
struct Errands {
  struct Item {
    rules::Errand<Rule> errand;
    rules::Place step;
  };
  static constexpr int kMost = 4000 / sizeof(Item);
  alignas(Item) std::byte items[kMost * sizeof(Item)];
};

/// A row of blocks for each errand.
template <class Rule>
__global__ void __launch_bounds__(kThreads, 2)
    apply_rules(const __grid_constant__ Errands<Rule> errands, typename Rule::State* states) {
  const auto& [errand, step] =
      reinterpret_cast<const typename Errands<Rule>::Item*>(errands.items)[blockIdx.y];
  if (errand.walk.whole)
    return walk_block<true>(errand.walk, errand.rule, step, states + blockIdx.y * gridDim.x);
  walk_block<false>(errand.walk, errand.rule, step, states + blockIdx.y * gridDim.x);
}

__device__ inline uint64_t nanoseconds() {
  uint64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

static __global__ void wait_for(uint64_t duration) {
  for (const uint64_t start = nanoseconds(); nanoseconds() - start < duration;) __nanosleep(500);
}

/// Reads and writes `memory` round and round until the time is up.
static __global__ void compete(uint4* memory, uint32_t count, uint64_t duration) {
  uint32_t at = (blockIdx.x * blockDim.x + threadIdx.x) % count;
  for (const uint64_t start = nanoseconds(); nanoseconds() - start < duration;) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint4 value = __ldcg(memory + at);
      ++value.x;
      __stcg(memory + at, value);
      at = (at + gridDim.x * blockDim.x) % count;
    }
  }
}

/// A block takes all of a processor's shared memory, so that no two share one.
static __global__ void fill_shared_memory(uint32_t word, int words) {
  extern __shared__ uint32_t shared_words[];
  volatile uint32_t* memory = shared_words;
  for (int i = threadIdx.x; i < words; i += blockDim.x) memory[i] = word;
}

}  // namespace attn::gpu
