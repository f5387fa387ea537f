#include "judge/lse.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace attn {

Tensor unround_lse(Device& device, Problem problem, const Tensors& inputs, const TensorView& lse,
                   DType dtype) {
  problem.backward = false;
  const Reference reference = compute_reference(device, problem, inputs, ErrorModel::standard(problem));
  const Tensor expected = device.to_host(reference.expected[Role::lse].value);
  const Tensor values = device.to_host(lse);
  // The sum, its logarithm, the largest logit and their total may each be rounded.
  const double log_sum = std::log2(static_cast<double>(std::max<int64_t>(problem.kv_len, 1)));
  for (int64_t i = 0; i < values.view.count(); ++i) {
    const Dims index = unflatten(i, values.view.size);
    const double actual = values.view.at(index);
    const double right = expected.view.at(index);
    if (!std::isfinite(right) || std::isnan(actual)) continue;
    const double room = 2 * unit_roundoff(dtype) * (std::abs(right) + log_sum + 1);
    const bool overflows =
        std::abs(right) + room > largest_finite(dtype) && std::isinf(actual) && actual * right > 0;
    values.view.set(index, overflows ? right : std::clamp(right, actual - room, actual + room));
  }
  Tensor unrounded = device.make_tensor(lse.dtype, lse.size);
  device.copy_from_host(unrounded.view, values.view);
  return unrounded;
}

Tensor lse_by_distance(Device& device, const Problem& problem, const Tensors& tensors) {
  const Tensor slopes = device.to_host(tensors[Role::alibi_slopes]);
  const Tensor values = device.to_host(tensors[Role::lse]);
  const BandRule band = lower(problem).band;
  const double unit = problem.lse_base_2 ? std::numbers::log2e : 1;
  for (int64_t i = 0; i < problem.batch * problem.heads; ++i) {
    const Sequence s = problem.sequence(i / problem.heads);
    const int64_t head = i % problem.heads;
    const int64_t diagonal = band.of(s.q_len, s.kv_len).diagonal;
    const double slope = unit * slopes.view.at({i / problem.heads, head, 0, 0});
    for (int64_t row = 0; row < s.q_len; ++row) {
      const Dims at{s.q_batch, head, s.q_begin + row, 0};
      values.view.set(at, values.view.at(at) - slope * static_cast<double>(row + diagonal));
    }
  }
  Tensor moved = device.make_tensor(values.view.dtype, values.view.size);
  device.copy_from_host(moved.view, values.view);
  return moved;
}

bool counts_alibi_by_key(Device& device, const Problem& problem, const Tensors& tensors,
                         const Reference& reference) {
  if (!problem.alibi || !problem.causal || !tensors[Role::lse]) return false;
  const auto compare = [&](const TensorView& lse) {
    return device.compare(lse, reference.expected[Role::lse], largest_finite(lse.dtype));
  };
  const Comparison as_given = compare(tensors[Role::lse]);
  return as_given.typical.count > 0 &&
         compare(lse_by_distance(device, problem, tensors).view).error_squares < as_given.error_squares / 4;
}

}  // namespace attn
