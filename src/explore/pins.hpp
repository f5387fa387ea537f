#pragma once

#include "core/problem.hpp"

namespace attn {

/// The values that the user allows each parameter. An empty list leaves it free.
struct Pins {
  std::vector<Dims> shapes;  ///< (batch, heads, q_len, head_dim). Sizes that are not pinned follow it.
  std::vector<int64_t> kv_lens, kv_heads, head_dims, v_dims;
  std::vector<DType> dtypes;
  std::vector<std::array<int64_t, 2>> windows;
  std::vector<double> scales, softcaps, dropouts;
  std::optional<bool> causal, backward, lse_base_2, kv_head_modulo, mask_inverted;
  std::optional<Align> align;

  /// With the first of each list.
  ProblemFlags flags() const;
  bool allow(const Problem& problem) const;
  /// Gives each pinned parameter one of its values, chosen by the seed.
  void apply_to(Problem& problem, uint64_t seed) const;
  /// Pins with one value in each list, which between them have every value.
  std::vector<Pins> one_value_each() const;
  /// Whether any size or dtype is pinned.
  bool has_sizes() const;
};

}  // namespace attn
