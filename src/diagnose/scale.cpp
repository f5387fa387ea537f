// A wrong scale of the scores or of what a score function adds to them, and a wrong factor on a result.
#include <fmt/format.h>

#include <cstdlib>

#include "core/text.hpp"
#include "diagnose/causes.hpp"

namespace attn::diagnosis {
namespace {

using SetScale = void (*)(Reading&, double);

void set_softmax_scale(Reading& r, double scale) { r.problem.scale = scale; }

void scale_score_function(Reading& r, double factor) {
  const Term score = Term::of(Op::score);
  const Term logit = r.problem.score_mod.term.value();
  r.problem.score_mod.term = select(equal(logit, kHidden), kHidden, score + (logit - score) * factor);
}

/// The least-squares scale of one reading, on an excerpt. `weighted` counts errors in allowances, which holds
/// only near the scale given.
class ScaleFit {
 public:
  ScaleFit(const Excerpt& excerpt, Reading reading, bool weighted = false, SetScale set = set_softmax_scale)
      : excerpt_(excerpt), reading_(excerpt.cut(std::move(reading))), weighted_(weighted), set_(set) {}

  struct Point {
    double scale;
    std::vector<double> error;
    double squares = 0;
  };

  Point at(double scale) {
    Reading scaled = reading_;
    set_(scaled, scale);
    Point point{scale, excerpt_.values_of(scaled).error};
    for (size_t i = 0; i < point.error.size(); ++i) {
      const double allowance = excerpt_.given().allowance[i];
      if (weighted_ || std::isinf(allowance)) point.error[i] /= allowance;
      point.squares += point.error[i] * point.error[i];
    }
    return point;
  }

  /// Gauss-Newton steps, with the derivative taken between the last two points.
  Point refine(Point best) {
    Point other = at(best.scale == 0 ? 1e-3 : best.scale * 1.001);
    for (int step = 0; step < 10; ++step) {
      double along = 0;
      double length = 0;
      for (size_t i = 0; i < best.error.size(); ++i) {
        const double change = other.error[i] - best.error[i];
        along -= best.error[i] * change;
        length += change * change;
      }
      const double next = best.scale + (other.scale - best.scale) * along / length;
      if (!(along * along > 1e-3 * length * best.squares) || !std::isfinite(next)) break;
      other = at(next);
      if (other.squares < best.squares) std::swap(best, other);
    }
    return best;
  }

  /// The value with the fewest digits that fits as well as `best`.
  double shortest(const Point& best) {
    for (int digits = 2; digits < 9; ++digits) {
      const double rounded = std::strtod(fmt::format("{:.{}g}", best.scale, digits).c_str(), nullptr);
      if (is_as_good(at(rounded), best)) return rounded;
    }
    return best.scale;
  }

  static bool is_as_good(const Point& point, const Point& best) {
    return point.squares <= best.squares * (1.05 + 4.0 / static_cast<double>(best.error.size()));
  }

