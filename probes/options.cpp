#include <algorithm>

#include "probes/registry.hpp"

namespace attn {
namespace {

/// Many kernels take a mask or `causal`, but not both.
bool is_built_in_causal(const Problem& problem, const Abilities& abilities) {
  return problem.causal && (abilities.built_in & ATTN_CAUSAL) != 0;
}

std::vector<DType> bias_dtypes(const Problem& problem, const Abilities& abilities) {
  std::vector<DType> dtypes;
  if (problem.ragged() || !kBias.goes_with(problem)) return dtypes;
  if (abilities.has(ATTN_BIAS)) dtypes = {DType::f32, problem.dtype_of(Role::out)};
  if (abilities.has(ATTN_BOOL_MASK)) dtypes.push_back(DType::boolean);
  return dtypes;
}

void add_biases(Variations& variations, const Problem& problem, const Abilities& abilities, Random& random) {
  for (const DType dtype : bias_dtypes(problem, abilities)) {
    for (const MaskPattern pattern :
         {MaskPattern::some_rows, MaskPattern::first_keys,
          random.pick({MaskPattern::causal, MaskPattern::last_keys, MaskPattern::random})}) {
      Trial& trial = variations.add();
      trial.problem().bias = dtype;
      trial.subject.recipe.mask = pattern;
      trial.problem().causal = is_built_in_causal(problem, abilities);
      trial.subject.recipe.finite_mask =
          pattern != MaskPattern::some_rows && dtype != DType::boolean && random.percent(30);
      trial.placements[Role::bias].broadcast = random.pick({0U, 1U << kHead, 1U << kBatch | 1U << kHead});
    }
  }
}

/// Models cut a mask out of a larger one, and look a relative bias up with its heads innermost.
void add_bias_layouts(std::vector<Trial>& trials, Trial trial, const Abilities& abilities) {
  Problem& problem = trial.problem();
  problem.causal = is_built_in_causal(problem, abilities);
  for (const DType dtype : bias_dtypes(problem, abilities)) {
    if (dtype != DType::boolean && dtype != problem.dtype_of(Role::out)) continue;
    problem.bias = dtype;
    trial.subject.recipe.mask = dtype == DType::boolean ? MaskPattern::random : MaskPattern::none;
    trials.emplace_back(trial).placements[Role::bias] = {.pad = 64, .spare_rows = 5};
    if (dtype != DType::boolean)
      trials.emplace_back(trial).placements[Role::bias] = {.order = AxisOrder{kBatch, kRow, kColumn, kHead}};
  }
}

std::vector<Trial> derive(const Trial& base, const Scope& scope, Random& random) {
  const Problem& problem = base.problem();
  const Abilities& abilities = scope.abilities;
  Variations variations(generated_like(base));
  // The first edge of the scale tells most, so it leads every other turn.
  std::array options = kOptions;
  std::ranges::stable_partition(options, [](const Option* option) { return option == &kScale; });
  for (const Option* option : options) {
    if (!abilities.has(option->feature) || !option->goes_with(problem)) continue;
    for (const auto edge : option->edges) {
      Trial& trial = variations.add();
      if (option == &kMaskMod) trial.problem().causal = is_built_in_causal(problem, abilities);
      edge(trial.problem(), trial.subject.recipe, random);
    }
  }
  if (abilities.has(ATTN_CAUSAL) && !problem.ragged()) {
    // Aligned bottom-right, the first rows see no key.
    Problem& tall = variations.add().problem();
    tall.causal = true;
    // With the many keys of a decoding case, as many queries would take thousands of times as long.
    tall.kv_len = std::min(problem.kv_len, length_from(problem.q_len + 128, abilities));
    tall.q_len = tall.kv_len + length_from(random.pick({1, 64, 130}), abilities);
    if (abilities.has(ATTN_BOTTOM_RIGHT)) tall.align = Align::bottom_right;
  }
  add_biases(variations, problem, abilities, random);
  std::vector<Trial> trials =
      std::move(variations).shuffled(random, abilities.has(ATTN_SCALE) && scope.turn % 2 == 0 ? 1 : 0);
  if (scope.turn == 0) add_bias_layouts(trials, generated_like(base), abilities);
  return trials;
}

}  // namespace

Probe options_probe() {
  return {.name = "options",
          .question = "do unusual scales, windows, masks, biases and fully masked rows come out right?",
          .derive = derive,
          .share = 10,
          .trials = 5,
          .essential = Probe::kAll};
}

}  // namespace attn
