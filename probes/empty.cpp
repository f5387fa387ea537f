#include "probes/registry.hpp"

namespace attn {
namespace {

std::vector<Trial> derive(const Trial& base, const Scope& /*scope*/, Random& random) {
  const Problem& problem = base.problem();
  Variations variations(generated_like(base));
  if (!problem.ragged()) {
    variations.add().problem().kv_len = 0;
    variations.add().problem().q_len = 0;
    variations.add().problem().batch = 0;
    return std::move(variations).in_order();
  }
  const int64_t emptied = random.between(0, std::max<int64_t>(problem.batch - 2, 0));
  for (const auto& [no_queries, no_keys] : {std::pair{true, true}, {false, true}, {true, false}}) {
    if (no_queries && problem.cu_seqlens_q.empty()) continue;
    std::vector<SequenceChoice> sequences;
    for (int64_t i = 0; i < problem.batch; ++i) {
      const Sequence s = problem.sequence(i);
      sequences.push_back(
          {i, i == emptied && no_queries ? 0 : s.q_len, i == emptied && no_keys ? 0 : s.kv_len});
    }
    variations.add().problem() = with_sequences(problem, sequences);
  }
  return std::move(variations).in_order();
}

}  // namespace

Probe empty_probe() {
  return {.name = "empty",
          .question = "does it cope with no keys, no queries and no batch?",
          .derive = derive,
          .share = 4,
          .trials = 3,
          .at_edges = true};
}

}  // namespace attn
