// The functions that patched instructions call. Each has the parameters that the Sanitizer API gives for its
// kind of instruction, and returns 0 to let the warp go on.
#include "delays/late_copies.cuh"

namespace attn::delays {
namespace {

__device__ __forceinline__ Slot* find_or_claim(Board& board, uint64_t key) {
#pragma unroll 1
  for (uint32_t probe = 0; probe < kMostProbes; ++probe) {
    Slot* slot = &board.slots[slot_for(key, probe)];
    // A cached 0 may be out of date, but a key never changes.
    const uint64_t found = slot->key != 0 ? slot->key : atomicCAS(&slot->key, 0, key);
    if (found == 0 || found == key) return slot;
  }
  return nullptr;
}

/// Notes the visit, and returns the site's slot if this warp is held there. `board` is null in a launch that
/// is left alone.
__device__ __forceinline__ const Slot* hold_at(void* board, uint64_t address, HoldPoint point) {
  Slot* slot =
      board != nullptr ? find_or_claim(*static_cast<Board*>(board), key_of(address, point)) : nullptr;
  if (slot == nullptr) return nullptr;
  const uint32_t warp = 1U << thread_number() / 32;
  if (const uint32_t lanes = __activemask(); (lanes & -lanes) == 1U << thread_number() % 32) {
    atomicOr(&slot->seen_warps, warp);
    atomicAdd(&slot->visits, 1);
  }
  return (slot->held_warps & warp) != 0 && (slot->held_blocks >> block_number() % 32 & 1) != 0 ? slot
                                                                                               : nullptr;
}

__device__ __forceinline__ int visit(void* board, uint64_t address, HoldPoint point) {
  if (const Slot* slot = hold_at(board, address, point)) sleep_for(slot->nanoseconds);
  return 0;
}

}  // namespace

#define ATTN_PATCH(name, ...) \
  extern "C" __device__ __noinline__ int name(void* board, uint64_t address __VA_OPT__(, ) __VA_ARGS__)

ATTN_PATCH(attn_block_entry) { return visit(board, address, HoldPoint::block_entry); }
ATTN_PATCH(attn_barrier, uint32_t, uint32_t, uint32_t) { return visit(board, address, HoldPoint::barrier); }
ATTN_PATCH(attn_bulk_copy, uint64_t, uint32_t, uint32_t, uint32_t, uint32_t) {
  return visit(board, address, HoldPoint::bulk_copy);
}
ATTN_PATCH(attn_product_start, uint32_t) { return visit(board, address, HoldPoint::product_start); }
ATTN_PATCH(attn_product_wait, uint32_t, uint32_t) { return visit(board, address, HoldPoint::product_wait); }
ATTN_PATCH(attn_cluster_arrive) { return visit(board, address, HoldPoint::cluster_arrive); }
ATTN_PATCH(attn_cluster_wait) { return visit(board, address, HoldPoint::cluster_wait); }

ATTN_PATCH(attn_copy, void*, uint32_t target, uint32_t bytes) {
  visit(board, address, HoldPoint::copy);
  if (hold_at(board, address, HoldPoint::landing) != nullptr) note_copy(board, target, bytes);
  return 0;
}
ATTN_PATCH(attn_copy_commit) { return take_back_copies(board), 0; }
ATTN_PATCH(attn_copy_wait, uint32_t groups_left) {
  land_copies(board, groups_left == 0 ? 0 : groups_left + 1);  // A wait for all needs no commit.
  return visit(board, address, HoldPoint::copy_wait);
}
ATTN_PATCH(attn_block_exit) { return land_copies(board, 0), 0; }
ATTN_PATCH(attn_copy_arrive, uint32_t) { return land_copies(board, 0), 0; }

ATTN_PATCH(attn_mbarrier, void*, uint32_t action, uint32_t) {
  constexpr uint32_t kInit = 1;
  constexpr uint32_t kWait = 6;
  constexpr uint32_t kInvalidate = 7;
  if (action == kInit || action == kInvalidate) return 0;
  return visit(board, address, action == kWait ? HoldPoint::mbarrier_wait : HoldPoint::mbarrier_arrive);
}

/// A fence cannot be patched. What it orders can: the stores before it, and the atomic after.
ATTN_PATCH(attn_global_access, void*, uint32_t, uint32_t flags, const void*) {
  constexpr uint32_t kReads = 1;
  constexpr uint32_t kWrites = 2;
  if ((flags & kWrites) == 0) return 0;
  return visit(board, address, (flags & kReads) != 0 ? HoldPoint::atomic : HoldPoint::store);
}

}  // namespace attn::delays
