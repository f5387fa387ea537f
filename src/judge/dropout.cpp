#include <fmt/format.h>

#include "core/text.hpp"
#include "core/thresholds.hpp"
#include "judge/readout.hpp"

namespace attn {
namespace {

/// Kernels round the rate to 1/256.
constexpr double kQuantum = 1.0 / 256;

struct Share {
  int64_t hits = 0;
  int64_t total = 0;

  void add(bool hit) {
    hits += hit ? 1 : 0;
    ++total;
  }
  double value() const { return static_cast<double>(hits) / static_cast<double>(total); }
  /// The last term covers the heavier tail of small counts.
  bool departs_from(double expected, double slack) const {
    const auto n = static_cast<double>(total);
    return total > 0 &&
           std::abs(value() - expected) >
               slack + threshold::kDropoutDeviations * std::sqrt(expected * (1 - expected) / n) + 16 / n;
  }
};

double chance_agreement(double rate) { return rate * rate + (1 - rate) * (1 - rate); }

Finding bad_dropout(const char* key, std::string message) {
  return {.code = Code::bad_dropout,
          .message = std::move(message),
          .tensor = "out",
          .key = key,
          .pass = Pass::forward};
}

/// How often an element's fate is that of its neighbour along an axis. No element is in two pairs.
Share agreement_along(const Weights& weights, int axis) {
  Dims step{};
  step[axis] = 1;
  const int64_t apart = weights.at(step);
  Share share;
  for (int64_t i = 0; i + apart < std::ssize(weights.values); ++i) {
    const int64_t position = i / apart % weights.size[axis];
    if (position % 2 != 0 || position + 1 == weights.size[axis]) continue;
    if (weights.visible[i] == Sight::seen && weights.visible[i + apart] == Sight::seen) {
      share.add((weights.values[i] != 0) == (weights.values[i + apart] != 0));
    }
  }
  return share;
}

}  // namespace

std::optional<Finding> judge_dropout(const Problem& problem, const Weights& weights) {
  Share dropped;
  for (size_t i = 0; i < weights.values.size(); ++i) {
    if (weights.visible[i] == Sight::seen) dropped.add(weights.values[i] == 0);
  }
  constexpr std::array kAxisNames{"batch entries", "heads", "rows"};
  // A rate that is far off also makes neighbours agree, and is the better name for the fault.
  for (int axis = 0; axis <= kRow && dropped.total > 0 && !dropped.departs_from(problem.dropout, 0.1);
       ++axis) {
    const Share same = agreement_along(weights, axis);
    const double chance = chance_agreement(dropped.value());
    if (!same.departs_from(chance, 0.02) || same.value() < (1 + chance) / 2) continue;
    return bad_dropout(
        kAxisNames[axis],
        fmt::format(
            "neighbouring {} share their dropout mask: {:.1f}% of it agrees, where chance gives {:.1f}%",
            kAxisNames[axis], 100 * same.value(), 100 * chance));
  }
  if (!dropped.departs_from(problem.dropout, kQuantum)) return std::nullopt;
  Finding finding =
      bad_dropout("rate", fmt::format("dropout removes {:.1f}% of {}, not {:.1f}%", 100 * dropped.value(),
                                      counted(dropped.total, "weight"), 100 * problem.dropout));
  if (dropped.hits == 0)
    finding.name_cause(Cause::dropout_ignored, "dropout has no effect: no weight is dropped");
  return finding;
}

std::optional<Finding> judge_dropout_seeds(const Problem& problem, const Weights& first, const Weights& again,
                                           const Weights& reseeded) {
  int64_t kept = 0;
  bool follows_seed = false;
  bool drops = false;
  for (size_t i = 0; i < first.values.size(); ++i) {
    if (first.visible[i] != Sight::seen) continue;
    if (again.values[i] != 0 && first.values[i] == 0)
      return bad_dropout(kUnrepeatableDropout, "one seed gives two different dropout masks");
    drops = drops || first.values[i] == 0;
    kept += again.values[i] != 0 ? 1 : 0;
    follows_seed = follows_seed || (again.values[i] != 0) != (reseeded.values[i] != 0);
  }
  // Another seed keeps all the same weights with a probability of about exp(-kept * rate).
  if (follows_seed || !drops || static_cast<double>(kept) * (problem.dropout - kQuantum) < 30)
    return std::nullopt;
  return bad_dropout("seed", "two seeds give the same dropout mask");
}

}  // namespace attn
