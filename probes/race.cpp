#include <fmt/format.h>

#include "core/text.hpp"
#include "probes/registry.hpp"

namespace attn {
namespace {

std::vector<Trial> derive(const Trial& base, const Scope& scope, Random& random) {
  Trial repeated = base;
  repeated.reruns = {.count = scope.gpu ? 300 : 6, .seconds = 0.25, .seed = random.next()};
  Variations variations(repeated);
  if (!base.problem().ragged() && !base.subject.source && base.problem().dropout == 0) {
    // Warps drift apart only when they have many tiles to go through, on a device that is full.
    Problem& busy = variations.add().problem();
    const int64_t length = length_from(scope.gpu ? random.pick({512, 1024, 2048}) : 130, scope.abilities);
    busy.batch = scope.gpu ? 4 : 1;
    busy.kv_heads = ceil_div(scope.gpu ? 8 : 2, base.problem().group_size());
    busy.heads = busy.kv_heads * base.problem().group_size();
    busy.q_len = busy.kv_len = length;
    busy.bias.reset();
  }
  variations.add();
  return std::move(variations).in_order();
}

Observation examine_drift(Runner& runner, const Trial& trial) {
  Observation observation = runner.run(trial);
  for (const Role role : kOutputs) {
    if (observation.finding || observation.reruns.differing[role] == 0) continue;
    observation.finding =
        drift_finding(role, observation.reruns.differing[role], observation.reruns.runs - 1);
  }
  return observation;
}

}  // namespace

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
          .question = "do reruns under disturbance give the same results?",
          .derive = derive,
          .examine = examine_drift,
          .share = 4};
}

}  // namespace attn
