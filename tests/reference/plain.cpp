#include "plain.hpp"

#include <algorithm>
#include <limits>
#include <numbers>

#include "examples.hpp"

namespace attn::testing {
namespace {

constexpr double kW = 0x1p-24;
constexpr double kInf = std::numeric_limits<double>::infinity();

using Vector = std::vector<double>;

double dot(const Vector& a, const Vector& b) {
  double sum = 0;
  for (size_t c = 0; c < a.size(); ++c) sum += a[c] * b[c];
  return sum;
}
double norm(const Vector& a) { return std::sqrt(dot(a, a)); }

/// u and t of a parameter's gradient.
std::pair<double, double> storage_of(const Problem& problem, const ErrorModel& model, Role role) {
  const DType dtype = problem.dtype_of(role);
  return {std::max(model.output, unit_roundoff(dtype)),
          std::max(model.output_underflow, underflow_step(dtype))};
}

/// One row of a result.
struct Sums {
  explicit Sums(int64_t columns) : value(columns), squares(columns), bound(columns) {}
  void add(double weight, double random, double most, const Vector& operand) {
    for (size_t c = 0; c < operand.size(); ++c) {
      value[c] += weight * operand[c];
      squares[c] += random * operand[c] * random * operand[c];
      bound[c] += most * std::abs(operand[c]);
    }
  }
  Vector value, squares, bound;
  bool unchecked = false;
};

struct Key {
  Dims position;
  Vector k, v;
  Sums dk, dv;
};

/// A visible key, as one row sees it.
struct Pair {
  Key* key;
  int64_t j;
  double score, g, slope, slope_error, keep;
  double p = 0;

  /// An operation in fp32 gave `result`. It is exact if its operands were, and the result fits.
  void round(double result, double size) {
    g += g == 0 && static_cast<float>(result) == result ? 0 : 2 * kW * std::abs(size);
    score = result;
  }
  void add(double term) { round(score + term, std::max(std::abs(score), std::abs(term))); }
  void multiply(double factor) {
    g *= factor, slope *= factor;
    round(score * factor, score * factor);
  }
  void cap(double limit) {
    const double capped = std::tanh(score / limit);
    g += 4 * kW * std::abs(score) + limit * ((0x1p-11 + kW) * std::abs(capped) + 4 * kW);
    slope = 1 - capped * capped;
    slope_error = std::min(1.0, 2 * std::abs(capped) * g / limit);
    round(limit * capped, limit * capped);
  }
};

/// One sequence under one KV head.
class Plain {
 public:
  Plain(const Problem& problem, const Tensors& inputs, const ErrorModel& model, int64_t batch,
        int64_t kv_head, PerRole<PlainResult>& results)
      : problem_(problem),
        in_(inputs),
        m_(model),
        batch_(batch),
        kv_head_(kv_head),
        sequence_(problem.sequence(batch)),
        results_(results) {}

  void run() {
    for (int64_t j = 0; j < sequence_.kv_len; ++j) {
      Dims at{sequence_.kv_batch, kv_head_, sequence_.kv_begin + j, 0};
      if (problem_.paged()) {
        at[kBatch] = problem_.block_table[batch_ * problem_.pages_per_sequence() + j / problem_.page_size];
        at[kRow] = j % problem_.page_size;
      }
      keys_.push_back({at, read(Role::k, at, Role::k_descale), read(Role::v, at, Role::v_descale),
                       Sums(problem_.head_dim), Sums(problem_.v_dim)});
    }
    for (int64_t n = 0; n < problem_.group_size(); ++n) {
      const int64_t head =
          problem_.kv_head_modulo ? kv_head_ + n * problem_.kv_heads : kv_head_ * problem_.group_size() + n;
      for (int64_t i = 0; i < sequence_.q_len; ++i) attend(head, i);
    }
    for (const Key& key : keys_) {
      if (!problem_.backward) break;
      store(Role::dk, key.position, key.dk, Vector(problem_.head_dim));
      store(Role::dv, key.position, key.dv, Vector(problem_.v_dim));
    }
  }

