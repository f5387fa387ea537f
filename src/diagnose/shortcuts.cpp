// The right mathematics in less precise arithmetic.
#include <fmt/format.h>

#include <algorithm>

#include "diagnose/causes.hpp"
#include "diagnose/roundings.hpp"

namespace attn::diagnosis {
namespace {

/// Whether the error of a result looks like rounding: unrelated to the value, to the error in the next
/// column, and to that in nearby rows. Lost or added keys give rows the same error, and a wrong scale follows
/// the value.
bool is_noise(const Refit& refit, Role role) {
  const Excerpt excerpt = refit.excerpt_of(role, 64);
  const Excerpt::Values& values = excerpt.given();
  const auto count = std::ssize(values.error);
  // Signs alone, so that no few elements decide.
  const auto agree = [&](const std::vector<double>& others, int64_t lag) {
    double sum = 0;
    double pairs = 0;
    for (int64_t i = lag; i < count; ++i) {
      const double product = values.error[i] * others[i - lag];
      if (product == 0 || !std::isfinite(values.allowance[i])) continue;
      if (lag > 0 && values.expected[i] == values.expected[i - lag]) continue;  // Equal values round alike.
      sum += product > 0 ? 1 : -1;
      ++pairs;
    }
    return std::abs(sum) > 0.1 * pairs + 3.5 * std::sqrt(pairs);
  };
  if (agree(values.expected, 0) || agree(values.error, 1)) return false;
  for (int64_t rows = 1; rows <= 4; ++rows) {
    if (agree(values.error, rows * excerpt.columns())) return false;
  }
  return true;
}

/// Where a kernel rounds on its way from Q and K to a score.
struct ScoreRoundings {
  bool q, product, scaled;
};

void round_scores(Reading& r, const ScoreRoundings& rounds) {
  const DType dtype = r.problem.dtype;
  const double scale = rounds.q ? 1 : r.problem.softmax_scale();
  if (rounds.q) round_scaled(r, Role::q, r.problem.softmax_scale(), r.problem.softmax_scale());
  r.add_edit([=](Program& program) {
    const auto round = [&](bool wanted, const Term& x) {
      return wanted ? Term::of(Op::round, {x}, dtype) : x;
    };
    const Term given = Term::of(Op::score);
    const Term score = round(rounds.scaled, round(rounds.product, given / scale) * scale);
    program.score = round(rounds.scaled || !rounds.product, substituted(program.score, {{Op::score, score}}));
  });
}

/// A score that overflows leaves no finite result to explain. One so large that rounding levels its row does
/// what a clamp or a finite stand-in for -inf does.
bool has_telling_scores(Reading r) {
  constexpr double kLevellingError = 128;
  r.keep_results({});
  const DType dtype = r.problem.dtype;
  return r.problem.softmax_scale() != 0 &&
         std::ranges::all_of(host_values(*r.device, r.compute().expected[Role::lse].value), [&](double lse) {
           return lse == kHidden || std::abs(round_to(dtype, lse)) * unit_roundoff(dtype) < kLevellingError;
         });
}

double share_with_rounded_scores(const Refit& refit, const Excerpt& excerpt) {
  const Reading given = excerpt.cut(refit.given());
  double share = 1;
  if (!has_telling_scores(given)) return share;
  for (const ScoreRoundings& rounds :
       {ScoreRoundings{false, true, true}, {false, true, false}, {false, false, false}, {true, true, true}}) {
    if (!refit.open()) break;
    Reading part = given;
    round_scores(part, rounds);
    share = std::min(share, excerpt.share_left(excerpt.values_of(part)));
  }
  return share;
}

/// A kernel's product may fall on the other side of a tie than the exact one, so the same roundings fit only
/// most rows. They are the evidence, and a wider allowance judges.
void try_rounded_scores(Refit& refit) {
  double share = share_with_rounded_scores(refit, refit.forward_focus());
  // Where the rounding of out itself drowns that of the scores, a gradient may still show it.
  if (share > kShareOfOtherRoundings && share < 1 && is_gradient(refit.focus().role())) {
    share = share_with_rounded_scores(refit, refit.focus());
  }
  if (share > kShareOfOtherRoundings) return;
  Reading reading = refit.given();
  allow_rounded_scores(reading);
  refit.offer_unscreened(
      {Cause::scores_in_16_bits,
       fmt::format("the scores are rounded to {} before the softmax", name_of(reading.problem.dtype))},
      reading, share < 0.25);
}

/// The order of a sum is not known, so here the evidence is that the error looks like rounding.
void try_narrow_sums(Refit& refit) {
  if (!refit.open() || refit.is_wrong(Role::lse)) return;
  Reading reading = refit.given();
  const Problem& p = reading.problem;
  allow_narrow_sums(reading, refit.inputs());
  for (const Role role : kOutputs) {
    if (!refit.is_wrong(role)) continue;
    const Comparison& given = *refit.comparisons()[role];
    if (refit.beyond_worst() && given.worst.ratio <= 1 && is_diffuse(given)) continue;
    if (!is_diffuse(given) || !(refit.keys_repeat() || is_noise(refit, role))) return;
  }
  refit.offer_unscreened({Cause::sums_in_16_bits,
                          fmt::format("the error is that of sums kept in {}, not fp32", name_of(p.dtype))},
                         reading);
}

}  // namespace

void try_rounded_operands(Refit& refit) {
  std::vector<std::pair<Diagnosis, Change>> readings;
  for (const Rounding& rounding : operand_roundings(refit.problem()))
    readings.emplace_back(rounding.cause, [apply = rounding.apply](Reading& r) { r.late_change = apply; });
  refit.offer_rivals(readings, kShareOfOtherRoundings);
}

/// Truncation loses half a unit in the last place on average, which is 0.72 u of a value.
void try_truncation(Refit& refit) {
  if (refit.problem().dtype == DType::f32) return;
  const double mean_loss = refit.given().model.output / (2 * M_LN2);
  for (const int truncations : {1, 2}) {
    refit.offer(
        {Cause::truncation, truncations == 1 ? "results are rounded toward zero, not to nearest"
                                             : "P and the results are rounded toward zero, not to nearest"},
        [=](Reading& r) {
          r.model.output *= 1.5;
          r.late_change = [=](Reading& part) {
            for (const Role role : {Role::out, Role::dq, Role::dk, Role::dv}) {
              part.multiply(role, DType::f32, 1 + truncations * mean_loss);
            }
          };
        });
  }
}

void try_wider_allowances(Refit& refit) {
  if (size_of(refit.problem().dtype) != 2 || refit.may_be_rounding()) return;
  try_rounded_scores(refit);
  if (!refit.answer()) try_rounded_dp(refit);
  if (!refit.answer()) try_narrow_sums(refit);
}

}  // namespace attn::diagnosis
