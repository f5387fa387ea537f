#include "diagnose/roundings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "diagnose/causes.hpp"

namespace attn::diagnosis {
namespace {

/// Of dP - D times Q or K, at logits of some hundreds.
constexpr double kTermsOfTinyWeights = 256;
constexpr std::array kOperands{Role::q, Role::k, Role::v, Role::dout};

std::vector<Rounding> scaled_operands(const Problem& problem) {
  const double scale = problem.softmax_scale();
  struct Factors {
    const char* what;
    double q, k;
  };
  std::vector<Factors> ways{{"Q times the scale", scale, 1},
                            {"Q times the scale and log2(e)", scale * M_LOG2E, 1},
                            {"K times the scale", 1, scale},
                            {"K times the scale and log2(e)", 1, scale * M_LOG2E}};
  if (scale > 0) ways.push_back({"each of Q and K times the root of the scale", sqrt(scale), sqrt(scale)});
  std::vector<Rounding> roundings;
  if (const double rounded = round_to(problem.dtype, scale); rounded != scale) {
    roundings.push_back(
        {{Cause::scale_rounded, matches(fmt::format("with the scale rounded to {}", name_of(problem.dtype)))},
         [rounded](Reading& r) { r.problem.scale = rounded; }});
  }
  for (const bool narrow_factor : {false, true}) {
    for (const Factors& way : ways) {
      const double q = narrow_factor ? round_to(problem.dtype, way.q) : way.q;
      const double k = narrow_factor ? round_to(problem.dtype, way.k) : way.k;
      if (narrow_factor && q == way.q && k == way.k) continue;
      roundings.push_back({{Cause::scaled_in_16_bits,
                            fmt::format("{} is rounded to {} before the product{}", way.what,
                                        name_of(problem.dtype), narrow_factor ? ", as is that factor" : "")},
                           [=](Reading& r) {
                             round_scaled(r, Role::q, way.q, q);
                             round_scaled(r, Role::k, way.k, k);
                           }});
    }
  }
  return roundings;
}

Rounding narrow_operands(Cause cause, const char* text, double roundoff, double (*narrow)(double)) {
  return {{cause, text}, [=](Reading& r) {
            r.model.probability = r.model.output = roundoff;
            r.gather_pages();
            for (const Role role : kOperands)
              r.map(role, DType::f32, [narrow](const Dims&, double x) { return narrow(x); });
          }};
}

template <uint32_t kAdded>
double to_tf32(double x) {
  return bits_as<float>((bits_as<uint32_t>(static_cast<float>(x)) + kAdded) & 0xffffe000);
}

/// So that the operands can take values that their dtype lacks. The error model stays.
void widen_operands(Reading& r) {
  for (const Role role : kOperands) r.multiply(role, DType::f32, 1);
  r.problem.dtype = DType::f32;
}

int64_t row_number(const Dims& at, const Dims& size) {
  return (at[kBatch] * size[kHead] + at[kHead]) * size[kRow] + at[kRow];
}

}  // namespace

void round_scaled(Reading& r, Role role, double factor, double used) {
  if (factor == 1) return;
  if (role == Role::k) r.gather_pages();
  r.multiply(role, r.problem.dtype, used);
  r.problem.scale = r.problem.softmax_scale() / factor;
  // The reference now differentiates by the scaled tensor.
  r.multiply(role == Role::q ? Role::dq : Role::dk, DType::f32, 1 / factor);
  if (!r.problem.backward) return;
  // The other gradient may be formed from either the rounded tensor or the given one.
  r.model.probability *= 2;
  r.model.output_underflow *= 1 + 1 / std::abs(factor);
}

std::vector<Rounding> operand_roundings(const Problem& problem) {
  if (size_of(problem.dtype) == 2 && problem.softmax_scale() != 0) return scaled_operands(problem);
  if (problem.dtype != DType::f32) return {};
  return {
      narrow_operands(Cause::tf32, "the products are in TF32 or fp16: their operands are rounded to 11 bits",
                      0x1p-11, to_tf32<0x1000>),
      narrow_operands(Cause::tf32, "the products are in TF32: their operands are cut to 11 bits", 0x1p-10,
                      to_tf32<0>),
      narrow_operands(Cause::inputs_in_16_bits, "the inputs are rounded to bf16", 0x1p-8,
                      [](double x) { return round_to(DType::bf16, x); })};
}

// With P, D and the LSE of the backward pass's own scores, and D0 and LSE0 of the forward pass's:
//   dS = gain * P * (dP - D) + P * shift,  gain = exp(LSE - LSE0),  shift = gain * (D - D0)
// The first term is attention's own for dO times the gain. The second is taken off the results.
void round_passes_differently(Reading& r, const Change& forward, const Change& backward) {
  Device& device = *r.device;
  const auto forward_results = [&](const Change& rounding) {
    Reading pass = r;
    pass.keep_results({});
    pass.problem.lse_base_2 = false;
    rounding(pass);
    const Reference reference = pass.compute();
    return std::pair(host_values(device, reference.expected[Role::out].value),
                     host_values(device, reference.expected[Role::lse].value));
  };
  const auto [given_out, given_lse] = forward_results(forward);
  const auto [out, lse] = forward_results(backward);
  const std::vector<double> dout = host_values(device, r.tensors[Role::dout]);
  std::vector<double> gains(lse.size());
  std::vector<double> shifts(lse.size());
  for (size_t row = 0; row < lse.size(); ++row) {
    gains[row] = std::isinf(lse[row]) ? 1 : std::exp(lse[row] - given_lse[row]);
    for (size_t i = row * r.problem.v_dim; i < (row + 1) * r.problem.v_dim; ++i)
      shifts[row] += gains[row] * dout[i] * (out[i] - given_out[i]);
  }
  backward(r);
  widen_operands(r);
  const Dims rows = r.problem.shape_of(Role::q);
  r.map(Role::dout, DType::f32, [&](const Dims& at, double x) { return x * gains[row_number(at, rows)]; });

  // With K for V and shift * Q for dO, out is P @ K, and dv is P' @ (shift * Q).
  Reading second = r;
  second.problem.dropout = 0;
  second.problem.latent = 0;
  second.problem.v_dim = r.problem.head_dim;
  second.tensors[Role::v] = r.tensors[Role::k];
  second.tensors[Role::dout] = r.tensors[Role::q];
  second.map(Role::dout, DType::f32,
             [&](const Dims& at, double q) { return q * shifts[row_number(at, rows)]; });
  const Reference terms = second.compute();
  for (const Role role : {Role::dq, Role::dk}) {
    const TensorView& term = terms.expected[role == Role::dq ? Role::out : Role::dv].value;
    const std::vector<double> values = host_values(device, term);
    r.map(role, DType::f32, [&](const Dims& at, double x) {
      const double shift = role == Role::dq ? shifts[row_number(at, rows)] : 1;
      return x - r.problem.softmax_scale() * shift * values[term.offset(at)];
    });
  }
}

void allow_rounded_scores(Reading& reading) {
  // g enters an allowance twice, for the key and for its row's sum.
  reading.model.score = 1.5 * unit_roundoff(reading.problem.dtype);
  // A score near 0 that is the sum of large terms keeps the errors of these.
  reading.model.probability *= 2;
  // A score that is off by several units changes its weight many times over. Weights below e^-20 do not make
  // a gradient unchecked, and one that is made of them alone is as far off.
  reading.model.output_underflow =
      std::max(reading.model.output_underflow, std::exp(-20.0) * kTermsOfTinyWeights);
}

void allow_narrow_sums(Reading& reading, Inputs inputs) {
  const Problem& p = reading.problem;
  const auto terms = static_cast<double>(std::max(p.q_len * (p.backward ? p.group_size() : 1), p.kv_len));
  const double steps = std::ceil(terms / 32);
  const double random = std::sqrt(steps);
  ErrorModel& model = reading.model;
  model.random_sum += unit_roundoff(p.dtype) * random / 2;
  // Where the terms are alike, each step may round the same way.
  model.one_sided_sum +=
      unit_roundoff(p.dtype) * (inputs == Inputs::any ? std::max(random, steps / 2) : random) / 2;
  model.output_underflow *= 1 + random;
}

// The reference allows dP the error `product * |dO| * |V|`, and a larger `product` would blur the scores too.
// So V is made longer instead, by a column that dO has no share in.
void allow_rounded_dp(Reading& r, DType dtype, Inputs inputs) {
  r.keep_results({Role::dq, Role::dk});
  const int64_t columns = r.problem.v_dim;
  // The dP of independent rows is seldom over three times |dO| |V| / sqrt(columns).
  const double cosine = inputs == Inputs::any ? 1 : std::min(3 / std::sqrt(columns), 1.0);
  const double error = unit_roundoff(dtype) * cosine;
  if (columns == kMaxHeadDim) {
    r.model.product += error;
    return;
  }
  widen_operands(r);
  const std::vector<double> v = host_values(*r.device, r.tensors[Role::v]);
  ++r.problem.v_dim;
  for (const Role role : {Role::v, Role::dout}) {
    const TensorView old = r.tensors[role];
    r.device->fill_elements(r.replace(role, DType::f32, r.problem.shape_of(role)), 0);
    r.device->copy(r.tensors[role].slice(kColumn, 0, columns), old);
  }
  const TensorView added = r.tensors[Role::v].slice(kColumn, columns, 1);
  std::vector<float> lengths(added.count());
  for (int64_t key = 0; key < added.count(); ++key) {
    const double* row = &v[key * columns];
    const double length = std::sqrt(std::inner_product(row, row + columns, row, 0.0));
    lengths[key] = static_cast<float>(length * error / r.model.product);
  }
  r.device->copy_from_host(added, TensorView::dense(lengths.data(), DType::f32, added.size));
}

}  // namespace attn::diagnosis
