// From a failure to its finding: the code, the id, the reach and the severity.

#include <algorithm>

#include "report/holds.hpp"
#include "report/triggers.hpp"
#include "triage/failure.hpp"

namespace attn {
namespace {

bool is_one_per_tensor(Code code) { return code == Code::out_of_bounds || code == Code::input_modified; }

Trigger trigger_of(const Failure& failure, const Plain& plain) {
  Trigger trigger{.bounds = failure.bounds,
                  .irrelevant = failure.irrelevant,
                  .irrelevant_sizes = failure.irrelevant_sizes,
                  .plain_dtype = plain.dtype,
                  .plain_head_dim = plain.head_dim};
  for (const Trait trait : failure.needs) {
    const bool of_tensors = rule_of(trait).kind == TraitRule::Kind::tensor;
    trigger.needs.push_back(
        {trait, of_tensors ? holders_of(trait, failure.trial, plain) : std::vector<Role>{}});
  }
  if (const auto blamed = failure.blamed()) {
    trigger.blamed = {*blamed, failure.culprits};
    std::ranges::sort(trigger.blamed->tensors);
  }
  return trigger;
}

void name_by_trait(Finding& finding, const Need& blamed, bool fatal) {
  const TraitRule& rule = rule_of(blamed.trait);
  // The device knows a misaligned access from any other.
  const bool misaligned = finding.code == Code::misaligned && rule.code == Code::layout_dependent;
  finding.code = misaligned ? Code::misaligned : rule.code;
  finding.key = rule_of(misaligned ? Trait::unaligned_address : blamed.trait).fault;
  // A guard turns one stray access into a fault. Otherwise a silent wrong result is a defect of its own.
  if (!is_one_per_tensor(finding.code)) finding.key = kAnyTensor + finding.key + (fatal ? "" : ", silent");
  if (!blamed.tensors.empty() || is_one_per_tensor(finding.code)) {
    finding.tensor = blamed.tensors.empty() ? "" : name_of(blamed.tensors[0]);
    finding.index.reset();
  }
  // What an earlier call left behind is a cause of its own. Any other reading fits by the way.
  if (finding.fit != Cause::earlier_result) finding.cause.clear();
  finding.fit.reset();
  finding.mask.reset();
}

/// Faults of these codes are told apart by their triggers. The others say in their own key which they are.
bool is_told_by_trigger(const Finding& finding) {
  return !is_one_per_tensor(finding.code) && finding.code != Code::bad_dropout &&
         finding.code != Code::race && finding.code != Code::unrepeatable &&
         finding.code != Code::history_dependent && is_error(finding.code);
}

void name(Finding& finding, const Failure& failure, const Trigger& trigger) {
  const Symptom symptom = failure.symptom();
  if (trigger.blamed) {
    name_by_trait(finding, *trigger.blamed, failure.observation.fatal);
  } else if (finding.fit) {
    if (kind_of(*finding.fit) != CauseKind::pattern) return;
  } else if (symptom.code == Code::mismatch && symptom.pass == Pass::backward &&
             failure.is_needed(trait_of(kDropout))) {
    finding.code = Code::bad_dropout;
    finding.cause =
        "the output fits the forward pass's dropout mask and the gradients do not: the backward pass uses "
        "another";
    finding.key = std::string(kAnyTensor) + "mask";
  } else if (is_told_by_trigger(finding)) {
    finding.key = kAnyTensor + (finding.key.empty() ? name_of(Pass::forward) : finding.key);
    for (const std::string& trait : finding.trigger.value()) finding.key += ", " + trait;
  } else if (finding.key.starts_with(kAnyTensor) || !is_error(finding.code)) {
    return;
  }
  if (symptom.pass == Pass::backward) finding.key += ", backward";
}

/// A convention holds in every call that has its option.
bool may_be_meant(const Failure& failure) {
  constexpr std::array kConventional{
      Trait::backward,         Trait::paged,     Trait::ragged,        trait_of(kBias),
      Trait::masked_positions, trait_of(kScale), Trait::grouped_heads, Trait::more_queries,
      Trait::uneven_lengths};
  return std::ranges::all_of(failure.needs, [&](Trait trait) {
    const Option* option = option_of(trait);
    return std::ranges::count(kConventional, trait) > 0 || (option != nullptr && option->follows_diagonal);
  });
}

void rank(Finding& finding, const Failure& failure, const Plain& plain) {
  const Code seen = failure.observation.finding->code;
  const bool fails_cleanly = seen == Code::launch_failed || seen == Code::exception;
  finding.loud = failure.observation.fatal || fails_cleanly;
  finding.reach = reach_of(failure.needs, failure.trial, plain);
  if (finding.fit == Cause::no_key || failure.nan_only) finding.reach = std::max(finding.reach, Reach::edge);
  if (seen == Code::nan_swallowed) finding.reach = Reach::extreme;
  const bool of_values = seen == Code::nan_swallowed || std::ranges::any_of(failure.needs, is_extreme_value);
  if (is_error(finding.code) && finding.reach == Reach::extreme && (of_values || fails_cleanly))
    finding.lenient = true;
}

}  // namespace

Finding conclude(const Failure& failure, const Plain& plain) {
  Finding finding = failure.observation.finding.value();
  finding.probe = failure.trial.probe;
  std::vector<std::string>& names = finding.trigger.emplace();
  for (const Trait trait : failure.needs) {
    if (trait != Trait::backward) names.emplace_back(rule_of(trait).name);
  }
  const Trigger trigger = trigger_of(failure, plain);
  name(finding, failure, trigger);
  if (may_be_meant(failure)) finding.advise(failure.observation.flags);
  if (failure.nan_only) finding.code = Code::masked_nan;
  rank(finding, failure, plain);
  const Trial& measured = failure.measured_on ? *failure.measured_on : failure.trial;
  if (failure.measured_on) finding.size = failure.size;
  if (!measured.subject.source) finding.trial = to_json_text(measured);
  if (!failure.observation.holds().empty()) word_holds(finding, failure.observation);
  word_trigger(finding, failure.trial, trigger, failure.observation.fatal);
  if (failure.also_faults) word_also_faults(finding);
  return finding;
}

}  // namespace attn
