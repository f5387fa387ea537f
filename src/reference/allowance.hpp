#pragma once

// From the sums of a sweep to results and their allowances. docs/verdicts.md derives the terms.

#include "reference/weights.hpp"

namespace attn::reference {

inline constexpr double kUncheckedAbove = 1.0 / 8;  ///< Of G.
inline constexpr double kDropoutStep = 1.0 / 256;   ///< The coarsest step in which kernels hold the rate.

/// Sums over the keys of one row, with p = exp(S - top).
struct RowSums {
  double top = -kInfinity;
  double p = 0;
  double score_error = 0;  ///< Of p * g.
  double error = 0;        ///< Of e.
  double error_squares = 0;
  double flushed = 0;  ///< Of the p below t.

  /// What brings these sums to a top that is no lower.
  ATTN_HD double factor_to(double new_top) const { return exp_negative(top - shift_for(new_top)); }
  ATTN_HD void scale(double factor) {
    *this = {top,
             p * factor,
             score_error * factor,
             error * factor,
             error_squares * factor * factor,
             flushed * factor};
  }
  ATTN_HD void add_key(double key_p, double g, double e, double underflow) {
    p += key_p;
    score_error += key_p * g;
    error += e;
    error_squares += e * e;
    if (key_p < underflow) flushed += key_p;
  }
  ATTN_HD void add(RowSums other) {
    const double new_top = greater(other.top, top);
    scale(factor_to(new_top));
    other.scale(other.factor_to(new_top));
    *this = {new_top,
             p + other.p,
             score_error + other.score_error,
             error + other.error,
             error_squares + other.error_squares,
             flushed + other.flushed};
  }
};

/// The sums of the row's sink alone.
ATTN_HD inline RowSums sink_sums(const Call& call, const Query& query) {
  if (!call.sink) return {};
  const double logit = call.sink.at({0, query.head, 0, 0});
  return {logit, logit == -kInfinity ? 0.0 : 1.0};
}

/// The part of g that a row's keys share and that is known before its LSE.
inline constexpr double kSharedScoreError = 2 * kSingleRoundoff;

/// The same part of rel.
ATTN_HD inline double base_rel(const Call& call) {
  const double roundings = call.inputs[Role::dropout_keep] ? 1.5 : 1;
  return roundings * call.model.probability + call.model.random_sum + kSharedScoreError;
}

/// t on the scale of exp(S - top), in a row whose sum of those is `sum`.
ATTN_HD inline double probability_floor(const Call& call, double sum) {
  return call.model.probability_underflow * (call.is_scaled ? 1 : sum);
}

/// z for the sum of a row's p, which an fp8 kernel does not take on the tensor cores.
ATTN_HD inline double normaliser_sum_error(const Call& call, const Unit& unit) {
  if (!call.is_scaled) return call.model.one_sided_sum;
  return kSingleRoundoff * static_cast<double>(unit.band.kv_len) / 2;
}

/// Added to rel in dk and dv, which a kernel may round for each head and then sum over the group.
ATTN_HD inline double group_rel(const Call& call) { return call.group > 1 ? call.model.output / 2 : 0; }

ATTN_HD inline float stored_allowance(double allowance, bool unchecked) {
  if (unchecked || !(allowance < kInfinity)) return std::numeric_limits<float>::infinity();
  return static_cast<float>(lesser<double>(allowance, std::numeric_limits<float>::max()));
}

/// One element of a result, and the two measures of the errors that went into it.
struct Element {
  double value, rss, sum;
};

ATTN_HD inline void store_element(const Call& call, Target pass, int64_t at, const Element& element,
                                  bool unchecked) {
  const ErrorModel& model = call.model;
  const bool summed = keys_own(pass) && call.group > 1;
  const double rate = call.inputs[Role::dropout_keep] ? kDropoutStep * call.keep_scale : 0;
  const double size = std::abs(element.value);
  const double rounding = (model.output * (summed ? 2 : 1) + rate) * size +
                          model.output_underflow * static_cast<double>(summed ? call.group : 1);
  const Result& result = call.result_of(pass);
  result.value[at] = element.value;
  result.typical[at] = stored_allowance(rounding + 4 * (model.random_sum * size + element.rss), unchecked);
  result.worst[at] = stored_allowance(rounding + 2 * element.sum, unchecked);
}

/// A row of the out pass once all its keys and its sink are summed.
class FinishedRow {
 public:
  /// Sums over the columns that give D and its errors.
  struct Delta {
    double value = 0, squares = 0, sum = 0, dout_size = 0;
  };

