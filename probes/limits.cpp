#include "probes/registry.hpp"

namespace attn {
namespace {

/// The y and z axes of a CUDA grid end at 65,535.
constexpr int64_t kPastGrid = 65536;

std::vector<Trial> derive(const Trial& base, const Scope& scope, Random& /*random*/) {
  Trial tiny = generated_like(base);
  Problem& problem = tiny.problem();
  if (problem.ragged() || (scope.turn % 8 != 0 && scope.turn > 1 && !scope.requested)) return {};
  problem.batch = problem.heads = problem.kv_heads = 1;
  problem.q_len = problem.kv_len = length_from(4, scope.abilities);
  narrow_heads(problem, scope);
  problem.bias.reset();
  problem.dropout = 0;
  tiny.sampled = true;
  Variations variations(tiny);
  variations.add().problem().batch = kPastGrid;
  Problem& many_heads = variations.add().problem();
  many_heads.heads = many_heads.kv_heads = kPastGrid;
  std::vector<Trial> trials = std::move(variations).in_order();
  std::erase_if(trials, [&](const Trial& trial) {
    return bytes_of(trial) > (scope.gpu ? scope.free_memory / 4 : 300 << 20);
  });
  return trials;
}

}  // namespace

Probe limits_probe() {
  return {.name = "limits",
          .question = "does it launch with 65,536 batch entries, and as many heads?",
          .derive = derive,
          .trials = 2,
          .is_costly = true,
          .in_check = true,
          .avoids = ATTN_VARLEN | ATTN_PAGED | ATTN_SEQUSED};
}

}  // namespace attn
