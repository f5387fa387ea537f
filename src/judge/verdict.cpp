// What an Instrument concludes from a call's results, and the further calls that this takes.
#include <fmt/format.h>

#include "core/text.hpp"
#include "judge/evidence.hpp"
#include "judge/independence.hpp"
#include "judge/instrument.hpp"
#include "judge/readout.hpp"
#include "judge/scan.hpp"

namespace attn {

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
    const Snapshot original(
        device_, tensors,
        std::array{Role::v, Role::dout, Role::out, Role::lse, Role::dq, Role::dk, Role::dv});
    // Independent inputs need no replay, unless the excess is slight enough to be chance.
    if (assessment.marginal() || !looks_independent(device_, assessment, tensors, true)) {
      if (const auto replayed = replay(trial); replayed && replayed->grade != Grade::within) {
        explain(device_, *replayed, problem, tensors, true, observation, trial.shortcuts);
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
  explain(device_, assessment, problem, tensors, true, observation, trial.shortcuts);
}

/// Rule 3: the same Q, K and options, with independent V and dO. Returns nothing if that cannot be run.
std::optional<Assessment> Instrument::replay(const Trial& trial) {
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
    if (!caller_.call(trial, {.inspect = false}).passed()) return std::nullopt;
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
  const bool mismatched = observation.finding && observation.finding->code == Code::mismatch;
  // With another layout or causality nothing is wrong with the mask: the command is.
  if (observation.flags.starts_with("--layout") || observation.flags.find("causal") != std::string::npos)
    return;
  const bool wanted = mismatched ? trial.mask_reading != MaskReading::never
                                 : trial.mask_reading == MaskReading::always && observation.passed();
  const bool small =
      count_of(problem.shape_of(Role::dropout_keep)) <= 1 << 22 && problem.kv_len <= 64 * problem.v_dim;
  if (!wanted || problem.dropout > 0 || (mismatched && !small) ||
      obstacle_to_reading(trial, stage_.tensors()))
    return;
  const auto weights = read_weights(device_, caller_, trial, stage_.tensors());
  std::optional<Finding> wrong = weights ? judge_mask(problem, *weights) : std::nullopt;
  if (wrong && mismatched) {
    const Finding& values = *observation.finding;
    wrong->cause = values.cause;
    wrong->fit = values.fit;
    wrong->key = values.key;
    wrong->size = values.size;
    wrong->heat_map = values.heat_map;
    wrong->notes.push_back(values.notes.at(0));
  }
  if (wrong) observation.finding = std::move(wrong);
  // A case file should hold the results of the real inputs.
  if (observation.finding) caller_.call(trial, {.inspect = false});
}

}  // namespace attn
