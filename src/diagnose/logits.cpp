// A finite number in the place of an infinite one: for a masked key, or as a limit on the logits.
#include <algorithm>
#include <numeric>

#include "diagnose/causes.hpp"
#include "reference/mask.hpp"

namespace attn::diagnosis {
namespace {

/// The scores are changed on the host, one by one. Shrinking brings a case down to this.
constexpr double kMostProducts = 1 << 23;
constexpr double kHidden = -std::numeric_limits<double>::infinity();

/// What goes into one logit. A mask's terms are 0 or -inf.
struct Terms {
  double score, bias, band;
};
using Logit = std::function<double(const Terms&)>;

/// Replaces the masks, the softcap and the bias by the one bias that gives each pair this logit.
void change_logits(Reading& r, const Logit& logit) {
  r.gather_pages();
  Problem& p = r.problem;
  const std::vector<double> q = host_values(*r.device, r.tensors[Role::q]);
  const std::vector<double> k = host_values(*r.device, r.tensors[Role::k]);
  const auto bound = [](int64_t window) { return window < 0 ? reference::Band::kUnbounded : window; };
  const reference::Band band{p.q_len, p.kv_len, r.diagonal(), bound(p.window_left),
                             p.causal ? 0 : bound(p.window_right)};
  if (!p.bias) r.device->fill_elements(r.replace(Role::bias, DType::f32, p.shape_of(Role::bias)), 0);
  r.map(Role::bias, DType::f64, [&](const Dims& at, double stored) {
    const int64_t kv_head = at[kBatch] * p.kv_heads + p.kv_head_of(at[kHead]);
    const double* query = &q[((at[kBatch] * p.heads + at[kHead]) * p.q_len + at[kRow]) * p.head_dim];
    const double* key = &k[(kv_head * p.kv_len + at[kColumn]) * p.head_dim];
    const double score = p.softmax_scale() * std::inner_product(key, key + p.head_dim, query, 0.0);
    const bool seen = band.keys_of({at[kRow], at[kRow] + 1}).contains(at[kColumn]);
    return logit({score, logit_term(p, stored), seen ? 0 : kHidden}) - score;
  });
  p.bias = DType::f64;
  p.causal = false;
  p.window_left = p.window_right = -1;
  p.softcap = 0;
}

void offer(Refit& refit, const Diagnosis& cause, const Logit& logit) {
  refit.offer(cause,
              [&](Reading& r) { r.late_change = [logit](Reading& part) { change_logits(part, logit); }; });
}

void try_late_softcap(Refit& refit) {
  const auto cap = [limit = refit.problem().softcap](double x) { return limit * std::tanh(x / limit); };
  const Diagnosis cause{
      Cause::mask_before_softcap,
      matches("in which the mask comes before the softcap, so that masked keys keep some weight")};
  offer(refit, cause, [cap](const Terms& t) { return cap(t.score + t.bias + t.band); });
  if (!refit.problem().bias) return;
  offer(refit, cause, [cap](const Terms& t) { return cap(t.score + t.bias) + t.band; });
  offer(refit, cause, [cap](const Terms& t) { return cap(t.score + t.band) + t.bias; });
}

}  // namespace

void try_finite_logits(Refit& refit) {
  const Problem& p = refit.problem();
  const double products =
      static_cast<double>(count_of(p.shape_of(Role::bias))) * static_cast<double>(p.head_dim);
  if (has_few_weights(p) || products > kMostProducts || p.alibi || p.dtype == DType::e4m3) return;
  const bool masks = p.causal || p.windowed() || p.bias;
  if (p.softcap > 0) return masks ? try_late_softcap(refit) : void();
  if (!refit.beyond_worst()) return;
  // A result seldom tells one such number from another, so the causes name none.
  for (const double stand_in : {-1e4, -5e4, -65504.0}) {
    if (!masks) break;
    offer(refit, {Cause::finite_mask, matches("in which a masked key's logit is a finite number, not -inf")},
          [stand_in](const Terms& t) { return t.bias + t.band == kHidden ? stand_in : t.score + t.bias; });
  }
  for (const double limit : {20, 30, 50, 80, 100}) {
    offer(refit,
          {Cause::levelled_logits,
           matches("with its logits clamped, so that those beyond some limit weigh the same")},
          [limit](const Terms& t) {
            return t.bias + t.band == kHidden ? kHidden : std::clamp(t.score + t.bias, -limit, limit);
          });
  }
}

}  // namespace attn::diagnosis
