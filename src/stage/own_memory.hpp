#pragma once

#include <map>
#include <mutex>

#include "stage/region.hpp"

namespace attn {

/// The memory that a kernel allocates through the host, guarded and poisoned as our own tensors are.
/// Any thread may call, and an allocation may outlive its call.
class OwnMemory {
 public:
  explicit OwnMemory(Device& device) : device_(device) {}

  /// Applies to the allocations that follow.
  void configure(Guard guard, uint8_t poison);
  void* allocate(int64_t bytes, int64_t alignment);
  void release(void* data);

  struct Overrun {
    int64_t allocated = 0;
    StrayWrite write;
  };
  /// Checks the margins of all allocations since the last time. The device must be idle.
  std::optional<Overrun> settle();

 private:
  struct Allocation {
    Region region;
    int64_t bytes = 0;
    bool checked = false;
  };
  void check(Allocation& allocation);
  void recycle();

  Device& device_;
  std::mutex mutex_;
  Guard guard_ = Guard::none;
  uint8_t poison_ = 0;
  std::map<void*, Allocation> live_;
  std::vector<Allocation> released_;  ///< Queued work may still use these.
  std::vector<Region> spare_;
  std::optional<Overrun> overrun_;
};

}  // namespace attn
