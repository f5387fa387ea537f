#pragma once

// The gradients of the bias and of a head's sink. docs/verdicts.md derives the terms.

#include <atomic>

#include "reference/allowance.hpp"

namespace attn::reference {

ATTN_HD inline void add_atomically(double& sum, double term) {
#ifdef __CUDA_ARCH__
  atomicAdd(&sum, term);
#else
  std::atomic_ref(sum).fetch_add(term, std::memory_order_relaxed);
#endif
}

/// Adds p * gap, where `p` has the error `error`, and `gap` holds the D of `row`.
ATTN_HD inline void add_term(const Call& call, const Total& total, const Dims& at, double p, double error,
                             double gap, double gap_error, const RowState& row) {
  const int64_t i =
      at[0] * total.stride[0] + at[1] * total.stride[1] + at[2] * total.stride[2] + at[3] * total.stride[3];
  const double size = std::abs(p * gap);
  const double own = error * std::abs(gap) + p * gap_error + total.roundoff * size +
                     lesser(size, greater(call.gradient_floor, total.underflow));
  const double random = own + p * row.delta_rss;
  add_atomically(total.result.value[i], p * gap);
  add_atomically(total.squares[i], row.unchecked ? kInfinity : random * random);
  add_atomically(total.bounds[i], own + p * row.delta_sum + call.model.one_sided_sum * size);
}

/// A sink is a key whose value is 0, so that its dP is 0 too.
ATTN_HD inline void add_sink_term(const Call& call, const Query& query, const RowState& row) {
  if (!call.sink_gradient) return;
  const double p = exp_negative(sink_sums(call, query).top - row.shift - row.log_sum);
  add_term(call, call.sink_gradient, {0, query.head, 0, 0}, p, p * row.rel, -row.delta, 0, row);
}

ATTN_HD inline void finish_total(const Total& total, int64_t i) {
  const double rounding = total.roundoff * std::abs(total.result.value[i]) + total.underflow;
  const bool unchecked = !(total.squares[i] < kInfinity);
  total.result.typical[i] = stored_allowance(rounding + 4 * std::sqrt(total.squares[i]), unchecked);
  total.result.worst[i] = stored_allowance(rounding + 2 * total.bounds[i], unchecked);
}

}  // namespace attn::reference
