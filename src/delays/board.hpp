#pragma once

// The table in device memory through which the host tells patched code whom to hold up, and learns which
// sites were reached.

#include <cstdint>

#include "trial/hold_point.hpp"

namespace attn::delays {

struct Slot {
  unsigned long long key;  ///< 0 while the slot is free. The type is that of atomicCAS.
  uint32_t seen_warps;
  uint32_t visits;
  uint32_t held_warps;
  uint32_t held_blocks;
  uint32_t nanoseconds;
};

/// Open addressing. A site that finds no slot within kMostProbes is left alone.
inline constexpr uint32_t kSlots = 4096;
inline constexpr uint32_t kMostProbes = 32;

/// A cp.async whose data are held back.
struct LateCopy {
  uint32_t target;
  uint32_t words;
  uint32_t age;  ///< The commits since it was issued.
  std::array<uint32_t, 4> before;
  std::array<uint32_t, 4> after;
};

/// One thread's. Copies that find it full, or taken by a thread of another block, land when they will.
struct LateCopies {
  unsigned long long owner;  ///< 0 while it is free.
  uint32_t count;
  std::array<LateCopy, 32> copies;
};
inline constexpr uint32_t kMostThreads = 1024;
inline constexpr uint32_t kLateBlocks = 8;

struct Board {
  LateCopies* late;  ///< For each thread of kLateBlocks blocks. Null if no copy is to be held back.
  std::array<Slot, kSlots> slots;
};

/// Instructions lie 16 bytes apart, which leaves an address four bits for the point.
inline constexpr uint64_t kPointBits = 15;
static_assert(kHoldPoints.size() <= kPointBits + 1);

constexpr uint64_t key_of(uint64_t address, HoldPoint point) {
  return address | static_cast<uint64_t>(point);
}
constexpr uint32_t slot_for(uint64_t key, uint32_t probe) {
  return (static_cast<uint32_t>(key * 0x9e3779b97f4a7c15U >> 40) + probe) % kSlots;
}

}  // namespace attn::delays
