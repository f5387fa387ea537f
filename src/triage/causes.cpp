#include <algorithm>

#include "triage/resize.hpp"
#include "triage/steps.hpp"

namespace attn {
namespace {

/// So many wrong numbers fit no reading by chance.
bool is_ample(const Problem& p) {
  constexpr int64_t kWeights = 1024;
  return p.kv_len >= 16 && p.batch * p.heads * p.q_len * p.kv_len >= kWeights;
}

Trial reseeded(Trial trial) {
  trial.subject.source.reset();
  trial.subject.recipe.seed = mix(trial.subject.recipe.seed, 1);
  return trial;
}

/// By whole tiles or by heads, so that the lengths keep their tails.
std::vector<Trial> larger_cases(const Trial& trial) {
  const Problem& p = trial.problem();
  std::vector<Trial> cases{trial};
  // A latent cache has one KV head.
  if (p.ragged())
    return {trial, resized(trial, Dimension::kv_heads, 4 * p.kv_heads), resized(trial, Dimension::group, 16)};
  cases.push_back(resized(trial, Dimension::batch, std::max<int64_t>(p.batch, 8)));
  const Trial more_keys = resized(trial, Dimension::kv_len, p.kv_len + 128);
  cases.push_back(resized(more_keys, Dimension::q_len, p.q_len + 128));
  cases.push_back(resized(more_keys, Dimension::batch, std::max<int64_t>(p.batch, 8)));
  return cases;
}

}  // namespace

void confirm_cause(Lab& lab, Failure& failure) {
  constexpr int kMostCases = 2;
  Finding& finding = failure.observation.finding.value();
  // That a row sees no key is a fact, and no fit.
  if (!finding.fit || finding.fit == failure.confirmed || finding.fit == Cause::no_key || failure.blamed())
    return;
  std::vector<Trial> cases = larger_cases(failure.trial);
  if (failure.measured_on && failure.measured_on != failure.trial) {
    const std::vector<Trial> unshrunk = larger_cases(*failure.measured_on);
    cases.insert(cases.begin(), unshrunk[0]);
    cases.insert(cases.end(), unshrunk.begin() + 1, unshrunk.end());
  }
  std::erase_if(cases, [](const Trial& trial) { return !is_ample(trial.problem()); });
  int other_fits = 0;
  for (const Trial& larger : cases) {
    Trial second = reseeded(larger);
    const Observation observation = lab.examine_changed(second);
    if (observation.finding && observation.finding->fit == finding.fit)
      return void(failure.confirmed = finding.fit);
    if (observation.failed() && ++other_fits == kMostCases) break;
  }
  // Saved values may be all that shows it, and they are a large case in themselves.
  if (other_fits == 0 && failure.trial.subject.source && is_ample(failure.trial.problem())) return;
  finding.fit.reset();
  finding.cause.clear();
  finding.key.clear();
  failure.observation.flags.clear();
}

}  // namespace attn
