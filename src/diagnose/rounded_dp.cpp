// Autograd through `p.to(dtype) @ v` rounds dP = dO @ V', before the row's mean is taken off it.
#include <fmt/format.h>

#include <numeric>

#include "diagnose/causes.hpp"
#include "diagnose/roundings.hpp"

namespace attn::diagnosis {
namespace {

constexpr int64_t kRows = 16;

/// (key, row), of a reading of a few rows of one head. They are the dv that the identity gives as dO.
std::vector<double> weights_of(Reading part) {
  Problem& p = part.problem;
  p.v_dim = kRows;
  p.latent = 0;
  for (const Role role : {Role::v, Role::dout})
    part.device->fill_elements(part.replace(role, p.dtype, p.shape_of(role)), 0);
  part.map(Role::dout, p.dtype, [](const Dims& at, double) { return at[kRow] == at[kColumn] ? 1.0 : 0.0; });
  return host_values(*part.device, part.compute().expected[Role::dv].value);
}

/// The share of the error of some rows of dq that the same roundings leave.
double share_with_rounded_dp(const Refit& refit, const Excerpt& excerpt) {
  const Reading part = excerpt.cut(refit.given());
  const Problem& p = part.problem;
  const std::vector<double> weights = weights_of(part);
  const std::vector<double> k = host_values(*part.device, part.tensors[Role::k]);
  const std::vector<double> v = host_values(*part.device, part.tensors[Role::v]);
  const std::vector<double> dout = host_values(*part.device, part.tensors[Role::dout]);
  Excerpt::Values values = excerpt.given();
  std::vector<double> rounding(p.kv_len);
  for (int64_t row = 0; row < p.q_len; ++row) {
    double mean = 0;
    for (int64_t key = 0; key < p.kv_len; ++key) {
      const double* value = &v[key * p.v_dim];
      const double dp = std::inner_product(value, value + p.v_dim, &dout[row * p.v_dim], 0.0);
      rounding[key] = round_to(p.dtype, dp) - dp;
      mean += weights[key * kRows + row] * rounding[key];
    }
    for (int64_t key = 0; key < p.kv_len; ++key) {
      const double ds = p.softmax_scale() * weights[key * kRows + row] * (rounding[key] - mean);
      for (int64_t column = 0; column < p.head_dim; ++column)
        values.error[row * p.head_dim + column] -= ds * k[key * p.head_dim + column];
    }
  }
  return excerpt.share_left(values);
}

}  // namespace

void try_rounded_dp(Refit& refit) {
  const Problem& p = refit.problem();
  const std::optional<Comparison>& dq = refit.comparisons()[Role::dq];
  if (!refit.open() || !dq || p.dropout > 0 || !place_of(p, Role::dq, worst_index(*dq))) return;
  if (refit.is_wrong(Role::out) || refit.is_wrong(Role::dv)) return;
  // One dS makes both gradients, and only dq is refitted.
  const std::optional<Comparison>& dk = refit.comparisons()[Role::dk];
  if (dk && dk->typical.ratio > 8 * std::max(dq->typical.ratio, 1.0)) return;
  const double share = share_with_rounded_dp(refit, refit.excerpt_of(Role::dq, kRows));
  if (!(share < 0.5)) return;
  Reading reading = refit.given();
  reading.keep_results({Role::dq, Role::dk});
  reading.late_change = [dtype = p.dtype, inputs = refit.inputs()](Reading& part) {
    allow_rounded_dp(part, dtype, inputs);
  };
  refit.offer_unscreened(
      {Cause::dp_in_16_bits,
       fmt::format("dP = dO V' is rounded to {} before the softmax's backward pass", name_of(p.dtype))},
      reading, share < 0.25);
}

}  // namespace attn::diagnosis
