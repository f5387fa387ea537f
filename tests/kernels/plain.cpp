#include "tests/kernels/plain.hpp"

#include <algorithm>
#include <numeric>
#include <sstream>

#include "kernels/common/dropout.hpp"

namespace attn::kernels::test {
namespace {

using Vector = std::vector<double>;

/// The exact value of one result, and the sum of its terms' magnitudes, to which rounding errors are
/// relative.
class Expected {
 public:
  Expected(const char* name, const Array& actual, double initial) : name_(name), actual_(actual) {
    const Shape size = actual.size();
    values_.assign(size[0] * size[1] * size[2] * size[3], initial);
    magnitudes_.resize(values_.size());
  }

  double* row(Shape index) { return &values_[at(index)]; }

  void add(Shape index, const Vector& terms, double factor, double magnitude) {
    for (size_t c = 0, i = at(index); c < terms.size(); ++c, ++i) {
      values_[i] += factor * terms[c];
      magnitudes_[i] += std::abs(magnitude * terms[c]);
    }
  }

  void report(std::ostream& text, double relative, double absolute) const {
    int64_t wrong = 0;
    actual_.for_each([&](Shape index) {
      const double got = actual_.get(index);
      const double want = values_[at(index)];
      const double allowed = relative * magnitudes_[at(index)] + absolute;
      if (got == want || std::abs(got - want) <= allowed || (std::isnan(got) && std::isnan(want))) return;
      if (wrong++ > 0) return;
      text << name_ << "[" << index[0] << ", " << index[1] << ", " << index[2] << ", " << index[3] << "] is "
           << got << ", not " << want << " within " << allowed;
    });
    if (wrong > 0) text << "; " << wrong << " of " << values_.size() << " are wrong\n";
    if (!actual_.gaps_intact()) text << name_ << " is written outside its elements\n";
  }

 private:
  int64_t at(Shape index) const {
    const Shape size = actual_.size();
    return ((index[0] * size[1] + index[1]) * size[2] + index[2]) * size[3] + index[3];
  }

  const char* name_;
  const Array& actual_;
  Vector values_, magnitudes_;
};

Vector row_of(const Array& array, Shape index, double factor = 1) {
  Vector row;
  for (; index[3] < array.size()[3]; ++index[3]) row.push_back(array.get(index) * factor);
  return row;
}

double dot(const Vector& a, const Vector& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.); }

class Plain {
 public:
  explicit Plain(const Call& call) : call_(call), s_(call.scenario) {
    for (b_ = 0; b_ < s_.batch; ++b_) {
      for (h_ = 0; h_ < s_.heads; ++h_) add_head();
    }
  }

  std::string differences() const {
    const double unit = s_.dtype == DType::f32 ? 0x1p-20 : s_.dtype == DType::f16 ? 0x1p-11 : 0x1p-8;
    const double score_error = 0x1p-20 * (largest_score_ + std::abs(s_.logit_shift * s_.scale));
    const double underflow =
        s_.dtype == DType::f16 ? 0x1p-18 * (1 + std::sqrt(std::abs(s_.logit_shift))) : 1e-30;
    std::ostringstream text;
    for (const Expected* result : {&out_, &dq_, &dk_, &dv_})
      result->report(text, 3 * unit + score_error, underflow);
    lse_.report(text, 0, 1e-5 + score_error);
    return text.str();
  }

 private:
  double descale(const Array& factors) const {
    return factors.present() ? factors.get({b_, kv_head_, 0, 0}) : 1;
  }

  void add_head() {
    kv_head_ = h_ / (s_.heads / s_.kv_heads);
    k_.clear();
    v_.clear();
    for (int64_t j = 0; j < call_.kv_lens[b_]; ++j) {
      k_.push_back(row_of(call_.k, call_.key(b_, kv_head_, j), descale(call_.k_descale)));
      v_.push_back(row_of(call_.v, call_.key(b_, kv_head_, j), descale(call_.v_descale)));
    }
    for (int64_t i = 0; i < call_.q_lens[b_]; ++i) add_row(i);
  }

