#include "reference/reference.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numbers>
#include <stdexcept>

#include "attention/computes.hpp"
#include "attention/host_program.hpp"
#include "reference/joint_gradient.hpp"
#include "reference/rounded_operands.hpp"
#include "reference/weights.hpp"

namespace attn {
namespace {

using reference::Call;

/// `has_gaps`: some rows belong to no sequence, so no back end will write them.
reference::Result add_result(Device& device, const Problem& problem, Role role, bool has_gaps,
                             Reference& reference) {
  if (!problem.uses(role)) return {};
  const auto add = [&](DType dtype) {
    const Tensor tensor = device.make_tensor(dtype, problem.shape_of(role));
    reference.memory.push_back(tensor.memory);
    return tensor.view;
  };
  const Expected expected{add(DType::f64), add(DType::f32), add(DType::f32)};
  reference.expected[role] = expected;
  if (has_gaps && expected.value.count() > 0) {
    const float least = std::numeric_limits<float>::min();
    device.fill_elements(expected.value, 0);
    device.generate(expected.typical, {.scale = 0, .offset = least});
    device.generate(expected.worst, {.scale = 0, .offset = is_gradient(role) ? least : -1});
  }
  return {static_cast<double*>(expected.value.data), static_cast<float*>(expected.typical.data),
          static_cast<float*>(expected.worst.data)};
}

reference::Total add_total(Device& device, const Problem& problem, std::optional<Role> input,
                           const ErrorModel& model, Reference& reference) {
  const std::optional<Role> role = input ? gradient_role(*input) : std::nullopt;
  if (!role || !problem.uses(*role)) return {};
  const Dims size = problem.shape_of(*role);
  const auto zeros = [&] {
    const Tensor tensor = device.make_tensor(DType::f64, size);
    device.fill_elements(tensor.view, 0);
    reference.memory.push_back(tensor.memory);
    return static_cast<double*>(tensor.view.data);
  };
  Dims stride = dense_strides(size);
  for (int axis = 0; axis < 4; ++axis) stride[axis] = size[axis] == 1 ? 0 : stride[axis];
  const DType dtype = problem.dtype_of(*role);
  return {add_result(device, problem, *role, true, reference),
          zeros(),
          zeros(),
          stride,
          count_of(size),
          std::max(model.output, unit_roundoff(dtype)),
          std::max(model.output_underflow, underflow_step(dtype))};
}

/// The inputs that the problem uses, and no others.
Tensors used_inputs(const Problem& problem, const Tensors& inputs) {
  Tensors used;
  const auto take = [&](Role role) {
    if (!problem.uses(role)) return;
    if (!inputs[role] || inputs[role].size != problem.shape_of(role)) {
      throw std::invalid_argument(fmt::format("the reference needs {} of shape ({})", name_of(role),
                                              fmt::join(problem.shape_of(role), ", ")));
    }
    used[role] = inputs[role];
  };
  for (const Role role : kValueInputs) take(role);
  take(Role::dropout_keep);
  return broadcasting(used);
}

}  // namespace

bool reference::is_plain(const Problem& problem, const CompiledProgram& code) {
  return code.visible.count + code.score.count == 0 && problem.dropout == 0;
}

Call reference::describe_call(const Problem& problem, std::span<const Sequence> sequences,
                              const Tensors& inputs, const ErrorModel& model, const Program& program,
                              const CompiledProgram& code) {
  return {.inputs = used_inputs(problem, inputs),
          .sequences = sequences.data(),
          .block_table = problem.block_table.data(),
          .batch = problem.batch,
          .heads = problem.heads,
          .kv_heads = problem.kv_heads,
          .group = problem.group_size(),
          .q_rows = problem.shape_of(Role::q)[kRow],
          .kv_rows = problem.shape_of(Role::k)[kRow],
          .page_size = problem.page_size,
          .pages_per_sequence = problem.pages_per_sequence(),
          .head_dim = static_cast<int>(problem.head_dim),
          .v_dim = static_cast<int>(problem.v_dim),
          .kv_head_modulo = problem.kv_head_modulo,
          .band = program.band,
          .visible = code.visible,
          .score = code.score,
          .relative = code.relative,
          .tables = code.compiler.tables(),
          .sink = program.sink ? inputs[*program.sink] : TensorView{},
          .scale = problem.softmax_scale(),
          .keep_scale = 1 / (1 - problem.dropout),
          .lse_unit = problem.lse_base_2 ? std::numbers::log2e : 1,
          .gradient_floor =
              model.probability_underflow / std::clamp(std::abs(problem.softmax_scale()), 0x1p-200, 1.0),
          .backward = problem.backward,
          .is_scaled = is_scaled(problem.dtype) || computes_of(problem).p.has_8_bits(),
          .plain = is_plain(problem, code) && model.score == 0,
          .model = model};
}

ErrorModel ErrorModel::standard(const Problem& problem) {
  const DType output = problem.dtype_of(Role::out);
  const Format& format = format_of(problem.dtype);
  const double roundoff = format.sums.roundoff;
  const auto length = static_cast<double>(std::max({problem.q_len, problem.kv_len, int64_t{1}}));
  const double steps = std::ceil(length / format.sums.width);
  // Each step of a dot product may round at the size of the whole, so a wide head's error is larger.
  constexpr double kUsualSteps = 64;
  const auto columns = static_cast<double>(std::max(problem.head_dim, problem.v_dim));
  const double widening = std::sqrt(std::max(columns / format.sums.width / kUsualSteps, 1.0));
  ErrorModel model{.output = unit_roundoff(output),
                   .output_underflow = underflow_step(output),
                   .probability = unit_roundoff(problem.dtype),
                   .probability_underflow = format.weight_underflow,
                   .product = format.sums.growth * widening * roundoff,
                   .random_sum = roundoff * std::sqrt(steps) / 2,
                   .one_sided_sum = std::min(roundoff * length, 1.0) / 2};
  reference::allow_for_formats(problem, model);
  return model;
}

Reference compute_reference(Device& device, const Problem& problem, const Tensors& inputs,
                            const ErrorModel& given, const Edit& edit) {
  if (problem.has_joint_gradient()) {
    Problem apart = problem;
    apart.joint_gradient = false;
    Reference reference = compute_reference(device, apart, inputs, given, edit);
    reference::join_gradients(device, given, reference);
    return reference;
  }
  ErrorModel model = given;
  reference::allow_for_peaks(device, problem, used_inputs(problem, inputs), model);
  Program program = lower(problem);
  if (edit) edit(program);
  const CompiledProgram code(program);
  const std::vector<Sequence> sequences = problem.sequences();
  Call call = reference::describe_call(problem, sequences, inputs, model, program, code);
  int64_t live_rows = 0;
  int64_t live_keys = 0;
  for (const Sequence& sequence : sequences) {
    live_rows += sequence.q_len;
    live_keys += sequence.kv_len;
  }

  Reference reference;
  const bool row_gaps = live_rows < problem.shape_of(Role::q)[kBatch] * call.q_rows;
  const bool key_gaps = live_keys < problem.shape_of(Role::k)[kBatch] * call.kv_rows;
  call.out = add_result(device, problem, Role::out, row_gaps, reference);
  call.lse = add_result(device, problem, Role::lse, row_gaps, reference);
  call.dq = add_result(device, problem, Role::dq, row_gaps, reference);
  call.dk = add_result(device, problem, Role::dk, key_gaps, reference);
  call.dv = add_result(device, problem, Role::dv, key_gaps, reference);
  call.addend_gradient = add_total(device, problem, program.addend, model, reference);
  call.sink_gradient = add_total(device, problem, program.sink, model, reference);
  if (!device.id().is_cuda()) reference::compute_on_cpu(call);
#ifdef ATTN_HAS_CUDA
  if (device.id().is_cuda()) reference::compute_on_cuda(device, call);
#endif
  return reference;
}

}  // namespace attn
