#include "judge/mean.hpp"

#include "judge/independence.hpp"

namespace attn {
namespace {

/// As with one key, a scale of 0, equal keys or equal values.
bool is_truly_mean(Device& device, const Problem& problem, const Tensors& tensors, bool on_device) {
  constexpr int64_t kMostElements = 1 << 23;
  constexpr double kNoDifference = 1e-3;  // Of the typical allowance.
  for (const Part& part : split(problem, kMostElements)) {
    const Fetched fetched = fetch(device, part, tensors, on_device);
    Problem level = part.problem;
    level.scale = 0;
    const ErrorModel model = ErrorModel::standard(problem);
    const Reference attention = compute_reference(device, part.problem, fetched.tensors, model);
    const Reference mean = compute_reference(device, level, fetched.tensors, model);
    const Comparison c = device.compare(mean.expected[Role::out].value, attention.expected[Role::out],
                                        largest_finite(DType::f32));
    if (c.typical.ratio > kNoDifference) return false;
  }
  return true;
}

}  // namespace

bool passes_as_mean(Device& device, const Problem& problem, const Tensors& tensors, bool on_device) {
  if (!tensors[Role::out] || tensors[Role::out].count() == 0 || problem.softmax_scale() == 0) return false;
  Problem forward = problem;
  forward.backward = false;
  Problem level = forward;
  level.scale = 0;
  Tensors out_alone = tensors;
  for (const Role role : kOutputs) out_alone[role] = role == Role::out ? out_alone[role] : TensorView{};
  // On ordinary inputs the sample settles it, at a small part of the cost.
  for (const bool sampled : {true, false}) {
    const Assessment as_mean = Assessor(device).assess(
        level, out_alone, {.on_device = on_device, .sampled = sampled, .until_wrong = true});
    if (as_mean.grade >= Grade::beyond_worst) return false;
    if (as_mean.grade == Grade::beyond_typical && !as_mean.marginal() &&
        looks_independent(device, as_mean, out_alone, on_device)) {
      return false;
    }
  }
  return !is_truly_mean(device, forward, out_alone, on_device);
}

}  // namespace attn
