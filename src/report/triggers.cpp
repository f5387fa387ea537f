#include "report/triggers.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/text.hpp"
#include "report/needs.hpp"

namespace attn {
namespace {

/// The second goes without saying beside the first.
constexpr std::pair<Trait, Trait> kImplied[] = {
    {Trait::far_offset, Trait::other_strides},        {Trait::unmapped_gaps, Trait::other_strides},
    {Trait::unaligned_address, Trait::other_strides}, {Trait::unaligned_pitch, Trait::other_strides},
    {Trait::column_major, Trait::other_strides},      {Trait::heads_past_grid, Trait::large_grid},
    {Trait::heads_past_grid, Trait::many_heads},      {Trait::large_grid, Trait::many_entries},
    {Trait::large_grid, Trait::many_heads},           {Trait::large_group, Trait::many_heads},
    {Trait::large_group, Trait::grouped_heads},       {Trait::huge_logits, Trait::logit_values},
    {Trait::logit_values, Trait::value_values},       {Trait::earlier_steps, Trait::edits},
    {Trait::inference_mode, Trait::no_grad},          {Trait::wide_bias, trait_of(kBias)},
    {Trait::masked_positions, trait_of(kBias)},       {Trait::masked_rows, Trait::masked_positions},
    {Trait::negative_scale, trait_of(kScale)},        {Trait::zero_scale, trait_of(kScale)},
    {Trait::wide_window, trait_of(kWindow)},          {Trait::more_queries, Trait::uneven_lengths},
};

/// A bound on the dimension says more than the trait.
constexpr std::pair<Dimension, Trait> kRefined[] = {
    {Dimension::batch, Trait::many_entries},     {Dimension::kv_heads, Trait::many_heads},
    {Dimension::group, Trait::large_group},      {Dimension::group, Trait::grouped_heads},
    {Dimension::q_len, Trait::long_queries},     {Dimension::q_len, Trait::partial_queries},
    {Dimension::kv_len, Trait::long_keys},       {Dimension::kv_len, Trait::partial_keys},
    {Dimension::length, Trait::long_queries},    {Dimension::length, Trait::long_keys},
    {Dimension::length, Trait::partial_queries}, {Dimension::length, Trait::partial_keys},
    {Dimension::window, Trait::wide_window},     {Dimension::window, trait_of(kWindow)},
};

/// Of the option that the trait stands for.
std::optional<Role> tensor_of(Trait trait) {
  const Option* option = option_of(trait);
  return option != nullptr ? option->tensor : std::nullopt;
}

/// Whether one is the option for the gradient of the other's tensor.
bool differentiates(Trait gradient, Trait input) {
  const std::optional<Role> result = tensor_of(gradient);
  return result && is_parameter_gradient(*result) && rule_of(*result).gradient_of == tensor_of(input);
}

bool goes_without_saying(Trait trait, const Trigger& trigger) {
  const auto implies = [&](const Need& other) {
    return std::ranges::count(kImplied, std::pair(other.trait, trait)) > 0 ||
           differentiates(other.trait, trait);
  };
  const auto refines = [&](const Bound& bound) {
    return std::ranges::count(kRefined, std::pair(bound.dimension, trait)) > 0;
  };
  return std::ranges::any_of(trigger.needs, implies) || std::ranges::any_of(trigger.bounds, refines);
}

/// For the headline, without what its fault already says.
std::vector<std::string> conditions_of(const Trial& trial, const Trigger& trigger, bool for_headline) {
  std::vector<std::string> conditions;
  for (const Need& need : trigger.needs) {
    const bool is_blamed =
        trigger.blamed && (trigger.blamed->trait == need.trait ||
                           std::ranges::count(trigger.blamed->tensors, tensor_of(need.trait)) > 0);
    const bool is_said = need.trait == Trait::backward || is_blamed;
    if (!goes_without_saying(need.trait, trigger) && !(for_headline && is_said))
      conditions.push_back(describe(need, trial, trigger, !for_headline));
  }
  for (const Bound& bound : trigger.bounds) conditions.push_back(describe(bound));
  return conditions;
}

/// {0} stands for the tensors, and {1} for what the kernel then does.
const char* fault_of(Trait blamed) {
  switch (blamed) {
    case Trait::large_tensor:
    case Trait::far_offset:
      return "offsets into {0} overflow 32 bits, and the kernel {1}";
    case Trait::earlier_call:
    case Trait::earlier_steps:
    case Trait::same_objects:
      return "the result depends on an earlier call";
    case Trait::interleaved:
      return "another call after its forward pass changes the result";
    case Trait::side_stream:
      return "the kernel's work is not ordered on the stream that it was given";
    case Trait::unmapped_gaps:
      return "the kernel reaches outside the elements of {0}";
    case Trait::guard_after:
      return "the kernel reaches past the end of {0}";
    case Trait::guard_before:
      return "the kernel reaches before the start of {0}";
    case Trait::own_memory_guard:
      return "the kernel reaches outside a tensor that it allocated";
    case Trait::read_only:
      return "the kernel writes to its input {0}";
    case Trait::poisoned_slots:
      return "the result depends on slots that belong to no sequence, or to a page left of its window";
    case Trait::poisoned_workspace:
      return "the result depends on what the workspace held before the call";
    case Trait::poisoned_shared_memory:
      return "the result depends on what shared memory held before the launch";
    case Trait::poisoned_allocations:
      return "the result depends on memory that the kernel allocated and never set";
    case Trait::poisoned_outputs:
      return "the result depends on what the outputs held before the call";
    case Trait::poisoned_surroundings:
      return "the result depends on memory around or between a tensor's elements";
    case Trait::unaligned_address:
    case Trait::unaligned_pitch:
      return "the kernel takes {0} with rows at addresses that are no multiple of 16 bytes, and then {1}";
    case Trait::broadcast:
      return "the kernel takes {0} with a stride of 0, and then {1}";
    case Trait::column_major:
      return "the kernel takes {0} with a column stride other than 1, and then {1}";
    default:
      return "the kernel takes {0} with other strides than contiguous ones, and then {1}";
  }
}

/// Without the rows and sizes of one case. Empty if the message has none.
std::string fault_of(const Finding& finding, const Trigger& trigger, bool fatal) {
  if (finding.code == Code::masked_nan)
    return "NaN in slots that belong to no sequence, or to a page left of its window, reaches the result; "
           "finite junk there does not";
  if (trigger.blamed) {
    std::vector<std::string> tensors;
    for (const Role role : trigger.blamed->tensors) tensors.emplace_back(name_of(role));
    return fmt::format(fmt::runtime(fault_of(trigger.blamed->trait)),
                       tensors.empty() ? "a tensor" : listed(tensors), fatal ? "faults" : "answers wrongly") +
           (finding.pass == Pass::backward ? " in the backward pass" : "");
  }
  if (trigger.needs.empty() && trigger.bounds.empty()) return {};
  if (finding.code == Code::mismatch) return finding.tensor + " is wrong";
  if (finding.code == Code::wrong_mask) return "the mask is wrong";
  return finding.code == Code::non_finite_output ? finding.tensor + " holds NaN or Inf" : "";
}

/// The tensors of a form that have the guard of the blamed one.
const char* guarded_alike(const Problem& problem, const Trigger& trigger) {
  if (!trigger.blamed || trigger.blamed->tensors.empty() || trigger.blamed->trait < Trait::guard_after ||
      trigger.blamed->trait > Trait::read_only)
    return nullptr;
  const Role role = trigger.blamed->tensors[0];
  if (has_key_rows(role) && problem.is_coded()) return "scales";
  if (role != Role::q) return nullptr;
  if (problem.merge_parts > 0) return "partial results";
  if (problem.slot_lists || problem.block_lists) return "lists and counts";
  return problem.append ? "new rows and their slots" : nullptr;
}

std::string needs_line(const Trial& trial, const Trigger& trigger) {
  std::vector<std::string> irrelevant;
  irrelevant.reserve(trigger.irrelevant.size() + trigger.irrelevant_sizes.size());
  for (const Trait trait : trigger.irrelevant) irrelevant.emplace_back(name_in_words(trait));
  for (const Dimension dimension : trigger.irrelevant_sizes)
    irrelevant.emplace_back(name_in_words(dimension));
  std::string line = fmt::format("{}", fmt::join(conditions_of(trial, trigger, false), "; "));
  if (irrelevant.empty()) return line;
  return fmt::format("{}; {} {} not matter", line.empty() ? "nothing special" : line, listed(irrelevant),
                     irrelevant.size() == 1 && irrelevant[0].back() != 's' ? "does" : "do");
}

/// The narrowest one first.
std::string flag_that_declares(const Trigger& trigger) {
  std::vector<std::string> flags;
  for (const Need& need : trigger.needs) {
    if (need.trait != Trait::backward && !goes_without_saying(need.trait, trigger))
      flags.push_back(flag_against(need.trait, trigger));
  }
  for (const Bound& bound : trigger.bounds) flags.push_back(flag_against(bound));
  std::erase(flags, "");
  return flags.empty() ? "" : flags[0];
}

std::string describe_earlier(const Trial& earlier, const Trial& trial) {
  std::string text = describe(earlier.problem());
  for (const Role role : kStrided) {
    if (!earlier.problem().uses(role) || earlier.placements[role] == trial.placements[role]) continue;
    text +=
        fmt::format(", {} with strides {}", name_of(role), fmt::join(site_of(earlier, role).stride, ", "));
  }
  return text + (earlier.subject.recipe != trial.subject.recipe ? ", other values in the same memory" : "");
}

}  // namespace

void word_trigger(Finding& finding, const Trial& trial, const Trigger& trigger, bool fatal) {
  if (const std::string fault = fault_of(finding, trigger, fatal); !fault.empty()) {
    finding.notes.insert(finding.notes.begin(), {"effect", finding.message});
    finding.message = fault;
  }
  if (trigger.blamed) std::erase_if(finding.notes, [](const Note& note) { return note.label == "note"; });
  if (const char* others = guarded_alike(trial.problem(), trigger))
    finding.notes.push_back(
        {"also",
         fmt::format("a plug-in's {} are guarded with that tensor, and may be what it reaches", others)});
  std::vector<std::string> conditions = conditions_of(trial, trigger, true);
  if (finding.code == Code::nan_swallowed) std::erase(conditions, name_in_words(Trait::nan_input));
  if (!conditions.empty()) finding.message += ", with " + listed(conditions);
  if (const std::string line = needs_line(trial, trigger); !line.empty())
    finding.notes.push_back({"needs", line});
  if (trial.earlier.size() == 1)
    finding.notes.push_back({"after", describe_earlier(trial.earlier[0], trial)});
  if (trial.stepwise) {
    finding.notes.push_back({"after", counted(trial.subject.edits, "call") +
                                          " on the same buffers, with a few elements changed"});
  }
  finding.notes.push_back(
      {"case", fmt::format("{} ({})", describe(trial.problem()), byte_size(bytes_of(trial)))});
  if (const std::string flag = flag_that_declares(trigger); !flag.empty())
    finding.notes.push_back({"declare", flag + ", if the kernel is not meant to take such calls"});
}

void word_also_faults(Finding& finding) {
  finding.notes.push_back({"also", "in other cases the same fault makes an illegal access"});
}

void word_unrepeatable(Finding& finding, const std::string& instead) {
  finding.notes.insert(finding.notes.begin(), {"once", finding.message});
  finding.message = finding.lenient
                        ? "a call ran out of time once, and the same call ends in a fresh process"
                        : "a call failed once, and the failure does not repeat in a fresh process";
  if (!instead.empty()) finding.notes.push_back({"rerun", instead});
}

}  // namespace attn
