#include "stage/own_memory.hpp"

#include <algorithm>
#include <utility>

namespace attn {
namespace {

constexpr size_t kMostReleased = 64;  // An autotuner allocates thousands of times in one call.
constexpr int64_t kLargestKept = 16 << 20;

}  // namespace

void OwnMemory::configure(Guard guard, uint8_t poison) {
  const std::scoped_lock lock(mutex_);
  guard_ = guard;
  poison_ = poison;
}

void* OwnMemory::allocate(int64_t bytes, int64_t alignment) {
  const std::scoped_lock lock(mutex_);
  if (released_.size() >= kMostReleased || (bytes > kLargestKept && !released_.empty())) {
    device_.synchronize();
    recycle();
  }
  Allocation allocation{.bytes = bytes};
  if (!spare_.empty()) {
    allocation.region = std::move(spare_.back());
    spare_.pop_back();
  }
  const Extent extent{.block_bytes = std::max<int64_t>(bytes, 1),
                      .margin = 4096,
                      .guard = guard_,
                      .alignment = std::max<int64_t>(alignment, 16)};
  void* data = allocation.region.place(device_, extent);
  allocation.region.fill(device_, poison_);
  // The kernel may first touch it on a stream of its own.
  device_.synchronize();
  live_.emplace(data, std::move(allocation));
  return data;
}

void OwnMemory::release(void* data) {
  const std::scoped_lock lock(mutex_);
  if (auto node = live_.extract(data)) released_.push_back(std::move(node.mapped()));
}

std::optional<OwnMemory::Overrun> OwnMemory::settle() {
  const std::scoped_lock lock(mutex_);
  for (auto& [data, allocation] : live_) {
    if (!allocation.checked) check(allocation);
  }
  recycle();
  return std::exchange(overrun_, std::nullopt);
}

void OwnMemory::check(Allocation& allocation) {
  const auto write = Region::find_stray_writes(device_, std::array<const Region*, 1>{&allocation.region})[0];
  if (write && !overrun_) overrun_ = {allocation.bytes, *write};
  allocation.checked = true;
}

void OwnMemory::recycle() {
  for (Allocation& allocation : released_) {
    if (!allocation.checked) check(allocation);
    if (allocation.region.mapped_bytes() <= kLargestKept) spare_.push_back(std::move(allocation.region));
  }
  released_.clear();
}

}  // namespace attn
