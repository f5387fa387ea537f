// A finite number in the place of an infinite one, which shows only once the logits are extreme.
#include <algorithm>
#include <numeric>

#include "diagnose/causes.hpp"
#include "reference/mask.hpp"

namespace attn::diagnosis {
namespace {

/// The scores are changed on the host, one by one. Shrinking brings a case down to this.
constexpr double kMostProducts = 1 << 23;
constexpr double kHidden = -std::numeric_limits<double>::infinity();

/// Replaces the masks and the bias by the one bias that turns each logit into change(logit). A masked key's
/// logit is -inf.
void change_logits(Reading& r, const std::function<double(double)>& change) {
  r.gather_pages();
  Problem& p = r.problem;
  const std::vector<double> q = host_values(*r.device, r.tensors[Role::q]);
  const std::vector<double> k = host_values(*r.device, r.tensors[Role::k]);
  const auto bound = [](int64_t window) { return window < 0 ? reference::Band::kUnbounded : window; };
  const reference::Band band{p.q_len, p.kv_len, r.diagonal(), bound(p.window_left),
                             p.causal ? 0 : bound(p.window_right)};
  if (!p.bias) r.device->fill_elements(r.replace(Role::bias, DType::f32, p.shape_of(Role::bias)), 0);
  r.map(Role::bias, DType::f64, [&](const Dims& at, double stored) {
    const int64_t head = at[kBatch] * p.heads + at[kHead];
    const double* query = &q[(head * p.q_len + at[kRow]) * p.head_dim];
    const double* key = &k[(head / p.group_size() * p.kv_len + at[kColumn]) * p.head_dim];
    const double score = p.softmax_scale() * std::inner_product(key, key + p.head_dim, query, 0.0);
    const double bias = p.bias == DType::boolean ? std::log(stored) : stored;
    const bool seen = band.keys_of({at[kRow], at[kRow] + 1}).contains(at[kColumn]);
    return change(seen ? score + bias : kHidden) - score;
  });
  p.bias = DType::f64;
  p.causal = false;
  p.window_left = p.window_right = -1;
}

}  // namespace

void try_finite_logits(Refit& refit) {
  const Problem& p = refit.problem();
  const double products =
      static_cast<double>(count_of(p.shape_of(Role::bias))) * static_cast<double>(p.head_dim);
  if (!refit.beyond_worst() || has_few_weights(p) || products > kMostProducts) return;
  if (p.softcap > 0 || p.alibi || p.dtype == DType::e4m3) return;
  const auto offer = [&](const Diagnosis& cause, const std::function<double(double)>& change) {
    refit.offer(
        cause, [&](Reading& r) { r.late_change = [change](Reading& part) { change_logits(part, change); }; });
  };
  // A result seldom tells one such number from another, so the causes name none.
  for (const double stand_in : {-1e4, -5e4, -65504.0}) {
    if (!p.causal && !p.windowed() && !p.bias) break;
    offer({Cause::finite_mask, matches("in which a masked key's logit is a finite number, not -inf")},
          [stand_in](double logit) { return logit == kHidden ? stand_in : logit; });
  }
  for (const double limit : {20, 30, 50, 80, 100}) {
    offer({Cause::levelled_logits,
           matches("with its logits clamped, so that those beyond some limit weigh the same")},
          [limit](double logit) { return logit == kHidden ? logit : std::clamp(logit, -limit, limit); });
  }
}

}  // namespace attn::diagnosis
