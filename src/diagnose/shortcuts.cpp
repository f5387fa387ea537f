// The right mathematics in less precise arithmetic.
#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "diagnose/causes.hpp"

namespace attn::diagnosis {
namespace {

constexpr std::array kOperands{Role::q, Role::k, Role::v, Role::dout};
/// Roundings that cannot be repeated, those of P and of the result, leave part of the error.
constexpr double kShareOfOtherRoundings = 0.75;

/// Rounds `role` times `factor` to the problem's dtype, and takes the factor out of the scale.
void round_scaled(Reading& r, Role role, double factor) {
  if (role == Role::k) r.gather_pages();
  r.multiply(role, r.problem.dtype, factor);
  r.problem.scale = r.problem.softmax_scale() / factor;
  // The reference now differentiates by the scaled tensor.
  r.multiply(role == Role::q ? Role::dq : Role::dk, DType::f32, 1 / factor);
  if (!r.problem.backward) return;
  // The other gradient may be formed from either the rounded tensor or the given one.
  r.model.probability *= 2;
  r.model.output_underflow /= std::min(std::abs(factor), 1.0);
}

void try_scaled_operands(Refit& refit) {
  const double scale = refit.problem().softmax_scale();
  if (scale == 0) return;
  const auto offer = [&](const char* what, double q_factor, double k_factor) {
    refit.offer(
        {Cause::scaled_in_16_bits,
         fmt::format("{} is rounded to {} before the product", what, name_of(refit.problem().dtype))},
        [=](Reading& r) {
          r.late_change = [=](Reading& part) {
            if (q_factor != 1) round_scaled(part, Role::q, q_factor);
            if (k_factor != 1) round_scaled(part, Role::k, k_factor);
          };
        },
        kShareOfOtherRoundings);
  };
  offer("Q times the scale", scale, 1);
  offer("Q times the scale and log2(e)", scale * M_LOG2E, 1);
  offer("K times the scale", 1, scale);
  offer("K times the scale and log2(e)", 1, scale * M_LOG2E);
  if (scale > 0) offer("each of Q and K times the root of the scale", std::sqrt(scale), std::sqrt(scale));
}

void try_narrow_operands(Refit& refit) {
  const auto offer = [&](Cause key, const char* text, double roundoff, double (*narrow)(double)) {
    refit.offer(
        {key, text},
        [=](Reading& r) {
          r.model.probability = r.model.output = roundoff;
          r.late_change = [narrow](Reading& part) {
            part.gather_pages();
            for (const Role role : kOperands)
              part.map(role, DType::f32, [narrow](const Dims&, double x) { return narrow(x); });
          };
        },
        kShareOfOtherRoundings);
  };
  constexpr uint32_t kTf32Bits = 0xffffe000;
  offer(Cause::tf32, "the products are in TF32: their operands are rounded to 11 bits", 0x1p-11,
        [](double x) -> double {
          return bits_as<float>((bits_as<uint32_t>(static_cast<float>(x)) + 0x1000) & kTf32Bits);
        });
  offer(Cause::tf32, "the products are in TF32: their operands are cut to 11 bits", 0x1p-10,
        [](double x) -> double {
          return bits_as<float>(bits_as<uint32_t>(static_cast<float>(x)) & kTf32Bits);
        });
  offer(Cause::inputs_in_16_bits, "the inputs are rounded to bf16", 0x1p-8,
        [](double x) { return round_to(DType::bf16, x); });
}

/// Truncation loses half a unit in the last place on average, which is 0.72 u of a value.
void try_truncation(Refit& refit) {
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

/// Adds the rounding error of each score to the bias of a reading of one KV head. Returns false if a score
/// overflows, which would have left no finite result to explain, or is so large that rounding levels its row:
/// a clamp or a finite stand-in for -inf does the same.
bool round_scores(Reading& r, const ScoreRoundings& rounds) {
  r.gather_pages();
  Problem& p = r.problem;
  const std::vector<double> q = host_values(*r.device, r.tensors[Role::q]);
  const std::vector<double> k = host_values(*r.device, r.tensors[Role::k]);
  const double scale = p.softmax_scale();
  const auto round = [&](bool wanted, double x) { return wanted ? round_to(p.dtype, x) : x; };
  std::vector<double> q_used = q;
  for (double& x : q_used) x = rounds.q ? round(true, x * scale) : x;
  if (!p.bias) r.device->fill_elements(r.replace(Role::bias, DType::f32, p.shape_of(Role::bias)), 0);
  constexpr double kLevellingError = 128;
  bool telling = true;
  r.map(Role::bias, DType::f64, [&](const Dims& at, double stored) {
    const double bias = p.bias == DType::boolean ? std::log(stored) : stored;
    const auto dot = [&](const std::vector<double>& rows) {
      const double* key = &k[at[kColumn] * p.head_dim];
      return std::inner_product(key, key + p.head_dim, &rows[(at[kHead] * p.q_len + at[kRow]) * p.head_dim],
                                0.0);
    };
    const double score = round(rounds.scaled, round(rounds.product, dot(q_used)) * (rounds.q ? 1 : scale));
    telling = telling && std::abs(round(true, score)) * unit_roundoff(p.dtype) < kLevellingError;
    return round(rounds.scaled || !rounds.product, score + bias) - dot(q) * scale;
  });
  p.bias = DType::f64;
  return telling;
}

double share_with_rounded_scores(const Refit& refit, const Excerpt& excerpt) {
  constexpr double kMostScores = 4e6;  // They are held in memory.
  const Reading given = excerpt.cut(refit.given());
  double share = 1;
  if (static_cast<double>(count_of(given.problem.shape_of(Role::bias))) > kMostScores) return share;
  for (const ScoreRoundings& rounds :
       {ScoreRoundings{false, true, true}, {false, true, false}, {false, false, false}, {true, true, true}}) {
    if (!refit.open()) break;
    Reading part = given;
    if (round_scores(part, rounds)) share = std::min(share, excerpt.share_left(excerpt.values_of(part)));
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
  reading.model.score = 3 * reading.model.probability;
  // A score near 0 that is the sum of large terms keeps the errors of these.
  reading.model.probability *= 2;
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
  // A sum that is rounded after every 32 terms, which is as often as tiled kernels store one.
  const auto terms = static_cast<double>(std::max(p.q_len * (p.backward ? p.group_size() : 1), p.kv_len));
  const double growth = std::sqrt(std::ceil(terms / 32));
  reading.model.random_sum += reading.model.output * growth / 2;
  reading.model.one_sided_sum += reading.model.output * growth / 2;
  reading.model.output_underflow *= 1 + growth;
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

void try_roundings(Refit& refit) {
  const DType dtype = refit.problem().dtype;
  if (dtype == DType::f32) return try_narrow_operands(refit);
  if (size_of(dtype) == 2) try_scaled_operands(refit);
  try_truncation(refit);
}

void try_wider_allowances(Refit& refit) {
  if (size_of(refit.problem().dtype) != 2 || refit.may_be_rounding()) return;
  try_rounded_scores(refit);
  if (!refit.answer()) try_rounded_dp(refit);
  if (!refit.answer()) try_narrow_sums(refit);
}

}  // namespace attn::diagnosis
