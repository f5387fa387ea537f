#pragma once

#include "attention/option.hpp"

namespace attn {

/// The values that the user allows each parameter. An empty list leaves it free.
struct Pins {
  std::vector<Dims> shapes;  ///< (batch, heads, q_len, head_dim). Sizes that are not pinned follow it.
  std::vector<int64_t> kv_lens, heads, kv_heads, head_dims, v_dims;
  std::vector<int64_t> page_sizes;  ///< Of the calls that have pages.
  std::vector<DType> dtypes;
  std::vector<Setting> options;  ///< An option may have several.

  /// With the first of each list.
  ProblemFlags flags() const;
  std::vector<Setting> settings_of(const Option& option) const;
  bool allow(DType dtype) const;
  bool allow(const Problem& problem) const;
  /// Gives each pinned parameter one of its values, chosen by the seed.
  void apply_to(Problem& problem, uint64_t seed) const;
  /// Pins with one value in each list, which between them have every value.
  std::vector<Pins> one_value_each() const;
  /// Whether any size or dtype is pinned.
  bool has_sizes() const;
};

}  // namespace attn
