#include "judge/narrow_lse.hpp"

#include <algorithm>
#include <cmath>

#include "reference/reference.hpp"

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

}  // namespace attn
