#include "probes/registry.hpp"

namespace attn {
namespace {

void add_biases(Variations& variations, const Problem& problem, const Abilities& abilities, Random& random) {
  std::vector<DType> dtypes;
  if (abilities.has(ATTN_BIAS)) dtypes = {DType::f32, problem.dtype_of(Role::out)};
  if (abilities.has(ATTN_BOOL_MASK)) dtypes.push_back(DType::boolean);
  for (const DType dtype : problem.ragged() ? std::vector<DType>{} : dtypes) {
    for (const MaskPattern pattern :
         {MaskPattern::some_rows, MaskPattern::first_keys,
          random.pick({MaskPattern::causal, MaskPattern::last_keys, MaskPattern::random})}) {
      Trial& trial = variations.add();
      trial.problem().bias = dtype;
      trial.subject.recipe.mask = pattern;
      // Many kernels take a mask or `causal`, but not both.
      trial.problem().causal = problem.causal && (abilities.built_in & ATTN_CAUSAL) != 0;
      trial.subject.recipe.finite_mask =
          pattern != MaskPattern::some_rows && dtype != DType::boolean && random.percent(30);
      trial.placements[Role::bias].broadcast = random.pick({0U, 1U << kHead, 1U << kBatch | 1U << kHead});
    }
  }
}

std::vector<Trial> derive(const Trial& base, const Scope& scope, Random& random) {
  const Problem& problem = base.problem();
  const Abilities& abilities = scope.abilities;
  Variations variations(generated_like(base));
  if (abilities.has(ATTN_SCALE)) {
    for (const double scale : {-problem.softmax_scale(), 0.0, 1.0}) variations.add().problem().scale = scale;
  }
  if (abilities.has(ATTN_SOFTCAP)) {
    // A usual cap does nothing to logits of size 1.
    Trial& trial = variations.add();
    trial.problem().softcap = 30;
    trial.subject.recipe = {Family::large_logits, 40, trial.subject.recipe.seed, trial.subject.recipe.mask};
  }
  if (abilities.has(ATTN_WINDOW)) {
    for (const auto& [left, right] : {std::pair{0, 0}, {-1, 1}, {63, -1}, {64, 64}, {1 << 30, 0}}) {
      Problem& windowed = variations.add().problem();
      windowed.window_left = left;
      windowed.window_right = right;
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
  // A negative scale turns a masked -inf into +inf in any kernel that masks before it scales.
  return std::move(variations).shuffled(random, abilities.has(ATTN_SCALE) && scope.turn % 2 == 0 ? 1 : 0);
}

}  // namespace

Probe options_probe() {
  return {.name = "options",
          .question = "do unusual scales, windows, biases and fully masked rows come out right?",
          .derive = derive,
          .share = 10,
          .trials = 5,
          .essential = Probe::kAll};
}

}  // namespace attn
