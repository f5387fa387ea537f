#include "stage/region.hpp"

#include <algorithm>

namespace attn {
namespace {

constexpr int64_t kPiece = 2 << 20;      // A multiple of every device's page size.
constexpr int64_t kLeadIn = 256 << 10;   // Mapped before and after an unguarded storage.
constexpr int64_t kUnmapped = 64 << 20;  // On each side.
constexpr int64_t kWorthFreeing = 32 << 20;

/// An offset that wraps at 32 bits lands up to 2^31 elements below a storage, and must find nothing there.
int64_t unmapped_below(int64_t span) {
  return span >= int64_t{1} << 31 ? (int64_t{8} << 30) + kPiece : kUnmapped;
}

}  // namespace

std::byte* Region::place(Device& device, const Extent& extent) {
  set_read_only(false);
  if (extent.blocks > 1) {
    place_sparsely(device, extent);
    return storage_.data();
  }
  const int64_t span = extent.span();
  const int64_t needed = round_up(span + extent.misalignment + 2 * kLeadIn, kPiece);
  if (mapped_ < needed || mapped_ > needed + kWorthFreeing) {
    release();
    range_ = device.reserve(unmapped_below(needed) + needed + kUnmapped);
    range_->map(unmapped_below(needed), needed);
    mapped_ = needed;
  }
  int64_t begin = kLeadIn + extent.misalignment;
  if (extent.guard == Guard::start) begin = 0;
  if (extent.guard == Guard::end) begin = (mapped_ - span) / extent.alignment * extent.alignment;
  std::byte* const first = range_->base() + unmapped_below(mapped_);
  const int64_t margin = std::min(extent.margin, kLeadIn);
  storage_ = {first + begin, static_cast<size_t>(span)};
  pieces_ = {
      {first + std::max<int64_t>(begin - margin, 0), first + std::min(begin + span + margin, mapped_)}};
  return storage_.data();
}

void Region::place_sparsely(Device& device, const Extent& extent) {
  constexpr int64_t kMargin = 4096;
  release();
  const int64_t page = device.page_size();
  const int64_t begin = unmapped_below(extent.span()) + kMargin + extent.misalignment;
  range_ = device.reserve(round_up(begin + extent.span(), kPiece) + kUnmapped);
  storage_ = {range_->base() + begin, static_cast<size_t>(extent.span())};
  for (int64_t block = 0; block < extent.blocks; ++block) {
    const int64_t low = begin + block * extent.step - kMargin;
    const int64_t high = low + extent.block_bytes + 2 * kMargin;
    range_->map(low / page * page, round_up(high, page) - low / page * page);
    sparse_ += round_up(high, page) - low / page * page;
    pieces_.emplace_back(range_->base() + low, range_->base() + high);
  }
}

void Region::release() { *this = {}; }

void Region::fill(Device& device, uint8_t byte) {
  for (const auto piece : pieces_) device.fill(piece, byte);
  filled_with_ = byte;
}

std::vector<std::optional<StrayWrite>> Region::find_stray_writes(Device& device,
                                                                 std::span<const Region* const> regions) {
  std::vector<FilledBytes> margins;
  for (const Region* region : regions) {
    const auto& pieces = region->pieces_;
    const std::span<std::byte> storage = region->storage_;
    margins.push_back(
        {{storage.end(), pieces.empty() ? storage.end() : pieces.back().end()}, region->filled_with_});
    margins.push_back(
        {{pieces.empty() ? storage.begin() : pieces.front().begin(), storage.begin()}, region->filled_with_});
  }
  const std::vector<ChangedBytes> changed = device.find_changed_in(margins);
  std::vector<std::optional<StrayWrite>> writes(regions.size());
  for (size_t i = 0; i < regions.size(); ++i) {
    const ChangedBytes& after = changed[2 * i];
    const ChangedBytes& before = changed[2 * i + 1];
    if (before.count > 0) writes[i] = {before.count, before.last - std::ssize(margins[2 * i + 1].bytes)};
    if (after.count > 0) writes[i] = {after.count, after.first + 1};
  }
  return writes;
}

int64_t Region::count_changed(Device& device) const {
  int64_t count = 0;
  for (const auto piece : pieces_) count += device.find_changed(piece, filled_with_).count;
  return count;
}

void Region::set_read_only(bool read_only) {
  if (range_ && read_only != read_only_) range_->set_read_only(read_only);
  read_only_ = read_only;
}

}  // namespace attn
