#include "probes/registry.hpp"

namespace attn {
namespace {

std::vector<Trial> derive(const Trial& base, const Scope& scope, Random& random) {
  // A kernel that takes nothing else has its mask judged by its results alone.
  if (!base.problem().can_show_weights()) return {};
  Trial reading = cut_down(base, 1024, scope.abilities);
  reading.mask_reading = MaskReading::always;
  reading.problem().backward = false;
  Variations variations(reading);
  variations.add();
  if (scope.abilities.has(ATTN_CAUSAL)) variations.add().problem().causal = !base.problem().causal;
  if (scope.abilities.has(ATTN_WINDOW))
    variations.add().problem().window_left = random.between(0, base.problem().kv_len / 2);
  // Masks of other kinds, each by itself.
  for (const Option* option : kOptions) {
    const bool is_other = option->effect == Option::Effect::hides && !option->mixes;
    if (!is_other || !scope.abilities.has(option->feature)) continue;
    Problem& masked = variations.add().problem();
    masked.causal = (scope.abilities.built_in & ATTN_CAUSAL) != 0;
    option->turn_on(masked, random);
  }
  return std::move(variations).in_order();
}

}  // namespace

Probe mask_probe() {
  return {.name = "mask",
          .question = "does each query use exactly its own keys and KV head?",
          .derive = derive,
          .share = 6,
          .trials = 3,
          .avoids = ATTN_PAGED | ATTN_DROPOUT};
}

}  // namespace attn
