#include "reference/rounded_operands.hpp"

#include <algorithm>

#include "attention/computes.hpp"
#include "attention/slots.hpp"
#include "reference/allowance.hpp"

namespace attn::reference {
namespace {

/// Of the finite elements in the live rows.
struct Sizes {
  double largest = 0;
  double largest_norm = 0;  ///< Of a row.
  double squares = 0;
  double count = 0;

  /// Whether a few columns may carry a row's products. Normal values stay below six standard deviations.
  bool has_peaks() const { return largest * largest * count > 36 * squares || largest > 0.85 * largest_norm; }
};

Sizes sizes_of(Device& device, const Problem& problem, const TensorView& tensor, Role role) {
  Sizes sizes;
  if (tensor.count() == 0) return sizes;
  // One copy serves many small pages.
  const std::vector<RowBlock> blocks = live_blocks(problem, role);
  const Tensor whole = blocks.size() > 64 ? device.to_host(tensor) : Tensor{};
  for (const RowBlock& block : blocks) {
    const Tensor part = whole.view ? Tensor{{}, block.of(whole.view)} : device.to_host(block.of(tensor));
    const int64_t columns = part.view.size[kColumn];
    for (int64_t first = 0; first < part.view.count(); first += columns) {
      const int64_t begin = part.view.offset(unflatten(first, part.view.size));
      double squares = 0;
      for (int64_t i = begin; i < begin + columns; ++i) {
        const double value = load(part.view.data, part.view.dtype, i);
        if (!std::isfinite(value)) continue;
        sizes.largest = std::max(sizes.largest, std::abs(value));
        squares += value * value;
      }
      sizes.largest_norm = std::max(sizes.largest_norm, std::sqrt(squares));
      sizes.squares += squares;
      sizes.count += static_cast<double>(columns);
    }
  }
  return sizes;
}

/// Elements share a step with larger ones, so a score's error does not shrink with its own rows' norms.
void allow_for_integer_scores(double step, double scale, const Sizes& q, const Sizes& k, ErrorModel& model) {
  const double error =
      step / std::sqrt(12.0) * std::hypot(q.largest * k.largest_norm, k.largest * q.largest_norm);
  if (error == 0) return;
  model.probability += std::min(scale * error, 1.0);
  model.product += 1.5 * error / (q.largest_norm * k.largest_norm);
  if (scale * error > kUncheckedAbove) model.product = kLargestScoreError;
}

}  // namespace

void allow_for_formats(const Problem& problem, ErrorModel& model) {
  const auto [qk, p, v] = computes_of(problem);
  model.product += qk.roundoff / std::sqrt(static_cast<double>(problem.head_dim));
  model.probability = std::max(model.probability, p.roundoff) + v.roundoff;
  model.probability_underflow = std::max({model.probability_underflow, p.underflow, p.step / 2});
  model.output_underflow += v.underflow;
}

void allow_for_peaks(Device& device, const Problem& problem, const Tensors& inputs, ErrorModel& model) {
  const auto [qk, p, v] = computes_of(problem);
  const auto sizes = [&](Role role) { return sizes_of(device, problem, inputs[role], role); };
  if (v.step > 0) model.output_underflow += v.step / 2 * sizes(Role::v).largest;
  if (qk == Grid{}) return;
  const Sizes q = sizes(Role::q);
  const Sizes k = sizes(Role::k);
  if (qk.step > 0) return allow_for_integer_scores(qk.step, std::abs(problem.softmax_scale()), q, k, model);
  // The errors of many columns partly cancel. Where one column carries a score, or all are cut, they do not.
  if (qk.is_cut || q.has_peaks() || k.has_peaks()) model.score += qk.roundoff;
}

}  // namespace attn::reference
