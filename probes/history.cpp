#include "probes/registry.hpp"

namespace attn {
namespace {

std::vector<Trial> derive(const Trial& base, const Scope& scope, Random& random) {
  const Problem& problem = base.problem();
  const Abilities& abilities = scope.abilities;
  Variations variations(base);
  const auto after = [&]() -> Trial& { return variations.add().earlier.emplace_back(generated_like(base)); };
  // The same buffers, with other values.
  after().subject.recipe.seed = random.next();

  for (const Role role : placed_roles(problem, abilities)) {
    const Placement other = random.pick<Placement>(
        {{.pad = 64}, {.spare_rows = 8}, {.order = AxisOrder{kRow, kBatch, kHead, kColumn}}});
    after().placements[role] = other;
    Trial& trial = variations.add();
    trial.earlier = {generated_like(base)};
    trial.placements[role] = other;
  }
  for (const Option* option : kOptions) {
    if (option->chance == 0 || option->form() == Option::Form::none || !abilities.has(option->feature) ||
        !option->goes_with(problem))
      continue;
    Problem& other = after().problem();
    option->turn_on(other, random);
    if (option->agree(other, problem)) option->turn_off(other);
  }
  if (size_of(problem.dtype) == 2 && !problem.bias)
    after().problem().dtype = problem.dtype == DType::f16 ? DType::bf16 : DType::f16;
  if (!problem.ragged()) {
    after().problem().kv_len += length_from(1, abilities);
    after().problem().q_len += length_from(1, abilities);
    after().problem().batch += 1;
  }
  return std::move(variations).shuffled(random, 1);
}

}  // namespace

Probe history_probe() {
  return {.name = "history",
          .question =
              "is a call right after one that differs in one thing, and are that one's results left alone?",
          .derive = derive,
          .share = 5,
          .trials = 5};
}

}  // namespace attn