 private:
  const Excerpt& excerpt_;
  Reading reading_;
  bool weighted_;
  SetScale set_;
};

struct KnownScale {
  double value;
  const char* meaning;
};

/// `also` names the reading's other departure, if it has one.
void try_fitted_scale(Refit& refit, const std::optional<Diagnosis>& also, const Change& change) {
  if (!refit.open() || has_few_weights(refit.problem())) return;
  const double asked = refit.problem().softmax_scale();
  const auto size = static_cast<double>(refit.problem().head_dim);
  const KnownScale starts[] = {{asked, ""},
                               {1 / std::sqrt(size), ": 1/sqrt(head size)"},
                               {1, ": the scores are not scaled"},
                               {1 / size, ": 1/head size"},
                               {-asked, ": its sign is lost"},
                               {asked * M_LN2, ": exp2 is used without the factor log2(e)"},
                               {asked * M_LOG2E, ": the factor log2(e) is used with exp"}};
  Reading reading = refit.given();
  change(reading);
  ScaleFit fit(refit.forward_focus(), reading);
  const ScaleFit::Point unchanged = fit.at(asked);
  ScaleFit::Point start = unchanged;
  const char* meaning = "";
  for (const KnownScale& known : starts) {
    if (known.value == asked) continue;
    if (ScaleFit::Point point = fit.at(known.value); point.squares < start.squares) {
      start = std::move(point);
      meaning = known.meaning;
    }
  }
  const ScaleFit::Point best = fit.refine(start);
  const auto offer = [&](double scale, const char* why) {
    const std::string text = fmt::format("a scale of {:.7g}, not {:.7g}{}", scale, asked, why);
    const std::string flag = fmt::format("--scale {:.9g}", scale);
    const bool alone = !also;
    refit.offer({alone ? Cause::wrong_scale : also->cause,
                 alone ? matches("with " + text) : also->text + " and " + text,
                 alone ? flag : also->flags + " " + flag},
                [&](Reading& r) {
                  change(r);
                  r.problem.scale = scale;
                });
  };
  if (!(best.squares < (refit.beyond_worst() ? 0.98 : 0.9) * unchanged.squares)) return;
  reading.problem.scale = best.scale;
  if (refit.is_promising(reading)) {
    if (!also && std::abs(best.scale) < 1e-4 * std::abs(asked)) {
      refit.offer({Cause::levelled_logits,
                   "the result is the mean of V: all keys weigh the same, as after a clamp of the logits or "
                   "a scale of 0"},
                  [](Reading& r) { r.problem.scale = 0; });
    }
    ScaleFit::is_as_good(start, best) ? offer(start.scale, meaning) : offer(fit.shortest(best), "");
  }
  // With large logits the LSE or a gradient asks for more digits than out can give.
  for (const Role role : {Role::lse, Role::dv, Role::dq}) {
    if (!refit.open() || !refit.is_wrong(role) || also) continue;
    const Excerpt excerpt = refit.excerpt_of(role, 16);
    ScaleFit finer(excerpt, reading, true);
    return offer(finer.shortest(finer.refine(finer.at(best.scale))), "");
  }
}

}  // namespace

void try_scales(Refit& refit) {
  const Problem& p = refit.problem();
  if (const double usual = 1 / std::sqrt(static_cast<double>(p.head_dim)); usual != p.softmax_scale()) {
    refit.offer({Cause::scale_ignored,
                 matches("with the default scale, 1/sqrt(head size): the scale given is ignored")},
                [](Reading& r) { r.problem.scale.reset(); });
  }
  try_fitted_scale(refit, std::nullopt, [](Reading&) {});
  if (p.causal || !refit.beyond_worst()) return;
  // Saved tensors often come with neither setting.
  for (const auto& [cause, change] : other_causal_readings(p)) {
    if (cause.cause == Cause::causal) try_fitted_scale(refit, cause, change);
  }
}

void try_score_factor(Refit& refit) {
  if (!refit.problem().score_mod || has_few_weights(refit.problem())) return;
  ScaleFit fit(refit.forward_focus(), refit.given(), false, scale_score_function);
  const double factor = fit.shortest(fit.refine(fit.at(1)));
  if (factor == 1) return;
  refit.offer(
      {Cause::score_mod_scaled,
       matches(fmt::format("in which the score function changes each score {:.4g} times as much", factor))},
      [factor](Reading& r) { scale_score_function(r, factor); });
}

void try_factors(Refit& refit) {
  PerRole<double> factors;
  std::vector<std::string> parts;
  for (const Role role : kOutputs) {
    if (!refit.is_wrong(role) || role == Role::lse) continue;
    const Comparison& c = *refit.comparisons()[role];
    const double factor = 1 + c.error_dot_expected / c.expected_squares;
    // Many small faults look like a factor near 1.
    if (!(std::abs(factor - 1) > 0.03 && std::abs(factor) > 1e-6)) continue;
    factors[role] = factor;
    parts.push_back(fmt::format("{} is {:.3g} times the right value", name_of(role), factor));
  }
  if (factors[refit.focus().role()] == 0 || refit.comparisons()[refit.focus().role()]->checked < 8) return;
  refit.offer(
      {Cause::constant_factor, listed(parts)},
      [&](Reading& r) {
        r.late_change = [factors](Reading& part) {
          for (const Role role : kOutputs) {
            if (factors[role] != 0) part.multiply(role, DType::f32, 1 / factors[role]);
          }
        };
      },
      0.05);
}

}  // namespace attn::diagnosis
