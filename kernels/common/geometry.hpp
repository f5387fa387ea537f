#pragma once

#include <algorithm>

#include "core/dtype.hpp"
#include "plugin/attn_check.h"

namespace attn::kernels {

template <class Int>
ATTN_HD constexpr Int tiles_of(Int count, int tile) {
  return (count + tile - 1) / tile;
}

template <class Int>
ATTN_HD constexpr Int padded(Int count, int tile) {
  return tiles_of(count, tile) * tile;
}

/// The rows of one sequence in a tensor.
struct Extent {
  int64_t batch, begin, length;
};

/// How the rows of the query tensors, or of the key tensors, divide into sequences.
struct Packing {
  const int32_t* offsets = nullptr;
  const int32_t* used = nullptr;
  int64_t longest = 0;

  static const int32_t* table(const AttnTensor* tensor) {
    return tensor != nullptr ? static_cast<const int32_t*>(tensor->data) : nullptr;
  }
  static Packing queries(const AttnCall& call) { return {table(call.cu_seqlens_q), nullptr, call.q_len}; }
  static Packing keys(const AttnCall& call) {
    return {table(call.cu_seqlens_k), table(call.seqused_k), call.kv_len};
  }

  ATTN_HD Extent extent(int64_t sequence) const {
    Extent extent{sequence, 0, longest};
    if (offsets != nullptr) extent = {0, offsets[sequence], offsets[sequence + 1] - offsets[sequence]};
    if (used != nullptr) extent.length = used[sequence];
    return extent;
  }

  /// Whether a row of a tensor belongs to one of the sequences.
  ATTN_HD bool owns(int64_t sequences, int64_t batch, int64_t row) const {
    if (offsets == nullptr) return row < extent(batch).length;
    if (sequences == 0 || row < offsets[0]) return false;
    int64_t low = 0;
    for (int64_t high = sequences; high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      (offsets[middle] <= row ? low : high) = middle;
    }
    return row - offsets[low] < extent(low).length;
  }
};

/// The mask rule of the shipped kernels: a row sees the keys from `left` before its diagonal to `right`
/// after.
struct Band {
  int64_t left, right;
  bool bottom_right;

  static Band of(const AttnCall& call) {
    const int64_t all = call.q_len + call.kv_len + (call.diagonal != nullptr ? std::abs(*call.diagonal) : 0);
    const auto reach = [all](int64_t window) { return window < 0 ? all : std::min(window, all); };
    return {reach(call.window_left), call.causal != 0 ? 0 : reach(call.window_right), call.bottom_right != 0};
  }

  /// The key on the diagonal of row 0.
  ATTN_HD int64_t diagonal(int64_t q_len, int64_t kv_len) const { return bottom_right ? kv_len - q_len : 0; }
};

}  // namespace attn::kernels
