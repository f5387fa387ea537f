#include <algorithm>

#include "probes/registry.hpp"

namespace attn {
namespace {

std::vector<Trial> derive(const Trial& base, const Scope& scope, Random& random) {
  if (base.problem().ragged() || base.problem().dropout > 0) return {};
  Trial trial = base;
  trial.first_entry = true;
  trial.problem().backward = false;
  if (base.subject.source) return base.problem().batch > 1 ? std::vector{trial} : std::vector<Trial>{};
  Variations variations(trial);
  variations.add().problem().batch = random.pick({4, 9});
  if (base.problem().batch > 1) variations.add();
  // Alone, one head leaves the device idle, so kernels split its keys. Beside many others they do not.
  Problem& thin = variations.add().problem();
  thin.batch = 67;
  thin.heads = thin.kv_heads = 1;
  thin.q_len = std::min(thin.q_len, length_from(17, scope.abilities));
  thin.kv_len = length_from(2049, scope.abilities);
  thin.causal = thin.causal && (scope.abilities.built_in & ATTN_CAUSAL) != 0;
  std::vector<Trial> trials = std::move(variations).in_order();
  add_in_fp32(trials, trials.back(), scope.abilities);
  return trials;
}

Observation examine_alone(Runner& runner, const Trial& trial) {
  Trial alone = trial;
  alone.problem().batch = 1;
  const auto bits_of = [&](const Trial& run) { return runner.run(run).hashes[Role::out]; };
  Observation together = runner.run(trial);
  if (!together.passed() || together.finding) return together;
  const uint64_t single = bits_of(alone);
  if (single == 0 || single == together.hashes[Role::out]) return together;
  // Bits say nothing unless each side repeats.
  for (int round = 0; round < 3; ++round) {
    if (bits_of(alone) != single || bits_of(trial) != together.hashes[Role::out]) return together;
  }
  together.finding = {
      .code = Code::batch_variant,
      .message = "a sequence's output differs in its bits when it runs alone and beside others",
      .tensor = "out",
      .pass = Pass::forward};
  return together;
}

}  // namespace

Probe batch_probe() {
  return {.name = "batch",
          .question = "does a sequence give the same bits alone and beside others?",
          .derive = derive,
          .examine = examine_alone,
          .share = 2,
          .avoids = ATTN_VARLEN | ATTN_PAGED | ATTN_SEQUSED | ATTN_DROPOUT};
}

}  // namespace attn
