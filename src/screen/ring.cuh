#pragma once

// Streams tiles through shared memory. No warp is set aside to load them, since the sums need all registers:
// the last warp to leave a buffer starts to refill it.

#include "screen/fragment.cuh"

namespace attn::screening {

inline constexpr int kMostBuffers = 4;

struct RingState {
  uint64_t full[kMostBuffers];
  uint32_t departures[kMostBuffers];
};

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Step i takes tile i of each of kTiles arrays, and with `kHasFacts` the facts of those queries.
template <class Cores, int kTileBytes, int kTiles, bool kHasFacts>
class Ring {
 public:
  static constexpr int kFactsBytes = kHasFacts ? kTile * sizeof(QueryFacts) : 0;
  static constexpr int kBufferBytes = kTiles * kTileBytes + kFactsBytes;

  struct Sources {
    const std::byte* tiles[kTiles];
    const QueryFacts* facts;
  };
  /// Where a step lies.
  struct Place {
    int step = 0, buffer = 0, phase = 0;
  };

  /// The whole block makes it, when no warp uses the memory any more.
  __device__ Ring(RingState& state, uint32_t memory, int bytes, const Sources& sources, int first, int steps)
      : state_(state),
        memory_(memory),
        buffers_(min(bytes / kBufferBytes, kMostBuffers)),
        sources_(sources),
        first_(first),
        steps_(steps) {
    const int warp = static_cast<int>(threadIdx.x) / 32;
    if (warp < buffers_) fill(warp, warp);
  }

  __device__ Place after(const Place& place) const {
    const bool wraps = place.buffer + 1 == buffers_;
    return {place.step + 1, wraps ? 0 : place.buffer + 1, place.phase ^ (wraps ? 1 : 0)};
  }
  __device__ uint32_t tile(const Place& place, int which) const {
    return memory_ + place.buffer * kBufferBytes + which * kTileBytes;
  }
  __device__ const QueryFacts* facts(const Place& place) const {
    return static_cast<const QueryFacts*>(__cvta_shared_to_generic(tile(place, kTiles)));
  }

  template <bool kMayTrap = true>
  __device__ void await(const Place& place) const {
    await_phase<kMayTrap>(shared_address(&state_.full[place.buffer]), place.phase);
  }
  /// Once all of the warp's reads have ended.
  __device__ void leave(const Place& place) const {
    const uint32_t last = blockDim.x / 32 - 1;
    uint32_t before = 0;
    __syncwarp();
    if (lane() == 0) before = atomicAdd(&state_.departures[place.buffer], 1);
    if ((__shfl_sync(~0U, before, 0) & last) == last) fill(place.step + buffers_, place.buffer);
  }

 private:
  __device__ void fill(int step, int buffer) const {
    if (step >= steps_) return;
    const uint32_t barrier = shared_address(&state_.full[buffer]);
    const uint32_t to = memory_ + buffer * kBufferBytes;
    const int64_t number = first_ + step;
    Cores::begin_loads(barrier, kBufferBytes);
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
      Cores::load(to + i * kTileBytes, sources_.tiles[i] + number * kTileBytes, kTileBytes, barrier);
    if constexpr (kHasFacts)
      Cores::load(to + kTiles * kTileBytes, sources_.facts + number * kTile, kFactsBytes, barrier);
    Cores::end_loads(barrier);
  }

  RingState& state_;
  uint32_t memory_;
  int buffers_;
  Sources sources_;
  int first_, steps_;
};

}  // namespace attn::screening
