#include "attention/cause.hpp"

#include <algorithm>

#include "attention/option.hpp"

namespace attn {
namespace {

using enum CauseKind;

struct Row {
  Cause cause;
  std::string_view name;
  CauseKind kind;
};

constexpr Row kCauses[] = {
    {Cause::causal, "causal", convention},
    {Cause::not_causal, "not-causal", convention},
    {Cause::other_alignment, "other-alignment", convention},
    {Cause::swapped_layout, "swapped-layout", convention},
    {Cause::lse_base, "lse-base", convention},
    {Cause::wrong_scale, "wrong-scale", convention},
    {Cause::head_mapping, "head-mapping", convention},
    {Cause::inverted_mask, "inverted-mask", convention},
    {Cause::no_key, "no-key", fault},
    {Cause::causal_off_by_one, "causal-off-by-one", fault},
    {Cause::window_off_by_one, "window-off-by-one", fault},
    {Cause::lost_diagonal, "lost-diagonal", fault},
    {Cause::lost_key, "lost-key", fault},
    {Cause::skipped_tile, "skipped-tile", fault},
    {Cause::dropped_tail, "dropped-tail", fault},
    {Cause::padding_attended, "padding-attended", fault},
    {Cause::seqused_ignored, "seqused-ignored", fault},
    {Cause::levelled_logits, "levelled-logits", fault},
    {Cause::finite_mask, "finite-mask", fault},
    {Cause::group_not_summed, "group-not-summed", fault},
    {Cause::scale_ignored, "scale-ignored", fault},
    {Cause::dropout_ignored, "dropout-ignored", fault},
    {Cause::descale_ignored, "descale-ignored", fault},
    {Cause::descale_shared, "descale-shared", fault},
    {Cause::descale_twice, "descale-twice", fault},
    {Cause::descales_swapped, "descales-swapped", fault},
    {Cause::descale_misplaced, "descale-misplaced", fault},
    {Cause::nibbles_swapped, "nibbles-swapped", fault},
    {Cause::list_count_ignored, "list-count-ignored", fault},
    {Cause::padding_ends_list, "padding-ends-list", fault},
    {Cause::score_mod_scaled, "score-mod-scaled", fault},
    {Cause::bias_scaled, "bias-scaled", fault},
    {Cause::bias_shared, "bias-shared", fault},
    {Cause::bias_transposed, "bias-transposed", fault},
    {Cause::strides_ignored, "strides-ignored", fault},
    {Cause::page_truncated, "page-truncated", fault},
    {Cause::pages_in_order, "pages-in-order", fault},
    {Cause::earlier_result, "earlier-result", fault},
    {Cause::inputs_in_8_bits, "inputs-in-8-bits", fault},
    {Cause::constant_factor, "constant-factor", pattern},
    {Cause::head_factor, "head-factor", pattern},
    {Cause::zeroed_columns, "zeroed-columns", pattern},
    {Cause::zeroed_rows, "zeroed-rows", pattern},
    {Cause::moved_columns, "moved-columns", pattern},
    {Cause::moved_rows, "moved-rows", pattern},
    {Cause::shuffled_tiles, "shuffled-tiles", pattern},
    {Cause::other_head, "other-head", pattern},
    {Cause::scale_rounded, "scale-rounded", shortcut},
    {Cause::scaled_in_16_bits, "scaled-in-16-bits", shortcut},
    {Cause::tf32, "tf32", shortcut},
    {Cause::inputs_in_16_bits, "inputs-in-16-bits", shortcut},
    {Cause::truncation, "truncation", shortcut},
    {Cause::scores_in_16_bits, "scores-in-16-bits", shortcut},
    {Cause::dp_in_16_bits, "dp-in-16-bits", shortcut},
    {Cause::sums_in_16_bits, "16-bit-accumulation", shortcut},
};

const std::vector<Row>& all_rows() {
  static const std::vector<Row> kRows = [] {
    std::vector<Row> rows(std::begin(kCauses), std::end(kCauses));
    for (const Option* option : kOptions) {
      for (const Misreading& misreading : option->misreadings)
        rows.push_back({static_cast<Cause>(rows.size()), misreading.cause, fault});
    }
    return rows;
  }();
  return kRows;
}

static_assert(std::size(kCauses) == static_cast<size_t>(Cause::first_misreading) &&
              std::ranges::is_sorted(kCauses, {}, &Row::cause));
const Row& row_of(Cause cause) { return all_rows().at(static_cast<size_t>(cause)); }

}  // namespace

CauseKind kind_of(Cause cause) { return row_of(cause).kind; }
std::string_view name_of(Cause cause) { return row_of(cause).name; }

std::optional<Cause> parse_cause(std::string_view name) {
  const auto found = std::ranges::find(all_rows(), name, &Row::name);
  return found == all_rows().end() ? std::nullopt : std::optional(found->cause);
}

}  // namespace attn
