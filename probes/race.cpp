#include <fmt/format.h>

#include "core/text.hpp"
#include "probes/delays.hpp"
#include "probes/packing.hpp"
#include "probes/registry.hpp"

namespace attn {
namespace {

/// Warps drift apart only when they have many tiles to go through.
Trial with_many_tiles(Trial trial, int64_t batch, int64_t heads, int64_t length, const Scope& scope) {
  Problem& p = trial.problem();
  p.batch = batch;
  const int64_t group = p.group_size();
  p.kv_heads = ceil_div(heads, group);
  p.heads = p.kv_heads * group;
  p.q_len = p.kv_len = length_from(length, scope.abilities);
  p.bias.reset();
  return trial;
}

std::vector<Trial> derive(const Trial& base, const Scope& scope, Random& random) {
  Trial repeated = base;
  repeated.reruns = {.count = scope.gpu ? 300 : 6, .seconds = 0.25, .seed = random.next()};
  const bool may_grow = !base.subject.source && base.problem().dropout == 0;
  const bool may_stretch = may_grow && !base.problem().ragged();
  if (!scope.gpu)
    return may_stretch ? std::vector{with_many_tiles(repeated, 1, 2, 130, scope), repeated}
                       : std::vector{repeated};

  std::vector<Trial> trials;
  if (may_grow) {
    const Trial longer =
        may_stretch ? with_many_tiles(repeated, 4, 8, random.pick({512, 1024}), scope) : repeated;
    trials.push_back(on_a_full_card(longer, scope.abilities));
  }
  // Each new kernel must be patched, so only some cases begin with delays.
  const bool keeps_shape = !may_stretch || scope.keeps_shape;
  const Trial delayed =
      with_delays(keeps_shape ? base : with_many_tiles(base, 2, 4, 512, scope), 100, 0.4, random.next());
  if (scope.turn < 2 || scope.turn % 4 == 2)
    trials.insert(scope.turn < 2 ? trials.end() : trials.begin(), delayed);
  trials.push_back(repeated);
  return trials;
}

Observation examine_reruns(Runner& runner, const Trial& trial) {
  if (trial.reruns.delays) return examine_delays(runner, trial);
  Observation observation = runner.run(trial);
  for (const Role role : kOutputs) {
    if (observation.finding || observation.reruns.differing[role] == 0) continue;
    observation.finding =
        drift_finding(role, observation.reruns.differing[role], observation.reruns.runs - 1);
  }
  return observation;
}

}  // namespace

Trial on_a_full_card(const Trial& trial, const Abilities& abilities) {
  constexpr int64_t kBlocks = 1024;
  constexpr int64_t kRowsInBlock = 128;
  Trial full = trial;
  for (;;) {
    const Problem& p = full.problem();
    const int64_t blocks = p.batch * p.kv_heads * ceil_div(p.q_len * p.group_size(), kRowsInBlock);
    if (blocks == 0 || blocks >= kBlocks || 2 * bytes_of(full) > kLargeTrialBytes) return full;
    Trial more = generated_like(full);
    more.reruns = trial.reruns;
    Trial wider = more;
    more.problem().batch *= 2;
    Random random(0);
    if (p.ragged()) pack(more.problem(), packing_of(p), abilities, random);
    wider.problem().heads *= 2;
    wider.problem().kv_heads *= 2;
    if (broken_limit(abilities, more) && broken_limit(abilities, wider)) return full;
    full = broken_limit(abilities, more) ? wider : more;
  }
}

Finding drift_finding(Role role, int64_t differing, int64_t reruns) {
  return {.code = Code::nondeterministic,
          .message = fmt::format("{} changes from run to run, within its rounding allowance", name_of(role)),
          .tensor = std::string(name_of(role)),
          .notes = {{"rate", fmt::format("{} of {} differ from the first run in some bit",
                                         with_commas(differing), counted(reruns, "rerun"))}},
          .pass = pass_of(role)};
}

Probe race_probe() {
  return {.name = "race",
          .question = "do reruns give the same results, also with warps held up?",
          .derive = derive,
          .examine = examine_reruns,
          .share = 4,
          .essential = 2};
}

}  // namespace attn