  ATTN_HD FinishedRow(const Call& call, const Unit& unit, const RowSums& sums)
      : call_(call), sums_(sums), inverse_(sums.p == 0 ? 0 : 1 / sums.p) {
    const ErrorModel& model = call.model;
    log_sum_ = sums.p == 0 ? 0 : std::log(sums.p);
    lse_error_ = 2 * kSingleRoundoff * std::abs(shift_for(sums.top) + log_sum_);
    const double own_error = sums.score_error * inverse_;
    mean_error_ = own_error + kSharedScoreError + lse_error_;
    sum_error_ = normaliser_sum_error(call, unit);
    const double late = mean_error_ + lse_error_ + (model.replay ? sum_error_ + sums.flushed * inverse_ : 0);
    const double base = base_rel(call);
    rel_ = base + late;
    // The sweep could not know the late part of rel. Each key gets it in proportion to the part that it has.
    random_growth_ = 1 + late / (base + own_error);
    bound_growth_ = 1 + late / (base + own_error + model.one_sided_sum);
    factor_ = inverse_ * call.keep_scale * unit.v_scale;
  }

  ATTN_HD bool unchecked() const { return mean_error_ > kUncheckedAbove; }

  /// From p @ V, e^2 @ V^2 and E @ |V|.
  ATTN_HD void store_out(int64_t at, double values, double squares, double bounds, double dout,
                         Delta& delta) const {
    const ErrorModel& model = call_.model;
    const double out = values * factor_;
    const double size = std::abs(out);
    const double rss = std::sqrt(squares) * std::abs(factor_) * random_growth_ + model.random_sum * size;
    const double sum = bounds * std::abs(factor_) * bound_growth_;
    store_element(call_, Target::out, at, {out, rss, sum}, unchecked());
    const double rounding = model.output * size + lesser(size, model.output_underflow);
    delta.value += dout * out;
    delta.squares += dout * dout * (rounding * rounding + rss * rss);
    delta.sum += std::abs(dout) * (rounding + sum);
    delta.dout_size += std::abs(dout);
  }

  ATTN_HD void store_lse(int64_t row) const {
    const ErrorModel& model = call_.model;
    const double random = std::sqrt(sums_.error_squares) * inverse_ * random_growth_;
    const double bound = sums_.error * inverse_ * random_growth_;
    // New values of V do not make the errors of repeated keys independent in a sum that has no V.
    const double coherent = mean_error_ + (model.replay ? model.probability : 0);
    const double typical = 2 * lse_error_ + 4 * (model.random_sum + random) + coherent;
    const double worst = 2 * (lse_error_ + sum_error_ + greater(bound, mean_error_));
    call_.lse.value[row] = (sums_.top + log_sum_) * call_.lse_unit;
    call_.lse.typical[row] = stored_allowance(typical * call_.lse_unit, unchecked());
    call_.lse.worst[row] = stored_allowance(worst * call_.lse_unit, unchecked());
  }

  ATTN_HD RowState state(const Delta& delta) const {
    const bool taints = unchecked() && delta.dout_size != 0;
    return {shift_for(sums_.top),
            log_sum_,
            lesser(rel_, kLargestRel),
            taints ? -20 - 4 * mean_error_ : kInfinity,
            delta.value,
            unchecked() ? 0 : std::sqrt(delta.squares),
            unchecked() ? 0 : delta.sum,
            taints};
  }

 private:
  const Call& call_;
  RowSums sums_;
  double inverse_, log_sum_, lse_error_, sum_error_;
  double mean_error_;  ///< G
  double rel_, random_growth_, bound_growth_, factor_;
};

/// From weights @ operand, random^2 @ operand^2 and bound @ |operand|. For dq alone, `row` is the query's
/// state and `mean_key` is P @ K.
ATTN_HD inline Element gradient_element(const Call& call, Target pass, double values, double squares,
                                        double bounds, const RowState* row, double mean_key) {
  const double factor = pass == Target::dv ? call.keep_scale : call.scale;
  double rss = std::sqrt(squares);
  if (pass == Target::dq) {
    rss += row->delta_rss * std::abs(mean_key);
    bounds += row->delta_sum * std::abs(mean_key);
  }
  return {values * factor, rss * std::abs(factor), bounds * std::abs(factor)};
}

}  // namespace attn::reference
