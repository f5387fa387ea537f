#include "kernels/cpu/lists.hpp"

#include <span>

#include "kernels/common/geometry.hpp"

namespace attn::kernels::cpu {
namespace {

std::span<const int32_t> lanes_of(const AttnTensor& lists, int64_t list, int64_t count) {
  return {Packing::table(&lists) + list * lists.size[3], static_cast<size_t>(count)};
}

}  // namespace

std::vector<std::vector<int32_t>> listed_slots(Defect defect, const AttnCall& call) {
  std::vector<std::vector<int32_t>> slots(call.slot_lists != nullptr ? call.batch : 0);
  for (int64_t list = 0; list < std::ssize(slots); ++list) {
    const int64_t count = defect == Defect::slot_count_ignored ? call.slot_lists->size[3]
                                                               : Packing::table(call.list_counts)[list];
    for (const int32_t slot : lanes_of(*call.slot_lists, list, count)) {
      if (slot >= 0) slots[list].push_back(slot);
      if (slot < 0 && defect == Defect::padding_ends_list) break;
    }
  }
  return slots;
}

ListedBlocks::ListedBlocks(Defect defect, const AttnCall& call)
    : call_(call), by_first_head_(defect == Defect::blocks_of_first_head) {
  if (call.block_lists == nullptr) return;
  const int64_t lists = call.batch * call.heads * call.block_lists->size[2];
  blocks_ = (call.kv_len + call.list_keys - 1) / call.list_keys;
  named_.resize(lists * blocks_);
  for (int64_t list = 0; list < lists; ++list) {
    for (const int32_t block : lanes_of(*call.block_lists, list, Packing::table(call.list_counts)[list])) {
      if (block >= 0) named_[list * blocks_ + block] = 1;
    }
  }
}

const uint8_t* ListedBlocks::of(int64_t sequence, int64_t head, int64_t row) const {
  const int64_t matrix = sequence * call_.heads + (by_first_head_ ? 0 : head);
  return named_.data() + (matrix * call_.block_lists->size[2] + row / call_.list_rows) * blocks_;
}

}  // namespace attn::kernels::cpu