 private:
  Vector read(Role role, Dims at, std::optional<Role> descale) const {
    const double factor = descale && problem_.uses(*descale) ? in_[*descale].at({batch_, kv_head_, 0, 0}) : 1;
    Vector row;
    for (at[kColumn] = 0; at[kColumn] < in_[role].size[kColumn]; ++at[kColumn]) {
      row.push_back(in_[role].at(at) * factor);
    }
    return row;
  }

  int64_t flat(Role role, const Dims& at) const {
    return TensorView::dense(nullptr, DType::f64, problem_.shape_of(role)).offset(at);
  }

  void put(Role role, const Dims& at, double value, double typical, double worst, bool unchecked) {
    const int64_t i = flat(role, at);
    results_[role].value[i] = value;
    results_[role].typical[i] = unchecked ? kInf : typical;
    results_[role].worst[i] = unchecked ? kInf : worst;
  }

  void store(Role role, Dims at, const Sums& sums, const Vector& more_rss) {
    const bool summed = (role == Role::dk || role == Role::dv) && problem_.group_size() > 1;
    const double u =
        m_.output * (summed ? 2 : 1) + (problem_.dropout > 0 ? 1 / (256 * (1 - problem_.dropout)) : 0);
    const double t = m_.output_underflow * static_cast<double>(summed ? problem_.group_size() : 1);
    for (int64_t c = 0; c < std::ssize(sums.value); ++c) {
      at[kColumn] = c;
      const double x = std::abs(sums.value[c]);
      put(role, at, sums.value[c],
          (u + 4 * m_.random_sum) * x + 4 * (std::sqrt(sums.squares[c]) + more_rss[c]) + t,
          u * x + 2 * sums.bound[c] + t, sums.unchecked);
    }
  }

  std::vector<Pair> visible_keys(int64_t head, int64_t i, const Vector& q, double alibi) {
    const Problem& p = problem_;
    const int64_t d =
        p.diagonal.value_or(p.align == Align::bottom_right ? sequence_.kv_len - sequence_.q_len : 0);
    std::vector<Pair> pairs;
    for (int64_t j = 0; j < sequence_.kv_len; ++j) {
      const Dims at{batch_, head, i, j};
      if ((p.causal && j > i + d) || (p.window_left >= 0 && j < i + d - p.window_left) ||
          (p.window_right >= 0 && j > i + d + p.window_right) ||
          (p.bias == DType::boolean && in_[Role::bias].at(at) == 0) ||
          (p.chunk > 0 && (i + d < 0 || (i + d) / p.chunk != j / p.chunk)) ||
          (p.mask_mod && !example_mask(batch_, head, i, j))) {
        continue;
      }
      Pair pair{&keys_[j],
                j,
                p.softmax_scale() * dot(q, keys_[j].k),
                m_.product * std::abs(p.softmax_scale()) * norm(q) * norm(keys_[j].k),
                1,
                0,
                p.dropout > 0 ? in_[Role::dropout_keep].at(at) / (1 - p.dropout) : 1};
      if (p.score_mod)
        head % 2 == 0 ? pair.add(example_term(head, i, j)) : pair.multiply(example_term(head, i, j));
      if (p.softcap > 0) pair.cap(p.softcap);
      if (p.bias && p.bias != DType::boolean) {
        if (in_[Role::bias].at(at) == -kInf) continue;
        pair.add(in_[Role::bias].at(at));
      }
      if (p.alibi) {
        const double term = -alibi * static_cast<double>(std::abs(i + d - j));
        pair.g += static_cast<float>(term) == term ? 0 : 2 * kW * std::abs(term);
        pair.g += 4 * kW * std::abs(alibi) * static_cast<double>(std::max(p.q_len, p.kv_len));
        pair.add(term);
      }
      pair.g += m_.score * std::abs(pair.score);
      pairs.push_back(pair);
    }
    return pairs;
  }

