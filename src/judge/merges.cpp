#include "judge/merges.hpp"

#include <algorithm>

#include "attention/slots.hpp"

namespace attn {
namespace {

/// The difference, its product with t, and t itself are rounded, and a sigmoid is good to two roundings.
constexpr double kRoundings = 5;

double largest_live_value(Device& device, const Problem& problem, const TensorView& v) {
  double largest = 0;
  for (const RowBlock& block : live_blocks(problem, Role::v))
    largest = std::max(largest, device.largest(block.of(v)));
  return largest;
}

}  // namespace

void allow_for_merges(Device& device, Problem problem, const Tensors& tensors, ErrorModel model,
                      Comparison& comparison) {
  if (comparison.typical.count + comparison.worst.count == 0 || comparison.non_finite > 0) return;
  if (is_scaled(problem.dtype)) return;
  const double room =
      kRoundings * unit_roundoff(DType::f32) * largest_live_value(device, problem, tensors[Role::v]);
  const auto may_fit = [room](const Excess& excess) {
    return excess.count == 0 || std::abs(excess.actual - excess.expected) * (1 - 1 / excess.ratio) <= room;
  };
  if (!may_fit(comparison.typical) || !may_fit(comparison.worst)) return;
  problem.backward = false;
  model.output_underflow += room;
  const TensorView& out = tensors[Role::out];
  comparison = device.compare(out, compute_reference(device, problem, tensors, model).expected[Role::out],
                              largest_finite(out.dtype));
}

}  // namespace attn
