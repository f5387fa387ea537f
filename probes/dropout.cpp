#include "probes/registry.hpp"

namespace attn {
namespace {

std::vector<Trial> derive(const Trial& base, const Scope& scope, Random& random) {
  Trial trial = cut_down(generated_like(base), 256, scope.abilities);
  Problem& p = trial.problem();
  if (p.dropout == 0) p.dropout = random.pick({0.1, 0.17, 0.5});
  p.dropout_seed = random.next() >> 2;
  p.dropout_offset = 4 * random.between(0, 8);
  Variations variations(trial);
  // Enough weights to measure a rate, and to compare heads and batch entries.
  if (!p.ragged() && scope.turn % 2 == 0) {
    Problem& ample = variations.add().problem();
    ample.batch = 2;
    ample.heads = 2 * p.group_size();
    ample.kv_heads = 2;
    ample.q_len = std::max(p.q_len, length_from(96, scope.abilities));
    ample.kv_len = std::max(p.kv_len, length_from(96, scope.abilities));
  }
  variations.add();
  std::vector<Trial> trials = std::move(variations).in_order();
  return p.can_show_weights() ? trials : std::vector<Trial>{};
}

}  // namespace

Probe dropout_probe() {
  return {
      .name = "dropout",
      .question = "has the mask the right rate, is it independent and repeatable, and does backward use it?",
      .derive = derive,
      .share = 4,
      .wants = ATTN_DROPOUT,
      .avoids = ATTN_PAGED | ATTN_APPEND};
}

}  // namespace attn
