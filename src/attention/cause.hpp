#pragma once

#include <optional>
#include <string_view>

namespace attn {

/// What a wrong result was found to be instead. docs/diagnosis.md describes each.
enum class Cause {
  // Another convention, which a flag accepts.
  causal,
  not_causal,
  other_alignment,
  swapped_layout,
  lse_base,
  wrong_scale,
  head_mapping,
  inverted_mask,

  // Other mathematics, or other memory.
  no_key,
  causal_off_by_one,
  window_off_by_one,
  lost_diagonal,
  lost_key,
  skipped_tile,
  dropped_tail,
  padding_attended,
  seqused_ignored,
  levelled_logits,
  finite_mask,
  group_not_summed,
  scale_ignored,
  dropout_ignored,
  descale_ignored,
  descale_shared,
  descale_twice,
  descales_swapped,
  descale_misplaced,
  nibbles_swapped,
  list_count_ignored,
  padding_ends_list,
  score_mod_scaled,
  bias_scaled,
  bias_shared,
  bias_transposed,
  strides_ignored,
  page_truncated,
  pages_in_order,
  earlier_result,
  inputs_in_8_bits,

  // The right values of one result, scaled, moved or lost.
  constant_factor,
  head_factor,
  zeroed_columns,
  zeroed_rows,
  moved_columns,
  moved_rows,
  shuffled_tiles,
  other_head,

  // The right mathematics in less precise arithmetic.
  scale_rounded,
  scaled_in_16_bits,
  tf32,
  inputs_in_16_bits,
  truncation,
  scores_in_16_bits,
  dp_in_16_bits,
  sums_in_16_bits,

  first_misreading,  ///< From here on, the faults that the options list as their own.
};

enum class CauseKind { convention, fault, pattern, shortcut };

CauseKind kind_of(Cause cause);
inline bool is_shortcut(Cause cause) { return kind_of(cause) == CauseKind::shortcut; }
inline bool is_factor(Cause cause) { return cause == Cause::constant_factor || cause == Cause::head_factor; }
/// Part of a finding's id, and stored in case files, so it never changes.
std::string_view name_of(Cause cause);
std::optional<Cause> parse_cause(std::string_view name);

}  // namespace attn