  void attend(int64_t head, int64_t i) {
    const Dims at{sequence_.q_batch, head, sequence_.q_begin + i, 0};
    const Vector q = read(Role::q, at, Role::q_descale);
    const double alibi = problem_.alibi ? in_[Role::alibi_slopes].at({batch_, head, 0, 0}) : 0;
    std::vector<Pair> pairs = visible_keys(head, i, q, alibi);
    const double sink = problem_.sinks ? in_[Role::sinks].at({0, head, 0, 0}) : -kInf;
    double top = sink;
    for (const Pair& pair : pairs) top = std::max(top, pair.score);
    double total = problem_.sinks ? std::exp(sink - top) : 0;
    for (const Pair& pair : pairs) total += std::exp(pair.score - top);
    const double lse = total == 0 ? -kInf : top + std::log(total);
    const double lse_error = total == 0 ? 0 : 2 * kW * std::abs(lse);
    const double shared = 2 * kW;
    double own = 0;
    double flushed = 0;
    for (Pair& pair : pairs) {
      pair.p = std::exp(pair.score - top) / total;
      own += pair.p * pair.g;
      flushed += pair.p < m_.probability_underflow / total ? pair.p : 0;
    }
    const double mean_g = own + shared + lse_error;
    const double early = m_.probability * (problem_.dropout > 0 ? 1.5 : 1) + m_.random_sum + shared;
    const double row_z =
        is_scaled(problem_.dtype) ? kW * static_cast<double>(sequence_.kv_len) / 2 : m_.one_sided_sum;
    const double late = mean_g + lse_error + (m_.replay ? row_z + flushed : 0);
    const double floor = m_.probability_underflow / (is_scaled(problem_.dtype) ? total : 1);

    Sums out(problem_.v_dim);
    out.unchecked = mean_g > 0.125;
    double errors = 0;
    double error_squares = 0;
    for (const Pair& pair : pairs) {
      const double e = pair.p * (early + pair.g) + std::min(pair.p, floor);
      const double random = e * (1 + late / (early + own));
      const double most = (e + m_.one_sided_sum * pair.p) * (1 + late / (early + own + m_.one_sided_sum));
      out.add(pair.p * pair.keep, random * pair.keep, most * pair.keep, pair.key->v);
      errors += random;
      error_squares += random * random;
    }
    Vector more_rss = out.value;
    for (double& x : more_rss) x = m_.random_sum * std::abs(x);
    store(Role::out, at, out, more_rss);
    const double unit = problem_.lse_base_2 ? std::numbers::log2e : 1;
    const double coherent = mean_g + (m_.replay ? m_.probability : 0);
    put(Role::lse, at, lse * unit,
        unit * (2 * lse_error + 4 * m_.random_sum + 4 * std::sqrt(error_squares) + coherent),
        unit * 2 * (lse_error + row_z + std::max(errors, mean_g)), out.unchecked);
    if (problem_.backward)
      differentiate(at, q, pairs, out, early + late, mean_g, total == 0 ? 0 : std::exp(sink - lse));
  }

