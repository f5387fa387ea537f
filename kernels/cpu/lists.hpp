#pragma once

// The index lists of a call, without their padding.

#include <vector>

#include "kernels/cpu/defects.hpp"

namespace attn::kernels::cpu {

/// The slots of each sequence, in the order of their lanes. Empty for a call without such lists.
std::vector<std::vector<int32_t>> listed_slots(Defect defect, const AttnCall& call);

/// Which blocks of keys each list names.
class ListedBlocks {
 public:
  ListedBlocks(Defect defect, const AttnCall& call);
  /// One flag for each block.
  const uint8_t* of(int64_t sequence, int64_t head, int64_t row) const;

 private:
  const AttnCall& call_;
  bool by_first_head_;
  int64_t blocks_ = 0;
  std::vector<uint8_t> named_;  ///< (list, block)
};

}  // namespace attn::kernels::cpu
