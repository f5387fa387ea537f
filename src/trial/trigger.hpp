#pragma once

// What a failure needs. Triage finds it out, and the report puts it into words.

#include <optional>
#include <vector>

#include "attention/problem.hpp"

namespace attn {

/// Something that sets a trial apart from a plain one. When a failure needs several, the first names it.
enum class Trait {
  // How the kernel is called, which should make no difference to the results.
  large_tensor,
  earlier_call,
  earlier_steps,
  same_objects,
  interleaved,
  side_stream,
  far_offset,
  unmapped_gaps,
  guard_after,
  guard_before,
  own_memory_guard,
  read_only,
  poisoned_slots,
  poisoned_workspace,
  poisoned_shared_memory,
  poisoned_allocations,
  poisoned_outputs,
  poisoned_surroundings,
  unaligned_address,
  unaligned_pitch,
  broadcast,
  column_major,
  other_strides,
  // Sizes that are costly, and so go early.
  heads_past_grid,
  large_grid,
  many_entries,
  long_queries,
  long_keys,
  large_group,
  many_heads,
  // Values.
  huge_logits,
  logit_values,
  value_values,
  nan_input,
  edits,
  // Autograd.
  inference_mode,
  no_grad,
  frozen_inputs,
  backward,
  // One for each of kOptions, the last first; and then kinds of their values.
  first_option,
  empty = first_option + static_cast<int>(kOptions.size()),
  spare_rows,
  high_pages,
  paged,
  ragged,
  wide_bias,
  masked_positions,
  masked_rows,
  shared_bias,
  negative_scale,
  zero_scale,
  wide_window,
  grouped_heads,
  v_dim,
  // Sizes that any case has.
  more_queries,
  uneven_lengths,
  partial_keys,
  partial_queries,
  head_size,
  dtype,
};

constexpr Trait trait_of(const Option& option) {
  const auto place = std::ranges::find(kOptions, &option) - kOptions.begin();
  return static_cast<Trait>(static_cast<int>(Trait::empty) - 1 - place);
}
/// Null for another trait.
constexpr const Option* option_of(Trait trait) {
  const bool is_option = trait >= Trait::first_option && trait < Trait::empty;
  return is_option ? kOptions.at(static_cast<int>(Trait::empty) - 1 - static_cast<int>(trait)) : nullptr;
}

enum class Dimension { batch, kv_heads, group, length, q_len, kv_len, head_dim, window };

/// What shrinking learned of one size.
struct Bound {
  enum class Kind { above, no_multiple_of, at_most };
  Dimension dimension;
  Kind kind;
  int64_t value;
};

struct Need {
  Trait trait;
  std::vector<Role> tensors;  ///< For a trait that each tensor has on its own.
};

struct Trigger {
  std::vector<Need> needs;
  std::vector<Bound> bounds;
  std::optional<Need> blamed;  ///< The trait of the call that names the fault.
  /// The failure was seen both with and without each of these.
  std::vector<Trait> irrelevant;
  std::vector<Dimension> irrelevant_sizes;
  /// What the traits `dtype` and `head_size` were compared with.
  DType plain_dtype = DType::bf16;
  int64_t plain_head_dim = 64;
};

}  // namespace attn
