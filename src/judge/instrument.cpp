#include "judge/instrument.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "judge/cache.hpp"
#include "judge/lse.hpp"
#include "judge/readout.hpp"
#include "judge/scan.hpp"

namespace attn {
namespace {

/// Beyond it, a new process takes over.
constexpr int64_t kMostHeld = 512 << 20;

constexpr auto kInputs = [] {
  std::array<Role, kValueInputs.size() + kIndexInputs.size()> roles{};
  std::ranges::copy(kIndexInputs, std::ranges::copy(kValueInputs, roles.begin()).out);
  return roles;
}();

std::optional<Role> first_change(const PerRole<uint64_t>& before, const PerRole<uint64_t>& after) {
  const auto* role = std::ranges::find_if(kRoles, [&](Role r) { return before[r] != after[r]; });
  return role == kRoles.end() ? std::nullopt : std::optional(*role);
}

Tensors hashed_part(const Trial& trial, Tensors results) {
  for (TensorView& view : results.items) {
    if (trial.first_entry && view.count() > 0) view = view.slice(kBatch, 0, 1);
    if (trial.first_row && view.count() > 0) view = view.slice(kRow, 0, 1);
  }
  return results;
}

}  // namespace

Instrument::Instrument(Device& device, const AttnKernel& kernel, const Abilities& abilities,
                       Listener& listener, Settings settings)
    : device_(device),
      abilities_(abilities),
      exact_(settings.exact),
      delayer_(settings.delayer),
      stage_(device, abilities.alignment, settings.for_sanitizer,
             [kernel](std::span<std::byte> memory) {
               return kernel.holds != nullptr && kernel.holds(kernel.self, memory.data(), memory.size()) != 0;
             }),
      caller_(device, kernel, abilities, stage_, listener),
      assessor_(device) {}

Observation Instrument::run(const Trial& trial) {
  if (caller_.held_bytes() > kMostHeld) {
    return {.outcome = Outcome::undecided,
            .reason = "the kernel holds on to too many inputs of earlier calls",
            .fatal = true};
  }
  if (delayer_ != nullptr) delayer_->release();
  caller_.begin_series();
  staged_.reset();
  earlier_hashes_.clear();
  if (bytes_of(trial) > int64_t{4} << 30) assessor_.forget();
  Earlier earlier = run_earlier(trial);
  for (int64_t edits = 0; trial.stepwise && edits < trial.subject.edits; ++edits) {
    Trial step = trial;
    step.subject.edits = edits;
    step.subject.source.reset();
    step.reruns = {};
    Observation observation = run_call(step, std::exchange(earlier, {}));
    if (observation.failed()) observation.step = edits;
    if (!observation.passed()) return observation;
    earlier_hashes_.push_back(observation.hashes);
  }
  Observation observation = run_call(trial, earlier);
  if (trial.stepwise && observation.failed()) observation.step = trial.subject.edits;
  if (const auto role = caller_.missing_gradient();
      role && trial.judged && observation.passed() && !observation.finding) {
    observation.finding = {.code = Code::missing_gradient,
                           .message = fmt::format("the backward pass gives no gradient for the {}",
                                                  name_of(rule_of(*role).gradient_of.value())),
                           .tensor = std::string(name_of(*role)),
                           .pass = Pass::backward};
  }
  if (observation.passed() && !observation.finding && reuses_result(trial)) {
    observation.finding = {.code = Code::history_dependent,
                           .message = "the result lives until the next call, which returns the same memory",
                           .tensor = "out",
                           .key = "reused",
                           .pass = Pass::forward,
                           .lenient = true};
  }
  return observation;
}

/// Only trials that show it in any process are asked, so that the finding can be repeated.
bool Instrument::reuses_result(const Trial& trial) {
  constexpr int64_t kFirstCalls = 4;
  if (!trial.judged) return false;
  if (!trial.earlier.empty() || trial.interleaved || (trial.stepwise && trial.subject.edits > 0))
    return caller_.reused_result();
  if (trial.probe != "reference") return false;
  // In a new process, the call may have been the first of its shape.
  if (abilities_.has(ATTN_SAME_OBJECTS) && caller_.calls() <= kFirstCalls && !caller_.reused_result())
    caller_.call(trial, {.inspect = false});
  return caller_.reused_result();
}

bool Instrument::set_stage(const Trial& call, Stage::Variation variation) {
  const bool in_place = call.same_objects && staged_ && staged_->problem() == call.problem() &&
                        staged_->placements == call.placements &&
                        staged_->natural_order == call.natural_order;
  if (in_place) {
    stage_.write_inputs(call);
  } else {
    stage_.set(call, variation);
  }
  staged_ = call;
  return in_place;
}

Observation Instrument::run_call(const Trial& trial, Earlier earlier) {
  last_.reset();
  race_.reset();
  dropout_keep_ = {};
  // The same tensors include those for the results.
  if (set_stage(trial, {})) earlier = {};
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
    if (trial.problem().append && has_key_rows(*role))
      explain_cache(device_, stage_, trial, *role, *observation.finding);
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
  observation.hashes = hash(hashed_part(trial, caller_.tensors()), kOutputs);

  const Assessment assessment = assess(trial);
  observation.figures = assessment.figures;
  observation.blunt = assessment.blunt();
  if (trial.reruns.delays) {
    rerun_delayed(trial, assessment, observation);
  } else if (trial.reruns.count > 0) {
    rerun(trial, assessment, observation);
  }
  if (!observation.failed() && observation.outcome == Outcome::called) judge(trial, assessment, observation);
  read_mask(trial, observation);
  return observation;
}

Instrument::Earlier Instrument::run_earlier(const Trial& trial) {
  Earlier last;
  for (Trial earlier : trial.earlier) {
    earlier.same_objects = trial.same_objects;
    set_stage(earlier, {.other_results = true});
    caller_.call(earlier, {.inspect = false});
    last = {caller_.tensors(), hash(caller_.tensors(), kOutputs)};
    earlier_hashes_.push_back(last.hashes);
  }
  return last;
}

PerRole<uint64_t> Instrument::hash(const Tensors& tensors, std::span<const Role> roles) {
  std::vector<TensorView> views;
  for (const Role role : roles) views.push_back(tensors[role].without_broadcast());
  const std::vector<uint64_t> found = device_.hashes(views);
  PerRole<uint64_t> hashes;
  for (size_t i = 0; i < roles.size(); ++i) hashes[roles[i]] = found[i];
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
  call.first.backward = has_gradients(call.second);
  if (caller_.narrow_lse()) call.second[Role::lse] = unrounded_lse_.view;
  if (trial.gradients_only) call.second[Role::out] = call.second[Role::lse] = {};
  call.second[Role::dropout_keep] = dropout_keep_.view;
  return call;
}

Assessment Instrument::assess(const Trial& trial, bool replay) {
  if (const auto dtype = caller_.narrow_lse()) {
    unrounded_lse_ = {};
    const auto [problem, tensors] = last_call(trial);
    if (!trial.sampled)
      unrounded_lse_ = unround_lse(device_, problem, tensors, caller_.tensors()[Role::lse], *dtype);
  }
  const auto [problem, tensors] = last_call(trial);
  return assessor_.assess(problem, tensors,
                          {.sampled = trial.sampled,
                           .replay = replay,
                           .nan = trial.subject.nan,
                           .inputs_hash = replay ? 0 : inputs_hash_,
                           // Reruns are each compared with one reference.
                           .screened = !exact_ && trial.reruns.count == 0});
}

}  // namespace attn
