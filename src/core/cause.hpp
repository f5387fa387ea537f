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

  // Other mathematics, or other memory.
  no_key,
  causal_off_by_one,
  window_off_by_one,
  window_ignored,
  lost_diagonal,
  lost_key,
  skipped_tile,
  dropped_tail,
  padding_attended,
  seqused_ignored,
  levelled_logits,
  finite_mask,
  head_mapping,
  group_not_summed,
  scale_ignored,
  softcap_ignored,
  sinks_ignored,
  alibi_ignored,
  alibi_sign,
  alibi_lse,
  descale_ignored,
  descale_shared,
  bias_ignored,
  bias_scaled,
  bias_shared,
  bias_transposed,
  strides_ignored,
  page_truncated,
  pages_in_order,
  constant_factor,

  // The right mathematics in less precise arithmetic.
  scale_rounded,
  scaled_in_16_bits,
  tf32,
  inputs_in_16_bits,
  truncation,
  scores_in_16_bits,
  dp_in_16_bits,
  sums_in_16_bits,
};

enum class CauseKind { convention, fault, shortcut };

CauseKind kind_of(Cause cause);
inline bool is_shortcut(Cause cause) { return kind_of(cause) == CauseKind::shortcut; }
/// Part of a finding's id, and stored in case files, so it never changes.
std::string_view name_of(Cause cause);
std::optional<Cause> parse_cause(std::string_view name);

}  // namespace attn
