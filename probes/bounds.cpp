#include "probes/registry.hpp"

namespace attn {
namespace {

std::vector<Trial> derive(const Trial& base, const Scope& /*scope*/, Random& /*random*/) {
  Variations variations(base);
  for (const Guard guard : {Guard::end, Guard::start}) {
    Trial& trial = variations.add();
    for (const Role role : kRoles) {
      if (role != Role::workspace && (!base.problem().uses(role) || role == Role::dropout_keep)) continue;
      const bool is_cache = base.problem().append && has_key_rows(role);
      trial.placements[role].guard = guard;
      trial.placements[role].read_only = is_input(role) && guard == Guard::start && !is_cache;
    }
    trial.own_memory_guard = guard;
    trial.poison[Area::own_memory] = kNanPoison;
  }
  return std::move(variations).in_order();
}

}  // namespace

Probe bounds_probe() {
  return {.name = "bounds",
          .question = "does it stay inside its tensors, and leave its inputs alone?",
          .derive = derive,
          .share = 8,
          .trials = 2,
          .in_check = true,
          .at_edges = true};
}

}  // namespace attn
