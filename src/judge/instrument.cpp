#include "judge/instrument.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "core/text.hpp"
#include "judge/evidence.hpp"
#include "judge/independence.hpp"
#include "judge/readout.hpp"
#include "judge/scan.hpp"

namespace attn {
namespace {

constexpr auto kInputs = [] {
  std::array<Role, kValueInputs.size() + kIndexInputs.size()> roles{};
  std::ranges::copy(kIndexInputs, std::ranges::copy(kValueInputs, roles.begin()).out);
  return roles;
}();

std::optional<Role> first_change(const PerRole<uint64_t>& before, const PerRole<uint64_t>& after) {
  const auto* role = std::ranges::find_if(kRoles, [&](Role r) { return before[r] != after[r]; });
  return role == kRoles.end() ? std::nullopt : std::optional(*role);
}

}  // namespace

Instrument::Instrument(Device& device, const AttnKernel& kernel, const Abilities& abilities,
                       Listener& listener, bool for_sanitizer)
    : device_(device),
      abilities_(abilities),
      stage_(device, abilities.alignment, for_sanitizer),
      caller_(device, kernel, abilities, stage_, listener),
      assessor_(device) {}

Observation Instrument::run(const Trial& trial) {
  last_.reset();
  race_.reset();
  dropout_keep_ = {};
  if (bytes_of(trial) > int64_t{4} << 30) assessor_.forget();
  const Earlier earlier = run_earlier(trial);
  stage_.set(trial, {});
  if (!trial.judged) return caller_.call(trial);
  Observation observation;
  if (trial.problem().dropout > 0 && !read_dropout(trial, observation)) return observation;

  const PerRole<uint64_t> inputs = hash(stage_.tensors(), kInputs);
  inputs_hash_ = dropout_keep_.view ? device_.hash(dropout_keep_.view) : 1;
  for (const uint64_t item : inputs.items) inputs_hash_ = mix(inputs_hash_, item);
  if (trial.launch != Launch::plain) {
    Trial warm_up = trial;
    warm_up.launch = Launch::plain;
    caller_.call(warm_up, {.inspect = false});
  }
  observation = caller_.call(trial);
  if (!observation.passed()) return observation;
  last_ = trial;
  if (const auto role = first_change(inputs, hash(stage_.tensors(), kInputs))) {
    observation.finding = {.code = Code::input_modified,
                           .message = fmt::format("the kernel writes to its input {}", name_of(*role)),
                           .tensor = std::string(name_of(*role))};
    return observation;
  }
  if (const auto role = first_change(earlier.hashes, hash(earlier.results, kOutputs))) {
    observation.finding = {
        .code = Code::history_dependent,
        .message = fmt::format("the call changes the {} of an earlier call", name_of(*role)),
        .tensor = std::string(name_of(*role)),
        .key = "earlier result"};
    return observation;
  }
  observation.hashes = hash(caller_.tensors(), kOutputs, trial.first_entry);

  const Assessment assessment = assess(trial);
  observation.figures = assessment.figures;
  observation.blunt = assessment.blunt();
  if (trial.reruns.count > 0) rerun(trial, assessment, observation);
  if (!observation.failed() && observation.outcome == Outcome::called) judge(trial, assessment, observation);
  read_mask(trial, observation);
  return observation;
}

Instrument::Earlier Instrument::run_earlier(const Trial& trial) {
  Earlier last;
  for (const Trial& earlier : trial.earlier) {
    stage_.set(earlier, {.other_results = true});
    caller_.call(earlier, {.inspect = false});
    last = {caller_.tensors(), hash(caller_.tensors(), kOutputs)};
  }
  return last;
}

PerRole<uint64_t> Instrument::hash(const Tensors& tensors, std::span<const Role> roles, bool first_entry) {
  PerRole<uint64_t> hashes;
  for (const Role role : roles) {
    const TensorView view = tensors[role].without_broadcast();
    if (view && view.count() > 0) hashes[role] = device_.hash(first_entry ? view.slice(kBatch, 0, 1) : view);
  }
  return hashes;
}

/// Returns whether the values can be judged.
bool Instrument::read_dropout(const Trial& trial, Observation& observation) {
  const Tensors& staged = stage_.tensors();
  // Refusals and failed launches show here, on the real inputs.
  observation = caller_.call(trial, {.forward_only = true});
  if (!observation.passed()) return false;
  const auto obstacle = obstacle_to_reading(trial, staged);
  Trial reseeded = trial;
  reseeded.problem().dropout_seed = mix(trial.problem().dropout_seed, 1);
  const auto weights = obstacle ? std::nullopt : read_weights(device_, caller_, trial, staged);
  const auto again = weights ? read_weights(device_, caller_, trial, staged, 1) : std::nullopt;
  const auto other = again ? read_weights(device_, caller_, reseeded, staged, 1) : std::nullopt;
  if (!weights || !again || !other) {
    observation = caller_.call(trial);
    for (const Role role : kOutputs) {
      if (observation.passed())
        observation.finding = scan_tensor(device_, trial.problem(), role, caller_.tensors()[role]);
    }
    if (observation.passed()) {
      observation.outcome = Outcome::undecided;
      observation.reason = "dropout was only scanned: " + obstacle.value_or("its mask could not be read out");
    }
    return false;
  }
  observation.finding = judge_dropout_seeds(trial.problem(), *weights, *again, *other);
  if (!observation.finding) observation.finding = judge_dropout(trial.problem(), *weights);

  std::vector<uint8_t> keep(weights->values.size());
  for (size_t i = 0; i < keep.size(); ++i) keep[i] = weights->values[i] != 0 ? 1 : 0;
  dropout_keep_ = device_.make_tensor(DType::boolean, weights->size);
  device_.upload(dropout_keep_.view.data, keep.data(), std::ssize(keep));
  return !observation.finding;
}

std::pair<Problem, Tensors> Instrument::last_call(const Trial& trial) const {
  std::pair call{trial.problem(), caller_.tensors()};
  call.first.backward = call.second[Role::dq].present;
  call.second[Role::dropout_keep] = dropout_keep_.view;
  return call;
}

Assessment Instrument::assess(const Trial& trial, bool replay) {
  const auto [problem, tensors] = last_call(trial);
  return assessor_.assess(problem, tensors,
                          {.sampled = trial.sampled,
                           .replay = replay,
                           .nan = trial.subject.nan,
                           .inputs_hash = replay ? 0 : inputs_hash_});
}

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
        explain(device_, *replayed, problem, tensors, true, observation);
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
  explain(device_, assessment, problem, tensors, true, observation);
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
