#include "probes/registry.hpp"

namespace attn {
namespace {

std::vector<Trial> derive(const Trial& base, const Scope& scope, Random& /*random*/) {
  // On the CPU it takes minutes.
  if (base.problem().ragged() || (!scope.requested && (!scope.gpu || scope.turn > 0))) return {};
  Trial large = generated_like(base);
  large.sampled = true;
  large.subject.recipe = {.seed = base.subject.recipe.seed};
  Problem& p = large.problem();
  p.heads = p.kv_heads = 16;
  p.q_len = p.kv_len = length_from(scope.gpu ? 256 : 16, scope.abilities);
  if (p.latent == 0) p.v_dim = p.head_dim;
  p.bias.reset();
  p.dropout = 0;
  std::vector<Trial> trials;
  for (const bool backward : {false, true}) {
    if (backward && (!scope.gpu || !scope.abilities.backward || !p.can_have_gradients())) break;
    p.backward = backward;
    for (const int bits : {32, 31}) {
      // A tenth of the entries lie past the limit.
      p.batch = (int64_t{1} << bits) / (p.heads * p.q_len * p.head_dim) * 11 / 10;
      // A kernel's own results and scratch memory come on top of ours.
      const double room = scope.abilities.has(ATTN_OWN_OUTPUTS) || p.backward ? 1.8 : 1.2;
      if (room * static_cast<double>(bytes_of(large)) >= static_cast<double>(scope.free_memory)) continue;
      trials.push_back(large);
      break;
    }
  }
  return trials;
}

}  // namespace

Probe large_probe() {
  return {.name = "large",
          .question = "is a contiguous case of over 2^31 elements right, on sampled heads?",
          .derive = derive,
          .is_costly = true,
          .avoids = ATTN_VARLEN | ATTN_PAGED | ATTN_SEQUSED};
}

}  // namespace attn
