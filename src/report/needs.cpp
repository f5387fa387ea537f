#include "report/needs.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/text.hpp"

namespace attn {
namespace {

struct Words {
  Trait trait;
  const char* name;
  const char* flag = "";
};

constexpr Words kWords[] = {
    {Trait::large_tensor, "a tensor of over 2^31 bytes", "--requires 32-bit-offsets"},
    {Trait::earlier_call, "an earlier call"},
    {Trait::earlier_steps, "earlier calls on the same buffers"},
    {Trait::same_objects, "the same tensor objects with new contents"},
    {Trait::interleaved, "another call between its two passes"},
    {Trait::side_stream, "a side stream", "--skip stream"},
    {Trait::far_offset, "a far offset in", "--requires 32-bit-offsets"},
    {Trait::unmapped_gaps, "unmapped memory between the slices of"},
    {Trait::guard_after, "unmapped memory after"},
    {Trait::guard_before, "unmapped memory before"},
    {Trait::own_memory_guard, "guards on the kernel's own allocations"},
    {Trait::read_only, "read-only memory for"},
    {Trait::poisoned_slots, "poison in unused slots"},
    {Trait::poisoned_workspace, "poison in the workspace"},
    {Trait::poisoned_shared_memory, "poison in shared memory"},
    {Trait::poisoned_allocations, "poison in new allocations"},
    {Trait::poisoned_outputs, "poison in the outputs"},
    {Trait::poisoned_surroundings, "poison around the tensors"},
    {Trait::unaligned_address, "an unaligned address for", "--requires align=16"},
    {Trait::unaligned_pitch, "an unaligned row pitch for", "--requires align=16"},
    {Trait::broadcast, "a stride of 0 in", "--requires contiguous"},
    {Trait::column_major, "a column stride other than 1 in", "--requires unit-stride"},
    {Trait::other_strides, "other strides for", "--requires contiguous"},
    {Trait::heads_past_grid, "65,536 heads", "--requires max-heads=65535"},
    {Trait::large_grid, "65,536 batch entries or heads", "--skip limits,large"},
    {Trait::many_entries, "a large batch"},
    {Trait::long_queries, "many queries"},
    {Trait::long_keys, "many keys"},
    {Trait::large_group, "a large group of heads"},
    {Trait::many_heads, "many heads"},
    {Trait::huge_logits, "logits past 1,000", "--requires usual-logits"},
    {Trait::logit_values, "unusual Q and K"},
    {Trait::value_values, "unusual V"},
    {Trait::nan_input, "a NaN in an input", "--requires finite"},
    {Trait::edits, "a few changed elements"},
    {Trait::inference_mode, "inference_mode"},
    {Trait::no_grad, "no_grad"},
    {Trait::frozen_inputs, "gradients for only some inputs"},
    {Trait::backward, "backward", "--no-backward"},
    {Trait::empty, "an empty sequence or batch", "--requires non-empty"},
    {Trait::spare_rows, "rows past the last offset"},
    {Trait::high_pages, "page numbers past 2^16"},
    {Trait::paged, "a paged cache"},
    {Trait::ragged, "variable lengths"},
    {Trait::wide_bias, "a bias wider than Q"},
    {Trait::masked_positions, "masked positions in the bias"},
    {Trait::masked_rows, "rows that the mask hides wholly"},
    {Trait::shared_bias, "a bias that batch entries, heads or rows share"},
    {Trait::negative_scale, "a negative scale", "--requires positive-scale"},
    {Trait::zero_scale, "a scale of 0", "--requires positive-scale"},
    {Trait::wide_window, "a wide window"},
    {Trait::grouped_heads, "grouped heads", "--requires same-heads"},
    {Trait::v_dim, "another head size for V", "--requires same-dims"},
    {Trait::more_queries, "more queries than keys", "--requires no-more-queries"},
    {Trait::uneven_lengths, "unequal numbers of queries and keys", "--requires same-length"},
    {Trait::partial_keys, "keys that do not fill tiles of 128", "--requires multiple=128"},
    {Trait::partial_queries, "queries that do not fill tiles of 128", "--requires multiple=128"},
    {Trait::head_size, "head size"},
    {Trait::dtype, "dtype"},
};

const Words& words_for(Trait trait) { return *std::ranges::find(kWords, trait, &Words::trait); }

std::string tensors_of(const Need& need, const Trial& trial, bool strides) {
  const bool of_layout = need.trait == Trait::far_offset || need.trait >= Trait::unaligned_address;
  std::vector<std::string> tensors;
  for (const Role role : need.tensors) {
    std::string& tensor = tensors.emplace_back(name_of(role));
    if (!strides || !of_layout) continue;
    const Site site = site_of(trial, role);
    tensor += fmt::format(" (strides {}{})", fmt::join(site.stride, ", "),
                          site.offset == 0 ? "" : fmt::format("; offset {}", site.offset));
  }
  return listed(tensors);
}

}  // namespace

const char* name_in_words(Trait trait) {
  return option_of(trait) != nullptr ? option_of(trait)->words : words_for(trait).name;
}

const char* name_in_words(Dimension dimension) {
  return std::array{"batch", "heads", "group size", "length", "q-len", "kv-len", "head size", "window"}.at(
      static_cast<size_t>(dimension));
}

std::string describe(const Need& need, const Trial& trial, const Trigger& trigger, bool strides) {
  const Problem& p = trial.problem();
  switch (need.trait) {
    case Trait::huge_logits:
    case Trait::logit_values:
    case Trait::value_values:
      return describe(trial.subject.recipe);
    case Trait::side_stream:
      return trial.launch == Launch::graph ? "replay as a graph" : name_in_words(need.trait);
    case Trait::frozen_inputs:
      return "no gradient asked for " + tensors_of({need.trait, trial.frozen}, trial, false);
    case Trait::many_entries:
      return "a batch of " + with_commas(p.batch);
    case Trait::long_queries:
      return with_commas(p.q_len) + " queries";
    case Trait::long_keys:
      return counted(p.kv_len, "key");
    case Trait::large_group:
      return fmt::format("groups of {} heads", p.group_size());
    case Trait::many_heads:
      return counted(p.heads, "head");
    case Trait::wide_window:
      return "a window of " + with_commas(std::max(p.window_left, p.window_right));
    case Trait::head_size:
      return fmt::format("head size {}, not {}", p.head_dim, trigger.plain_head_dim);
    case Trait::dtype:
      return fmt::format("{}, not {}", name_of(p.dtype), name_of(trigger.plain_dtype));
    default:
      return name_in_words(need.trait) + (need.tensors.empty() ? "" : " " + tensors_of(need, trial, strides));
  }
}

std::string describe(const Bound& bound) {
  const std::string value = with_commas(bound.value);
  const char* name = name_in_words(bound.dimension);
  if (bound.kind == Bound::Kind::no_multiple_of) return fmt::format("{} not a multiple of {}", name, value);
  if (bound.kind == Bound::Kind::at_most) return "few queries, such as " + value;
  const auto more_than = [&](const char* one, const char* many) {
    return bound.value == 1 ? fmt::format("more than one {}", one)
                            : fmt::format("more than {} {}", value, many);
  };
  if (bound.dimension == Dimension::batch) return more_than("batch entry", "batch entries");
  if (bound.dimension == Dimension::kv_heads) return more_than("KV head", "KV heads");
  if (bound.dimension == Dimension::group) return more_than("head", "heads") + " for each KV head";
  return fmt::format("{} above {}", name, value);
}

std::string flag_against(Trait trait, const Trigger& trigger) {
  if (trait == Trait::head_size) return fmt::format("--head-dim {}", trigger.plain_head_dim);
  if (trait == Trait::dtype) return fmt::format("--dtype {}", name_of(trigger.plain_dtype));
  const Option* option = option_of(trait);
  if (option == nullptr) return words_for(trait).flag;
  return option->form() >= Option::Form::numbers ? option->spelled({}) : "";
}

std::string flag_against(const Bound& bound) {
  if (bound.kind == Bound::Kind::no_multiple_of) return fmt::format("--requires multiple={}", bound.value);
  // No author means to support only the smallest sizes.
  const bool is_length = bound.dimension > Dimension::group;
  if (bound.kind != Bound::Kind::above || bound.value < (is_length ? 255 : 4)) return {};
  switch (bound.dimension) {
    case Dimension::batch:
      return fmt::format("--requires max-batch={}", bound.value);
    case Dimension::kv_heads:
      return fmt::format("--requires max-heads={}", bound.value);
    case Dimension::group:
      return fmt::format("--requires max-group={}", bound.value);
    case Dimension::length:
    case Dimension::q_len:
      return fmt::format("--requires max-queries={}", bound.value);
    case Dimension::kv_len:
      return fmt::format("--requires max-keys={}", bound.value);
    case Dimension::window:
      return fmt::format("--requires max-window={}", bound.value);
    default:
      return {};
  }
}

}  // namespace attn
