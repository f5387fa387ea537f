#pragma once

#include "device/device.hpp"
#include "trial/trial.hpp"

namespace attn {

/// The memory that a storage needs: `blocks` runs of `block_bytes`, `step` bytes apart.
struct Extent {
  int64_t block_bytes = 0;
  int64_t blocks = 1;
  int64_t step = 0;
  int64_t margin = 0;        ///< Bytes to poison on each side.
  int64_t misalignment = 0;  ///< Of the first byte, from a multiple of 4,096.
  Guard guard = Guard::none;
  int64_t alignment = 16;  ///< What a guard must leave the first byte with.

  int64_t span() const { return (blocks - 1) * step + block_bytes; }
};

/// Bytes that changed outside a storage.
struct StrayWrite {
  int64_t bytes = 0;
  int64_t distance = 0;  ///< Of the nearest: 1 is the byte next to the storage. Negative is before its start.
};

/// Mapped memory with unmapped addresses on both sides. It is kept from one use to the next, so that storages
/// of one size get one address, and so that most trials map nothing.
class Region {
 public:
  /// Returns the storage's first byte. No queued work may use the memory of the last call.
  std::byte* place(Device& device, const Extent& extent);
  void release();

  /// Fills the storage and its margins.
  void fill(Device& device, uint8_t byte);
  /// Looks at the margins of each.
  static std::vector<std::optional<StrayWrite>> find_stray_writes(Device& device,
                                                                  std::span<const Region* const> regions);
  /// Looks at the storage too, for a caller that has filled its elements again.
  int64_t count_changed(Device& device) const;
  void set_read_only(bool read_only);
  int64_t mapped_bytes() const { return mapped_; }
  std::span<std::byte> storage() const { return storage_; }
  /// The memory that it takes, however it is placed.
  int64_t footprint() const { return mapped_ + sparse_; }

 private:
  void place_sparsely(Device& device, const Extent& extent);

  std::unique_ptr<AddressRange> range_;
  int64_t mapped_ = 0;  ///< 0 unless one reusable run of pages is mapped.
  int64_t sparse_ = 0;  ///< Mapped for separate blocks.
  std::span<std::byte> storage_;
  std::vector<std::span<std::byte>> pieces_;  ///< The blocks with their margins.
  uint8_t filled_with_ = 0;
  bool read_only_ = false;
};

}  // namespace attn
