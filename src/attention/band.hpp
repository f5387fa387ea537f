#pragma once

#include "core/tensor.hpp"

namespace attn {

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  ATTN_HD bool contains(int64_t i) const { return begin <= i && i < end; }
  ATTN_HD int64_t size() const { return greater<int64_t>(end - begin, 0); }
  ATTN_HD Range within(int64_t length) const {
    return {lesser(greater<int64_t>(begin, 0), length), lesser(greater<int64_t>(end, 0), length)};
  }
};

/// Row i sees key j when i + diagonal - left <= j <= i + diagonal + right.
struct Band {
  static constexpr int64_t kUnbounded = int64_t{1} << 48;

  int64_t q_len, kv_len, diagonal, left, right;

  /// The keys that any of these rows sees.
  ATTN_HD Range keys_of(Range rows) const {
    return Range{rows.begin + diagonal - left, rows.end + diagonal + right}.within(kv_len);
  }
  /// The rows that see any of these keys.
  ATTN_HD Range rows_of(Range keys) const {
    return Range{keys.begin - diagonal - right, keys.end - diagonal + left}.within(q_len);
  }
};

/// The band of a sequence of any lengths.
struct BandRule {
  int64_t left = Band::kUnbounded;
  int64_t right = Band::kUnbounded;
  std::optional<int64_t> diagonal;  ///< Without one, the last row's diagonal is the last key.

  ATTN_HD Band of(int64_t q_len, int64_t kv_len) const {
    return {q_len, kv_len, diagonal ? *diagonal : kv_len - q_len, left, right};
  }
};

}  // namespace attn
