#include "stage/caller.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "attention/slots.hpp"
#include "core/error.hpp"
#include "core/stopwatch.hpp"
#include "core/text.hpp"
#include "stage/failure.hpp"

namespace attn {
namespace {

constexpr std::array kForwardResults{Role::out, Role::lse};

std::span<const Role> results_of(Pass pass) {
  return pass == Pass::forward ? std::span<const Role>(kForwardResults) : kGradients;
}

/// Another layer of a model: the same shapes, with other values.
Trial other_layer(const Trial& trial) {
  Trial other{.subject = {trial.problem(), trial.subject.recipe},
              .natural_order = trial.natural_order,
              .placements = trial.placements,
              .frozen = trial.frozen};
  other.subject.recipe.seed = mix(other.subject.recipe.seed, 1);
  other.problem().dropout_seed = mix(other.problem().dropout_seed, 1) >> 2;
  return other;
}

}  // namespace

struct Caller::Nested {
  explicit Nested(Caller& outer)
      : stage(outer.stage_.make_another()),
        caller(outer.device_, outer.kernel_, outer.abilities_, stage, outer.listener_) {
    caller.is_nested_ = true;
  }
  Stage stage;
  Caller caller;
};

Caller::~Caller() = default;

Caller::Caller(Device& device, const AttnKernel& kernel, const Abilities& abilities, Stage& stage,
               Listener& listener)
    : device_(device),
      kernel_(kernel),
      abilities_(abilities),
      stage_(stage),
      listener_(listener),
      own_memory_(device),
      message_(16 << 10) {
  host_ = {.struct_size = sizeof host_, .self = this};
  // No exception may cross the kernel's frames. A lost context shows again at the next wait.
  host_.allocate = [](void* self, size_t bytes, size_t alignment) -> void* {
    try {
      return static_cast<Caller*>(self)->own_memory_.allocate(static_cast<int64_t>(bytes),
                                                              static_cast<int64_t>(alignment));
    } catch (const std::exception& error) {
      static_cast<Caller*>(self)->shortage_ = error.what();
      return nullptr;
    }
  };
  host_.release = [](void* self, void* data) { static_cast<Caller*>(self)->own_memory_.release(data); };
  host_.deliver = [](void* self, int32_t output, const AttnTensor* tensor) -> AttnStatus {
    try {
      return static_cast<Caller*>(self)->deliver(output, tensor);
    } catch (const std::exception& error) {
      static_cast<Caller*>(self)->shortage_ = error.what();
      return ATTN_UNDECIDED;
    }
  };
  host_.compiling = [](void* self, double seconds) {
    static_cast<Caller*>(self)->listener_.compiling(seconds);
  };
  host_.remark = [](void* self, const char* text) { static_cast<Caller*>(self)->remarks_.emplace(text); };
}

void Caller::describe_call(const Trial& trial, const Tensors& tensors) {
  call_ = arguments_.describe(trial, tensors, abilities_);
  call_.device = static_cast<int32_t>(device_.id().kind);
  call_.device_index = device_.id().index;
  call_.host = &host_;
  call_.message = message_.data();
  call_.message_size = message_.size() - 1;
  call_.nested = is_nested_ ? 1 : 0;
  call_.series = trial.same_objects ? series_ : 0;
}

int64_t Caller::held_bytes() const {
  return stage_.held_bytes() + (nested_ ? nested_->stage.held_bytes() : 0);
}

Observation Caller::call(const Trial& trial, const CallOptions& options) {
  Observation observation;
  tensors_ = stage_.tensors();
  for (const Role role : kOutputs) tensors_[role] = {};
  delivered_ = withheld_ = {};
  missing_gradient_.reset();
  remarks_.clear();
  reused_result_ = false;
  narrow_lse_.reset();
  ++calls_;
  const int own_poison = trial.poison[Area::own_memory];
  host_.wants_allocations = own_poison != Poison::kLeftAlone && trial.launch == Launch::plain ? 1 : 0;
  own_memory_.configure(trial.own_memory_guard, static_cast<uint8_t>(own_poison));

  if (trial.launch == Launch::plain) {
    run_passes(trial, options, observation);
  } else {
    device_.synchronize();
    device_.on_side_stream([&] { run_passes(trial, options, observation); });
  }
  observation.remarks.assign(remarks_.begin(), remarks_.end());
  // These rows may keep their poison, which would show when two calls' bits are compared.
  for (const Role role : kForwardResults) {
    if (!tensors_[role]) continue;
    for (const RowBlock& block : unused_blocks(trial.problem(), role))
      device_.fill_elements(block.of(tensors_[role]), 0);
  }
  return observation;
}

void Caller::run_passes(const Trial& trial, const CallOptions& options, Observation& observation) {
  const Problem& problem = trial.problem();
  const bool both = problem.backward && !options.forward_only;
  std::optional<Trial> other;
  if (trial.interleaved && both && abilities_.backward) {
    if (!nested_) nested_ = std::make_unique<Nested>(*this);
    nested_->stage.set(other.emplace(other_layer(trial)), {});
  }
  run_pass(Pass::forward, trial, options, observation);
  if (!both || !observation.passed()) return;
  if (!abilities_.backward) {
    observation.backward_refused = observation.has_no_backward = true;
    observation.reason = "the kernel has no backward pass";
    return;
  }
  if (other) {
    if (Observation between = nested_->caller.call(*other, {.inspect = false}); !between.passed()) {
      observation = std::move(between);
      return;
    }
    // A result that lives until the next call cannot serve two layers, and that has its own warning.
    if (nested_->caller.reused_result()) {
      reused_result_ = true;
      run_pass(Pass::forward, trial, options, observation);
      if (!observation.passed()) return;
    }
  }

  std::vector<std::pair<Role, uint64_t>> hashes;
  for (const Role role : kForwardResults) {
    if (options.inspect && tensors_[role]) hashes.emplace_back(role, device_.hash(tensors_[role]));
  }
  run_pass(Pass::backward, trial, options, observation);
  if (!observation.passed() || observation.backward_refused) return;
  for (const Option* option : kOptions) {
    if (!option->tensor || option->feature == 0 || abilities_.has(option->feature)) continue;
    const std::optional<Role>& input = rule_of(*option->tensor).gradient_of;
    if (input && problem.uses(*input) && is_floating(problem.dtype_of(*input)))
      remarks_.emplace(fmt::format("the kernel does not declare the {}, which is not checked", option->noun));
  }
  for (const auto& [role, before] : hashes) {
    if (device_.hash(tensors_[role]) == before) continue;
    observation.finding = {
        .code = Code::input_modified,
        .message =
            fmt::format("the backward pass overwrites the {} that the forward pass gave", name_of(role)),
        .tensor = std::string(name_of(role)),
        .pass = Pass::backward};
    return;
  }
}

void Caller::run_pass(Pass pass, const Trial& trial, const CallOptions& options, Observation& observation) {
  describe_call(trial, stage_.tensors());
  stage_.hand_over(trial, abilities_, call_);
  for (const Role role : kRoles) {
    const TensorView view = stage_.tensors()[role].without_broadcast();
    if (call_.series != 0 && is_input(role) && view) arguments_[role].contents = device_.hash(view);
  }
  const auto index = static_cast<int32_t>(pass);
  const size_t bytes =
      kernel_.workspace_size != nullptr ? kernel_.workspace_size(kernel_.self, &call_, index) : 0;
  call_.workspace = stage_.place_workspace(static_cast<int64_t>(bytes), trial.poison[Area::workspace]).data();
  call_.workspace_size = bytes;
  stage_.poison_results(results_of(pass), trial.poison[Area::outputs]);
  stage_.set_read_only(trial.launch == Launch::plain);
  if (options.disturbance != Disturbance::none) {
    device_.synchronize();
    device_.disturb(options.disturbance, std::clamp(last_seconds_[index], 1e-4, 0.05),
                    options.disturbance_seed);
  }
  if (const int byte = trial.poison[Area::shared_memory]; byte != Poison::kLeftAlone)
    device_.poison_shared_memory(byte);
  // A kernel that ignores its stream must still find its inputs ready: only the stream probe asks for more.
  if (options.disturbance != Disturbance::competitor) device_.synchronize();

  message_[0] = '\0';
  shortage_.clear();
  invalid_result_.reset();
  Tensors all = stage_.tensors();
  if (bytes > 0)
    all[Role::workspace] =
        TensorView::dense(call_.workspace, DType::boolean, {1, 1, 1, static_cast<int64_t>(bytes)});
  listener_.entering(pass, trial, all);
  AttnStatus status = ATTN_OK;
  if (trial.launch == Launch::late_producer) {
    status = launch_behind_producer(pass, observation);
  } else if (trial.launch == Launch::graph && pass == Pass::forward) {
    status = launch_as_graph(trial, observation);
  } else {
    const Stopwatch watch;
    status = launch(pass, observation);
    device_.synchronize();
    observation.kernel_seconds += watch.seconds();
    if (options.disturbance == Disturbance::none) last_seconds_[index] = watch.seconds();
  }
  listener_.left();
  stage_.set_read_only(false);

  record_status(pass, trial, status, observation);
  if (status == ATTN_OK && !observation.finding && options.inspect) observation.finding = inspect(pass);
  if (observation.finding) observation.finding->pass = pass;
}

AttnStatus Caller::launch(Pass pass, Observation& observation) {
  call_.stream = device_.stream();  // A graph is recorded on a stream of its own.
  const Stopwatch watch;
  const AttnStatus status =
      (pass == Pass::forward ? kernel_.forward : kernel_.backward)(kernel_.self, &call_);
  if (device_.id().is_cuda()) listener_.launched();
  // Queueing GPU work takes microseconds. A library that builds a plan for each shape takes far longer.
  if (device_.id().is_cuda() && watch.seconds() > 0.05) observation.compile_seconds += watch.seconds();
  reused_result_ = reused_result_ || status == ATTN_OK_REUSED;
  return status == ATTN_OK_REUSED ? ATTN_OK : status;
}

AttnStatus Caller::launch_behind_producer(Pass pass, Observation& observation) {
  const std::vector late =
      pass == Pass::forward ? std::vector{Role::q, Role::k, Role::v} : std::vector{Role::dout};
  const Snapshot inputs(device_, stage_.tensors(), late);
  const Snapshot results(device_, stage_.tensors(), results_of(pass));
  for (const Role role : late) device_.fill_elements(stage_.tensors()[role].without_broadcast(), kJunkPoison);
  device_.synchronize();
  const int index = static_cast<int>(pass);
  const double delay = std::min(0.003 + 3 * std::max(last_seconds_[index], queueing_seconds_[index]), 0.1);
  const Stopwatch watch;
  device_.delay(delay);
  inputs.restore();
  const AttnStatus status = launch(pass, observation);
  // A kernel that waits for its stream outlasts any delay.
  queueing_seconds_[index] = watch.seconds() < delay ? watch.seconds() : 0;
  // What the next work on this stream would read.
  results.take();
  device_.synchronize();
  results.restore();
  return status;
}

AttnStatus Caller::launch_as_graph(const Trial& trial, Observation& observation) {
  constexpr std::array kRefilled{Role::q, Role::k, Role::v};
  const Snapshot inputs(device_, stage_.tensors(), kRefilled);
  for (const Role role : kRefilled) device_.fill_elements(stage_.tensors()[role].without_broadcast(), 0);
  device_.synchronize();
  AttnStatus status = launch(Pass::forward, observation);  // Warms up this stream.
  device_.synchronize();
  std::function<void()> replay;
  if (status == ATTN_OK) replay = device_.record_graph([&] { status = launch(Pass::forward, observation); });
  device_.synchronize();
  inputs.restore();
  if (!replay || status != ATTN_OK) {
    // A failed recording can leave a library's streams unusable.
    observation.fatal = device_.id().is_cuda();
    invalid_result_.reset();
    *fmt::format_to(message_.data(), "the call cannot be recorded as a graph") = '\0';
    return ATTN_REFUSED;
  }
  stage_.poison_results(kForwardResults, trial.poison[Area::outputs]);
  replay();
  device_.synchronize();
  return status;
}

void Caller::record_status(Pass pass, const Trial& trial, AttnStatus status, Observation& observation) {
  const std::string message = message_[0] != '\0' ? message_.data() : "no reason given";
  if (invalid_result_) {
    observation.finding = invalid_result_;
  } else if (status == ATTN_UNDECIDED || status == ATTN_NEEDS_RESTART ||
             (status != ATTN_OK && !shortage_.empty())) {
    observation.outcome = Outcome::undecided;
    observation.reason = shortage_.empty() ? message : shortage_;
    observation.fatal = status == ATTN_NEEDS_RESTART;
  } else if (status != ATTN_OK) {
    observation.finding = failure_of(trial, pass, status, message);
    if (observation.finding) return;
    observation.reason = status == ATTN_RAISED ? message.substr(0, message.find('\n')) : message;
    observation.backward_refused = pass == Pass::backward;
    observation.has_no_backward = status == ATTN_NO_BACKWARD;
    if (pass == Pass::forward) observation.outcome = Outcome::refused;
  }
  if (status != ATTN_OK || observation.finding) return;
  for (const Role role : results_of(pass)) {
    if (is_unwanted(trial, role) || !stage_.tensors()[role]) continue;
    const bool promised = role != Role::lse || abilities_.has(ATTN_WRITES_LSE);
    if (is_parameter_gradient(role) &&
        (withheld_[role] || (!delivered_[role] && abilities_.has(ATTN_OWN_OUTPUTS)))) {
      missing_gradient_ = role;
    } else if (promised && !delivered_[role] && abilities_.has(ATTN_OWN_OUTPUTS)) {
      observation.finding = {.code = Code::invalid_output,
                             .message = fmt::format("the kernel did not deliver {}", name_of(role)),
                             .tensor = std::string(name_of(role))};
    } else if (promised || delivered_[role]) {
      tensors_[role] = stage_.tensors()[role];
    }
  }
}

std::optional<Finding> Caller::inspect(Pass pass) {
  if (const auto overrun = own_memory_.settle()) {
    return Finding{.code = Code::out_of_bounds,
                   .message = fmt::format("the kernel writes {} of {} that it allocated",
                                          describe(overrun->write), counted(overrun->allocated, "byte")),
                   .key = "own memory"};
  }
  std::vector<Role> roles{Role::workspace};
  for (const Role role : kRoles) {
    if (role != Role::workspace && (pass == Pass::backward || !is_gradient(role))) roles.push_back(role);
  }
  return stage_.find_stray_write(roles);
}

AttnStatus Caller::deliver(int32_t output, const AttnTensor* tensor) {
  const Role role = kOutputs.at(output);
  const TensorView& to = stage_.tensors()[role];
  const auto reject = [&](const std::string& why, const char* key) {
    invalid_result_ = {.code = Code::invalid_output,
                       .message = fmt::format("the {} that the kernel returns {}", name_of(role), why),
                       .tensor = std::string(name_of(role)),
                       .key = key};
    return ATTN_ERROR;
  };
  withheld_[role] = tensor == nullptr;
  if (tensor == nullptr && is_parameter_gradient(role)) return ATTN_OK;
  if (tensor == nullptr) return reject("is missing", "missing");
  if (!to) return reject("was not asked for", "missing");
  const TensorView from{tensor->data, static_cast<DType>(tensor->dtype), std::to_array(tensor->size),
                        std::to_array(tensor->stride), true};
  if (from.size != to.size) {
    return reject(
        fmt::format("has the shape ({}), not ({})", fmt::join(from.size, ", "), fmt::join(to.size, ", ")),
        "shape");
  }
  if (tensor->dtype < 0 || tensor->dtype >= std::ssize(all_formats()) || !is_floating(from.dtype))
    return reject("holds no floats", "dtype");
  const auto is_absurd = [](int64_t stride) { return stride < 0 || stride > int64_t{1} << 40; };
  const bool in_place =
      from.data == to.data && from.dtype == to.dtype && std::ranges::all_of(kHeadMajor, [&](int axis) {
        return from.size[axis] <= 1 || from.stride[axis] == to.stride[axis];
      });
  if (from.count() > 0 && !in_place &&
      (std::ranges::any_of(from.stride, is_absurd) || !device_.is_mapped(from.data, from.span_bytes()))) {
    return reject("points at memory that is not mapped", "unmapped");
  }
  if (from.data != to.data) device_.copy(to, from);
  delivered_[role] = true;
  if (role == Role::lse && size_of(from.dtype) < size_of(to.dtype)) narrow_lse_ = from.dtype;
  return ATTN_OK;
}

std::string Caller::python_source(const Trial& trial) {
  if (kernel_.python_source == nullptr || has_forms(trial.problem(), abilities_)) return {};
  describe_call(trial, views_of(trial));
  return kernel_.python_source(kernel_.self, &call_) == ATTN_OK ? message_.data() : "";
}

}  // namespace attn
