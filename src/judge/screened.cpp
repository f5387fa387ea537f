#include "judge/screened.hpp"

#include <algorithm>
#include <set>

#include "core/thresholds.hpp"
#include "judge/parts.hpp"
#include "screen/screen.hpp"

namespace attn {
namespace {

/// Then its size goes into a finding.
bool may_be_shrunk(const Comparison& out, const ErrorModel& model) {
  return out.error_dot_expected < -threshold::kShrinkage / 2 * model.output * out.expected_squares;
}

}  // namespace

std::optional<PerRole<Comparison>> compare_by_screen(Device& device, Problem problem, const Tensors& tensors,
                                                     const ErrorModel& model) {
  if (!is_worth_screening(problem) || !can_screen(device, problem)) return std::nullopt;
  Screening screening = screen(device, problem, tensors, model);
  if (!is_scaled(problem.dtype) && may_be_shrunk(screening.results[Role::out], model)) return std::nullopt;

  std::set<std::pair<int64_t, int64_t>> heads;
  for (const auto& [sequence, kv_head] : screening.doubtful)
    heads.emplace(separate_entries(problem) > 1 ? sequence : 0, kv_head);
  if (std::ssize(heads) * kHeadsPerDoubt > separate_entries(problem) * problem.kv_heads) return std::nullopt;
  problem.cut = {};  // The parts below are cut from these tensors.
  for (const auto& [entry, kv_head] : heads) {
    const Part part = one_head(problem, entry, kv_head);
    const Tensors cut = part.cut(tensors);
    const Reference reference = compute_reference(device, part.problem, cut, model);
    for (const Role role : kOutputs) {
      if (!cut[role]) continue;
      const Comparison exact =
          device.compare(cut[role], reference.expected[role], largest_finite(cut[role].dtype));
      if (exact.typical.count + exact.worst.count + exact.non_finite + exact.unchecked + exact.lost_nans > 0)
        return std::nullopt;
      Comparison& all = screening.results[role];
      if (!std::isfinite(all.expected_squares + all.allowance_squares + all.error_dot_expected))
        return std::nullopt;
      all.typical.ratio = std::max(all.typical.ratio, exact.typical.ratio);
      all.worst.ratio = std::max(all.worst.ratio, exact.worst.ratio);
    }
  }
  return screening.results;
}

}  // namespace attn
