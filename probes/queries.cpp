// One row of one sequence, as decoding, a chunk of a prefill and a whole prefill compute it.
#include <fmt/format.h>

#include "probes/packing.hpp"
#include "probes/registry.hpp"

namespace attn {
namespace {

constexpr int64_t kPrefill = 130;
constexpr int64_t kPart = 17;
constexpr int64_t kPast = 600;  ///< Keys before the row, enough for a decoding kernel to split them.

/// Whether row 0 stays on its diagonal only if the keys go with the queries.
bool keys_go_with_queries(const Problem& p) {
  return p.align == Align::bottom_right && !p.diagonal && any_is_on(p, &Option::follows_diagonal);
}

/// Row 0 keeps its values and its keys.
Trial with_queries(Trial trial, int64_t queries) {
  Problem& p = trial.problem();
  const int64_t keys = p.kv_len - (keys_go_with_queries(p) ? p.q_len - queries : 0);
  if (p.ragged()) p = with_sequences(p, {{0, queries, keys}});
  p.q_len = queries;
  p.kv_len = keys;
  return trial;
}

std::vector<Trial> derive(const Trial& base, const Scope& scope, Random& random) {
  const Abilities& abilities = scope.abilities;
  if (scope.longest_q == 1 || abilities.requires_that(ATTN_NEEDS_SAME_LENGTH)) return {};
  Trial prefill = generated_like(base);
  prefill.first_row = true;
  Problem& p = prefill.problem();
  p.batch = 1;
  p.q_len = scope.longest_q > 0 ? scope.longest_q : length_from(kPrefill, abilities);
  p.kv_len = length_from(kPast + p.q_len, abilities);
  p.backward = false;
  p.bias.reset();
  p.dropout = 0;
  // At the top left, row 0 would see one key.
  if (p.align == Align::top_left && abilities.has(ATTN_CAUSAL)) p.causal = false;
  // Row 0 must not see the keys that go.
  if (keys_go_with_queries(p) && !p.causal && p.window_right != 0) {
    if (!abilities.has(ATTN_CAUSAL)) return {};
    p.causal = true;
  }
  pack(p, packing_of(p), abilities, random);
  std::vector trials{prefill, with_queries(prefill, std::min(kPart, p.q_len - 1)), with_queries(prefill, 1)};
  add_in_fp32(trials, prefill, abilities);
  return trials;
}

Observation examine_row(Runner& runner, const Trial& trial) {
  Observation whole = runner.run(trial);
  const int64_t queries = trial.problem().q_len;
  if (!whole.passed() || whole.finding || queries == 1 || trial.problem().batch != 1) return whole;
  const auto bits_with = [&](int64_t count) {
    return runner.run(with_queries(trial, count)).hashes[Role::out];
  };
  const uint64_t decoded = bits_with(1);
  if (decoded == 0 || decoded == whole.hashes[Role::out]) return whole;
  // Bits say nothing unless each side repeats.
  for (int round = 0; round < 3; ++round) {
    if (bits_with(1) != decoded || bits_with(queries) != whole.hashes[Role::out]) return whole;
  }
  constexpr double kMostCompiling = 2;
  const double compiled = runner.compile_seconds();
  int64_t same = 1;
  int64_t other = queries;
  while (other - same > 1 && runner.compile_seconds() - compiled < kMostCompiling) {
    const int64_t middle = (same + other) / 2;
    const uint64_t bits = bits_with(middle);
    if (bits == 0) break;
    (bits == decoded ? same : other) = middle;
  }
  whole.finding = {
      .code = Code::query_variant,
      .message = "a row's output differs in its bits between decoding and prefill",
      .tensor = "out",
      .notes = {{"starts", other - same == 1 ? fmt::format("at {} queries", other)
                                             : fmt::format("between {} and {} queries", same + 1, other)}},
      .pass = Pass::forward};
  return whole;
}

}  // namespace

Probe queries_probe() {
  return {.name = "queries",
          .question = "does a row give the same bits in decoding, in a chunk and in a whole prefill?",
          .derive = derive,
          .examine = examine_row,
          .trials = 3,
          .essential = 1,
          .is_costly = true,
          .avoids = ATTN_DROPOUT};
}

}  // namespace attn