  /// What is added to a score, or -inf.
  double bias(int64_t i, int64_t j) const {
    const int64_t ahead = j - i - (s_.bottom_right ? call_.kv_lens[b_] - call_.q_lens[b_] : 0);
    if (s_.causal && ahead > 0) return -INFINITY;
    if (s_.window_left >= 0 && -ahead > s_.window_left) return -INFINITY;
    if (s_.window_right >= 0 && ahead > s_.window_right) return -INFINITY;
    if (s_.chunk > 0 && (j - ahead < 0 || (j - ahead) / s_.chunk != j / s_.chunk)) return -INFINITY;
    double term = s_.bias ? call_.bias.get({b_, h_, i, j}) : 0;
    if (s_.bias == DType::boolean) term = std::log(term);
    return s_.alibi ? term - call_.slopes.get({b_, h_, 0, 0}) * std::abs(ahead) : term;
  }

  void add_row(int64_t i) {
    struct Term {
      int64_t key;
      double score, slope, kept;
    };
    const Shape index = call_.query(b_, h_, i);
    const Vector q = row_of(call_.q, index, descale(call_.q_descale));
    const Dropout dropout(s_.dropout, s_.seed, 0);
    const double sink = s_.sinks ? call_.sinks.get({0, h_, 0, 0}) : -INFINITY;
    std::vector<Term> terms;
    double top = sink;
    for (int64_t j = 0; j < std::ssize(k_); ++j) {
      const double added = bias(i, j);
      if (added == -INFINITY) continue;
      const double raw = s_.scale * dot(q, k_[j]);
      const double ratio = s_.softcap > 0 ? std::tanh(raw / s_.softcap) : 0;
      const double kept = dropout.keeps(dropout.head_state(b_, h_), i, j) ? 1 / (1 - s_.dropout) : 0;
      terms.push_back({j, (s_.softcap > 0 ? s_.softcap * ratio : raw) + added, 1 - ratio * ratio, kept});
      top = std::max(top, terms.back().score);
      largest_score_ = std::max(largest_score_, std::abs(raw) + std::abs(added));
    }
    double sum = s_.sinks ? std::exp(sink - top) : 0;
    for (const Term& term : terms) sum += std::exp(term.score - top);
    const double lse = *lse_.row(index) = top + std::log(sum);
    std::fill_n(out_.row(index), s_.v_dim, 0.);
    for (const Term& term : terms) {
      const double weight = std::exp(term.score - lse) * term.kept;
      out_.add(index, v_[term.key], weight, weight);
    }
    if (!s_.backward) return;
    const Vector dout = row_of(call_.dout, index);
    const double delta = std::inner_product(dout.begin(), dout.end(), out_.row(index), 0.);
    const double dout_norm = std::sqrt(dot(dout, dout));
    for (const Term& term : terms) {
      const double p = std::exp(term.score - lse);
      const double dp = term.kept * dot(dout, v_[term.key]) - delta;
      const double ds = s_.scale * p * dp * term.slope;
      const double magnitude = s_.scale * p * (std::abs(dp) + dout_norm);
      const Shape key = call_.key(b_, kv_head_, term.key);
      dq_.add(index, k_[term.key], ds, magnitude);
      dk_.add(key, q, ds, magnitude);
      dv_.add(key, dout, p * term.kept, p * term.kept);
    }
  }

  const Call& call_;
  const Scenario& s_;
  Expected out_{"out", call_.out, NAN}, lse_{"lse", call_.lse, NAN};
  Expected dq_{"dq", call_.dq, 0}, dk_{"dk", call_.dk, 0}, dv_{"dv", call_.dv, 0};
  int64_t b_ = 0, h_ = 0, kv_head_ = 0;
  std::vector<Vector> k_, v_;
  double largest_score_ = 0;
};

}  // namespace

std::string differences_from_plain(const Call& call) { return Plain(call).differences(); }

}  // namespace attn::kernels::test
