#include "probes/registry.hpp"

namespace attn {
namespace {

void plant_nan(Trial& trial, Role role, Random& random) {
  trial.problem().backward = false;
  const Dims size = trial.problem().shape_of(role);
  PlantedNan& nan = trial.subject.nan.emplace(PlantedNan{role});
  for (int axis = 0; axis < 4; ++axis) nan.index[axis] = random.between(0, size[axis] - 1);
}

/// Padding has the logit 0, which outweighs every real key only when those are low, and no mask hides it. The
/// passes of one kernel may have different tiles, so the tail is half a tile as often as it is odd.
Trial with_low_logits_and_tail(Trial trial, const Scope& scope) {
  constexpr std::array kTails{64, 1, 64, 32, 64, 17};
  Problem& p = trial.problem();
  const int64_t length =
      length_from(p.kv_len / 128 * 128 + kTails[scope.turn % kTails.size()], scope.abilities);
  if (p.q_len == p.kv_len) p.q_len = length;
  p.kv_len = length;
  p.causal = p.causal && !scope.abilities.has(ATTN_CAUSAL);
  p.backward = scope.abilities.backward && p.can_have_gradients();
  trial.subject.recipe.family = Family::shifted_logits;
  trial.subject.recipe.level = -120;
  return trial;
}

std::vector<Trial> derive(const Trial& base, const Scope& scope, Random& random) {
  const Problem& problem = base.problem();
  Variations variations(generated_like(base));
  const auto add = [&](Family family, float level = 0) {
    Recipe& recipe = variations.add().subject.recipe;
    recipe.family = family;
    recipe.level = level;
  };
  // exp(-120) underflows in fp32 and exp(120) overflows, so these two show a missing or misplaced maximum.
  add(Family::shifted_logits, -120);
  if (!problem.ragged() && !scope.keeps_shape)
    variations.add() = with_low_logits_and_tail(generated_like(base), scope);
  const size_t fixed = variations.size();
  add(Family::shifted_logits, 120);
  // Below the finite values that kernels use in place of -inf.
  add(Family::shifted_logits, problem.is_quantised() ? -1000 : -1e5);
  add(Family::large_logits, 16);
  add(Family::large_logits, problem.is_quantised() ? 100 : 3600);
  // The edge of what real models reach.
  if (!problem.is_quantised()) {
    add(Family::shifted_logits, random.pick({-990.F, 990.F}));
    add(Family::large_logits, 200);
  }
  add(Family::sloped_logits, random.pick({-100.F, 100.F}));
  add(Family::uniform);
  add(Family::repeated);
  add(Family::outliers, 20);
  add(Family::offset, 3);
  // Their sum over a row is beyond fp16, and their mean is not.
  add(Family::flat, problem.is_quantised() ? 64 : 1024);
  if (!problem.is_quantised()) add(Family::tiny, 1e-4);
  if (!problem.ragged() && problem.dropout == 0 && problem.batch * problem.q_len * problem.kv_len > 0) {
    // With a mask, kernels differ on whether a masked row of V is multiplied by 0 or left out.
    const bool masked = is_masked(problem);
    plant_nan(variations.add(),
              masked ? random.pick({Role::q, Role::k}) : random.pick({Role::q, Role::k, Role::v}), random);
  }
  return std::move(variations).shuffled(random, fixed);
}

}  // namespace

Probe values_probe() {
  return {.name = "values",
          .question = "do extreme logits, correlated values and a NaN come out right?",
          .derive = derive,
          .share = 18,
          .trials = 9,
          .essential = Probe::kAll};
}

}  // namespace attn
