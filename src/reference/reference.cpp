#include "reference/reference.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numbers>
#include <stdexcept>

#include "reference/weights.hpp"

namespace attn {
namespace {

using reference::Band;
using reference::Call;

/// Hopper's fp8 tensor cores add 32 products at a time, and cut each to 13 bits below the sum's leading one.
constexpr double kFp8SumRoundoff = 0x1p-13;
constexpr double kFp8SumWidth = 32;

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
  return used;
}

Call describe_call(const Problem& problem, const Tensors& inputs, const ErrorModel& model,
                   const Departure& departure) {
  const auto reach = [](int64_t window) {
    return window < 0 ? Band::kUnbounded : std::min(window, Band::kUnbounded);
  };
  const bool loses_keys = departure.lost_rows_begin < departure.lost_rows_end &&
                          departure.lost_keys_begin < departure.lost_keys_end;
  return {
      .inputs = used_inputs(problem, inputs),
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
      .hidden_mark = problem.bias == DType::boolean ? (problem.seen_mark() ? 0 : 1) : -reference::kInfinity,
      .bottom_right = problem.align == Align::bottom_right,
      .left = reach(problem.window_left),
      .right = problem.causal ? 0 : reach(problem.window_right),
      .scale = problem.softmax_scale(),
      .softcap = problem.softcap,
      .keep_scale = 1 / (1 - problem.dropout),
      .lse_unit = problem.lse_base_2 ? std::numbers::log2e : 1,
      .gradient_floor =
          model.probability_underflow / std::clamp(std::abs(problem.softmax_scale()), 0x1p-200, 1.0),
      .backward = problem.backward,
      .plain = problem.softcap == 0 && !problem.bias && !problem.alibi && problem.dropout == 0 &&
               model.score == 0 && !loses_keys,
      .model = model,
      .departure = departure};
}

}  // namespace

ErrorModel ErrorModel::standard(const Problem& problem) {
  const DType output = problem.dtype_of(Role::out);
  const bool fp8 = problem.dtype == DType::e4m3;
  const double roundoff = fp8 ? kFp8SumRoundoff : reference::kSingleRoundoff;
  const auto length = static_cast<double>(std::max({problem.q_len, problem.kv_len, int64_t{1}}));
  const double steps = fp8 ? std::ceil(length / kFp8SumWidth) : length;
  return {.output = unit_roundoff(output),
          .output_underflow = underflow_step(output),
          .probability = unit_roundoff(problem.dtype),
          .probability_underflow = underflow_step(problem.dtype),
          .product = (fp8 ? 2 : 8) * roundoff,
          .random_sum = roundoff * std::sqrt(steps) / 2,
          .one_sided_sum = std::min(roundoff * length, 1.0) / 2};
}

Reference compute_reference(Device& device, const Problem& problem, const Tensors& inputs,
                            const ErrorModel& model, const Departure& departure) {
  Call call = describe_call(problem, inputs, model, departure);
  std::vector<Sequence> sequences(problem.batch);
  int64_t live_rows = 0;
  int64_t live_keys = 0;
  for (int64_t i = 0; i < problem.batch; ++i) {
    sequences[i] = problem.sequence(i);
    live_rows += sequences[i].q_len;
    live_keys += sequences[i].kv_len;
  }
  call.sequences = sequences.data();
  call.block_table = problem.block_table.data();

  Reference reference;
  const bool row_gaps = live_rows < problem.shape_of(Role::q)[kBatch] * call.q_rows;
  const bool key_gaps = live_keys < problem.shape_of(Role::k)[kBatch] * call.kv_rows;
  call.out = add_result(device, problem, Role::out, row_gaps, reference);
  call.lse = add_result(device, problem, Role::lse, row_gaps, reference);
  call.dq = add_result(device, problem, Role::dq, row_gaps, reference);
  call.dk = add_result(device, problem, Role::dk, key_gaps, reference);
  call.dv = add_result(device, problem, Role::dv, key_gaps, reference);
  if (!device.id().is_cuda()) reference::compute_on_cpu(call);
#ifdef ATTN_HAS_CUDA
  if (device.id().is_cuda()) reference::compute_on_cuda(device, call);
#endif
  return reference;
}

}  // namespace attn
