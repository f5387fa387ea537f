#include "triage/failure.hpp"

#include <algorithm>
#include <cmath>

#include "core/thresholds.hpp"

namespace attn {
namespace {

Manner manner_of(const Observation& observation) {
  const Code code = observation.finding.value().code;
  if (code == Code::hang) return Manner::hang;
  if (observation.fatal) return Manner::fault;
  const bool of_values = code == Code::mismatch || code == Code::wrong_mask ||
                         code == Code::non_finite_output || code == Code::stale_read;
  return of_values ? Manner::values : Manner::other;
}

/// These say what is wrong, whatever it takes to bring them out.
bool names_itself(Code code) {
  return code == Code::hang || code == Code::launch_failed || code == Code::exception || code == Code::race ||
         code == Code::bad_dropout || code == Code::invalid_output || code == Code::nan_swallowed ||
         code == Code::history_dependent || code == Code::low_precision;
}

}  // namespace

Symptom symptom_of(const Observation& observation) {
  const Finding& finding = observation.finding.value();
  PerRole<double> excess;
  for (const Figures& of : observation.figures) excess[parse_role(of.tensor).value()] = of.typical;
  return {.code = finding.code,
          .manner = manner_of(observation),
          .pass = finding.pass.value_or(Pass::forward),
          .tensor = parse_role(finding.tensor),
          .cause = finding.fit,
          .size = finding.size,
          .excess = excess,
          .detail = finding.fit ? "" : finding.key};
}

bool look_alike(const Symptom& a, const Symptom& b) {
  // A slight fault of the forward pass can show in a gradient first.
  const bool one_cause = a.cause && a.cause == b.cause && !a.has_pattern();
  if (a.manner != b.manner || (a.pass != b.pass && !one_cause)) return false;
  if (a.manner != Manner::other) return true;
  const bool one_per_tensor = a.code == Code::out_of_bounds || a.code == Code::input_modified;
  return a.code == b.code && a.detail == b.detail && (a.tensor == b.tensor || !one_per_tensor);
}

bool differ_in_cause(const Symptom& a, const Symptom& b) {
  // A factor for each head is a constant one in a case of few heads.
  return a.cause && b.cause && a.cause != b.cause && !(is_factor(*a.cause) && is_factor(*b.cause));
}

bool is_far_larger(const Symptom& a, const Symptom& b) {
  using threshold::kFarLarger;
  if (a.manner != Manner::values || b.manner != Manner::values || b.has_nan()) return false;
  if (a.has_nan()) return true;
  if (!a.size || !b.size || b.code == Code::non_finite_output) return false;
  if (a.size->keys > 0 && b.size->keys > 0) return a.size->keys > kFarLarger * b.size->keys;
  // A mask that is wrong beside a right output has no error to compare.
  if (b.size->elements == 0) return false;
  // The same few wrong elements are a larger share of a smaller result.
  const auto each = [](const Size& size) { return size.error / std::sqrt(size.share); };
  if (static_cast<double>(a.size->elements) <= kFarLarger * static_cast<double>(b.size->elements) &&
      a.size->share > kFarLarger * b.size->share && each(*a.size) <= kFarLarger * each(*b.size))
    return false;
  // The LSE has a scale of its own.
  if (a.tensor && a.tensor != b.tensor && (a.tensor == Role::lse || b.tensor == Role::lse))
    return b.excess[*a.tensor] > 0 &&
           a.excess[*a.tensor] > kFarLarger * kFarLarger * std::max(b.excess[*a.tensor], 1.0);
  // An error that is added stays as it is when the values shrink, and one that multiplies keeps its share.
  return a.size->error > kFarLarger * b.size->error && a.size->relative > kFarLarger * b.size->relative;
}

bool Failure::is_slight() const {
  const Symptom seen = symptom();
  const bool is_measured = seen.code == Code::mismatch || seen.code == Code::low_precision;
  return is_measured && largest_typical(observation.figures) < threshold::kSlightError;
}

bool Failure::is_needed(Trait trait) const { return std::ranges::count(needs, trait) > 0; }

std::optional<Trait> Failure::blamed() const {
  const bool of_call = !needs.empty() && rule_of(needs[0]).is_of_call();
  return of_call && !names_itself(observation.finding.value().code) ? std::optional(needs[0]) : std::nullopt;
}

Reach reach_of(std::span<const Trait> needs, const Trial& trial, const Plain& plain) {
  Reach reach = Reach::ordinary;
  for (const Trait trait : needs) reach = std::max(reach, reach_of(trait, trial, plain));
  return reach;
}

}  // namespace attn