  void differentiate(const Dims& at, const Vector& q, const std::vector<Pair>& pairs, const Sums& out,
                     double rel, double mean_g, double sink_p) {
    const Vector dout = read(Role::dout, at, std::nullopt);
    const double delta = dot(dout, out.value);
    double delta_rss = 0;
    double delta_sum = 0;
    for (size_t c = 0; c < dout.size(); ++c) {
      const double x = std::abs(out.value[c]);
      const double rounding = m_.output * x + std::min(x, m_.output_underflow);
      const double rss = std::sqrt(out.squares[c]) + m_.random_sum * x;
      delta_rss = std::hypot(delta_rss, dout[c] * rounding, dout[c] * rss);
      delta_sum += std::abs(dout[c]) * (rounding + out.bound[c]);
    }
    const double scale = problem_.softmax_scale();
    const double s = std::abs(scale);
    const double z = m_.one_sided_sum;
    const double grouped = problem_.group_size() > 1 ? m_.output / 2 : 0;
    Sums dq(problem_.head_dim);
    Sums mean_key(problem_.head_dim);
    dq.unchecked = out.unchecked && norm(dout) > 0;
    const auto add_to_total = [&](Role role, Dims place, double p, double e, double gap, double gap_error,
                                  double floor) {
      if (!problem_.uses(role)) return;
      for (int axis = 0; axis < 4; ++axis) place[axis] %= problem_.shape_of(role)[axis];
      const auto [u, t] = storage_of(problem_, m_, role);
      const double own = e * std::abs(gap) + p * gap_error + u * std::abs(p * gap) +
                         std::min(std::abs(p * gap), std::max(floor, t));
      const int64_t i = flat(role, place);
      results_[role].value[i] += p * gap;
      results_[role].typical[i] += dq.unchecked ? kInf : std::pow(own + p * delta_rss, 2);
      results_[role].worst[i] += own + p * delta_sum + z * std::abs(p * gap);
    };
    const double floor = m_.probability_underflow / std::min(s, 1.0);
    add_to_total(Role::dsinks, {0, at[kHead], 0, 0}, sink_p, sink_p * rel, -delta, 0, floor);
    for (const Pair& pair : pairs) {
      Key& key = *pair.key;
      const double gap = pair.keep * dot(dout, key.v) - delta;
      const double ds = pair.p * gap * pair.slope;
      const double e = pair.p * (rel + pair.g) + std::min(pair.p, m_.probability_underflow);
      const double gap_error = m_.product * pair.keep * norm(dout) * norm(key.v);
      add_to_total(Role::dbias, {batch_, at[kHead], at[kRow], pair.j}, pair.p, e, gap, gap_error, floor);
      const double f = pair.slope * (e * std::abs(gap) + pair.p * gap_error) + std::min(std::abs(ds), floor) +
                       pair.p * std::abs(gap) * pair.slope_error;
      const double share = 0x1p-7 * pair.p * pair.slope;
      dq.add(scale * ds, s * (f + share * delta_rss), s * (f + z * std::abs(ds) + share * delta_sum), key.k);
      mean_key.add(pair.p * pair.slope, 0, share, key.k);
      key.dk.add(scale * ds, s * (f + grouped * std::abs(ds) + pair.p * pair.slope * delta_rss),
                 s * (f + (grouped + z) * std::abs(ds) + pair.p * pair.slope * delta_sum), q);
      key.dv.add(pair.p * pair.keep, (e + grouped * pair.p) * pair.keep,
                 (e + (grouped + z) * pair.p) * pair.keep, dout);
      if (dq.unchecked && std::log(pair.p) > -20 - 4 * mean_g) key.dk.unchecked = key.dv.unchecked = true;
    }
    Vector more_rss = mean_key.value;
    for (size_t c = 0; c < more_rss.size(); ++c) {
      more_rss[c] = s * delta_rss * std::abs(mean_key.value[c]);
      dq.bound[c] += s * delta_sum * std::abs(mean_key.value[c]);
      results_[Role::dq].typical_blur[flat(Role::dq, at) + c] = 4 * s * delta_rss * mean_key.bound[c];
      results_[Role::dq].worst_blur[flat(Role::dq, at) + c] = 2 * s * delta_sum * mean_key.bound[c];
    }
    store(Role::dq, at, dq, more_rss);
  }

  const Problem& problem_;
  const Tensors& in_;
  const ErrorModel& m_;
  int64_t batch_, kv_head_;
  Sequence sequence_;
  PerRole<PlainResult>& results_;
  std::vector<Key> keys_;
};

}  // namespace

PerRole<PlainResult> plain_attention(const Problem& problem, const Tensors& inputs, const ErrorModel& model) {
  PerRole<PlainResult> results;
  for (const Role role : kOutputs) {
    const int64_t count = problem.uses(role) ? count_of(problem.shape_of(role)) : 0;
    const double least = is_parameter_gradient(role) ? 0 : 0x1p-126;
    results[role] = {Vector(count), Vector(count, least), Vector(count, is_gradient(role) ? least : -1),
                     Vector(count), Vector(count)};
  }
  for (int64_t batch = 0; batch < problem.batch; ++batch) {
    for (int64_t kv_head = 0; kv_head < problem.kv_heads; ++kv_head) {
      Plain(problem, inputs, model, batch, kv_head, results).run();
    }
  }
  for (const Role role : kParameterGradients) {
    PlainResult& sums = results[role];
    for (size_t i = 0; i < sums.value.size(); ++i) {
      const auto [u, t] = storage_of(problem, model, role);
      const double rounding = u * std::abs(sums.value[i]) + t;
      sums.worst[i] = std::isinf(sums.typical[i]) ? kInf : rounding + 2 * sums.worst[i];
      sums.typical[i] = rounding + 4 * std::sqrt(sums.typical[i]);
    }
  }
  return results;
}

}  // namespace attn::testing
