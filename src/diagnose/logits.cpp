// A finite number in the place of an infinite one: for a masked key, or as a limit on the logits.
#include "diagnose/causes.hpp"

namespace attn::diagnosis {
namespace {

/// `logit` gives the new score of a key that is seen, and `hidden` that of any other.
void offer(Refit& refit, const Diagnosis& cause, const std::function<Term(const Term&)>& logit,
           double hidden) {
  refit.offer(cause, [&](Reading& r) {
    r.add_edit([logit, hidden](Program& program) {
      if (hidden != kHidden) program.mask_the_score();
      program.score = select(equal(program.score, kHidden), hidden, logit(program.score));
    });
  });
}

}  // namespace

void try_finite_logits(Refit& refit) {
  if (has_few_weights(refit.problem()) || !refit.beyond_worst()) return;
  // A result seldom tells one such number from another, so the causes name none.
  for (const double stand_in : {-1e4, -5e4, -65504.0}) {
    if (!is_masked(refit.problem())) break;
    offer(
        refit, {Cause::finite_mask, matches("in which a masked key's logit is a finite number, not -inf")},
        [](const Term& score) { return score; }, stand_in);
  }
  const Diagnosis clamped{Cause::levelled_logits,
                          matches("with its logits clamped, so that those beyond some limit weigh the same")};
  for (const double limit : {20, 30, 50, 80, 100}) {
    offer(refit, clamped, [limit](const Term& score) { return clamp(score, -limit, limit); }, kHidden);
    // A backward pass that is written by hand may pass over the clamp.
    if (!refit.problem().backward) continue;
    offer(
        refit, clamped,
        [limit](const Term& score) { return with_unit_slope(score, clamp(score, -limit, limit)); }, kHidden);
  }
}

}  // namespace attn::diagnosis
