// What an Instrument concludes from a call's results, and the further calls that this takes.
#include <fmt/format.h>

#include <algorithm>

#include "core/text.hpp"
#include "judge/evidence.hpp"
#include "judge/independence.hpp"
#include "judge/instrument.hpp"
#include "judge/readout.hpp"
#include "judge/scan.hpp"

namespace attn {
namespace {

/// With another layout or causality nothing is wrong with the mask: the command is.
bool may_be_mask(const Finding& mismatch) {
  if (!mismatch.fit) return true;
  const Cause cause = *mismatch.fit;
  return kind_of(cause) != CauseKind::pattern && cause != Cause::swapped_layout && cause != Cause::causal &&
         cause != Cause::not_causal && cause != Cause::inverted_mask;
}

}  // namespace

void Instrument::judge(const Trial& trial, const Assessment& assessment, Observation& observation) {
  const auto [problem, tensors] = last_call(trial);
  if (assessment.grade == Grade::within) {
    for (const Role role : kOutputs) {
      if (trial.sampled && !observation.failed())
        observation.finding = scan_tensor(device_, problem, role, tensors[role]);
    }
    if (!observation.finding && trial.probe == "reference")
      observation.finding = find_shrinkage(device_, assessment, problem, tensors, true);
    return;
  }
  if (assessment.grade == Grade::beyond_typical) {
    std::vector<Role> overwritten{Role::v, Role::dout};
    overwritten.insert(overwritten.end(), kOutputs.begin(), kOutputs.end());
    const Snapshot original(device_, tensors, overwritten);
    // Independent inputs need no replay, unless the excess is slight enough to be chance.
    if (assessment.marginal() || !looks_independent(device_, assessment, tensors, true)) {
      if (const auto replayed = replay(trial, observation); replayed && replayed->grade != Grade::within) {
        explain(device_, *replayed, problem, tensors, true, observation, trial.shortcuts, trial.effort);
        observation.finding.value().notes.push_back(
            {"note", "the figures are from a rerun with V and dO drawn from a normal distribution"});
      }
      original.restore();
      return;
    }
  }
  if (is_unwritten(trial, assessment)) {
    Finding& finding = observation.finding.emplace(finding_for(assessment, problem));
    const Hits hits = device_.find_filled(tensors[assessment.role], trial.poison[Area::outputs]);
    finding.code = Code::unwritten_output;
    finding.message = fmt::format("{} is not written in {}", finding.tensor,
                                  describe_rows(hits.rows, tensors[assessment.role].size));
    finding.cause.clear();
    finding.notes = {
        {"first", fmt::format("{}[{}], of {}, still holds what the memory held before the call",
                              finding.tensor, describe(assessment.index()), counted(hits.count, "element"))}};
    return;
  }
  explain(device_, assessment, problem, tensors, true, observation, trial.shortcuts, trial.effort);
  const bool is_stale =
      !observation.diagnosed() && std::ranges::any_of(earlier_hashes_, [&](const auto& hashes) {
        return hashes[assessment.role] != 0 && hashes[assessment.role] == observation.hashes[assessment.role];
      });
  if (!is_stale) return;
  Finding& finding = observation.finding.value();
  finding.name_cause(
      Cause::earlier_result,
      fmt::format("{} is an earlier call's result, bit for bit, although the inputs differ", finding.tensor));
  finding.notes.resize(1);
}

/// Rule 3: the same Q, K and options, with independent V and dO. Returns nothing if there is no such call, or
/// if it meets an obstacle.
std::optional<Assessment> Instrument::replay(const Trial& trial, Observation& observation) {
  if (trial.problem().latent > 0) return std::nullopt;
  std::optional<Assessment> replayed;
  for (const Role role : {Role::v, Role::dout}) {
    // One row or column, broadcast, cannot be made independent.
    const TensorView& view = stage_.tensors()[role];
    const Dims stored = view.without_broadcast().size;
    if (view && (stored[kRow] != view.size[kRow] || stored[kColumn] != view.size[kColumn]))
      return std::nullopt;
  }
  for (uint64_t attempt = 0; attempt < 3; ++attempt) {
    for (const Role role : {Role::v, Role::dout}) {
      const TensorView view = stage_.tensors()[role].without_broadcast();
      if (view) device_.generate(view, {.seed = mix(inputs_hash_ + attempt, static_cast<uint64_t>(role))});
    }
    round_to_codes(device_, trial.problem(), Role::v, stage_.tensors()[Role::v]);
    const Observation call = caller_.call(trial, {.inspect = false});
    if (!call.passed() || (call.backward_refused && !observation.backward_refused)) {
      observation.obstacle =
          "an error beyond the typical rounding could not be replayed with other values: " +
          (call.finding ? call.finding->message : call.reason);
      return std::nullopt;
    }
    replayed = assess(trial, true);
    if (!replayed->marginal()) break;
  }
  return replayed;
}

/// Whether the first bad element keeps each of two poisons.
bool Instrument::is_unwritten(const Trial& trial, const Assessment& assessment) {
  TensorView element = stage_.tensors()[assessment.role];
  for (int axis = 0; axis < 4; ++axis) element = element.slice(axis, assessment.index()[axis], 1);
  const auto byte = static_cast<uint8_t>(trial.poison[Area::outputs]);
  if (byte == 0 || device_.find_filled(element, byte).count == 0) return false;
  const Snapshot results(device_, caller_.tensors(), kOutputs);
  Trial other = trial;
  const uint8_t other_byte = byte == kNanPoison ? kJunkPoison : kNanPoison;
  for (const Area area : {Area::outputs, Area::own_memory}) {
    if (other.poison[area] != Poison::kLeftAlone) other.poison[area] = other_byte;
  }
  const bool unwritten =
      caller_.call(other, {.inspect = false}).passed() && device_.find_filled(element, other_byte).count > 0;
  results.restore();
  return unwritten;
}

void Instrument::read_mask(const Trial& trial, Observation& observation) {
  const Problem& problem = trial.problem();
  const bool mismatched = observation.shows(Code::mismatch);
  const bool small =
      count_of(problem.shape_of(Role::dropout_keep)) <= 1 << 22 && problem.kv_len <= 64 * problem.v_dim;
  const bool wanted =
      mismatched ? trial.mask_reading != MaskReading::never && small && may_be_mask(*observation.finding)
                 : trial.mask_reading == MaskReading::always && observation.passed();
  if (!wanted || problem.dropout > 0 || trial.gradients_only) return;
  if (const auto obstacle = obstacle_to_reading(trial, stage_.tensors())) {
    if (!observation.finding) observation = {.outcome = Outcome::skipped, .reason = *obstacle};
    return;
  }
  const Tensors tensors = last_call(trial).second;
  const Snapshot results(device_, caller_.tensors(), kOutputs);
  std::optional<Weights> weights = read_weights(device_, caller_, trial, stage_.tensors());
  if (weights) drop_faint_weights(*weights);
  std::optional<Finding> wrong = weights ? judge_mask(problem, *weights) : std::nullopt;
  // A case file should hold every result of the real inputs.
  if (wrong || observation.finding) caller_.call(trial, {.inspect = false});
  results.restore();
  if (!weights || (wrong && !mask_reproduces(device_, problem, tensors, *weights))) {
    if (!mismatched)
      observation.obstacle =
          "the mask could not be read out: with Q = 0, the kernel's results are no attention weights";
    return;
  }
  if (!wrong) return;
  if (mismatched) {
    const Finding& values = *observation.finding;
    wrong->cause = values.cause;
    wrong->fit = values.fit;
    wrong->key = values.key;
    const int64_t keys = wrong->size.value_or(Size{}).keys;
    wrong->size.emplace(values.size.value_or(Size{})).keys = keys;
    wrong->heat_map = values.heat_map;
    wrong->notes.push_back(values.notes.at(0));
  }
  observation.finding = std::move(wrong);
}

}  // namespace attn
