// A user's score function, and those that an audit draws. They repeat their tables, and so suit any sizes.
#include "attention/option.hpp"
#include "attention/options/misreadings.hpp"
#include "core/reject.hpp"

namespace attn {
namespace {

Function relative_bias(Random& random) {
  constexpr int64_t kReach = 48;
  constexpr int64_t kHeads = 5;
  const Distribution normal{.seed = random.next()};
  std::vector<double> terms(kHeads * (2 * kReach + 1));
  for (int64_t i = 0; i < std::ssize(terms); ++i) terms[i] = normal.at({0, 0, 0, i});
  const Term distance = clamp(Term::of(Op::row) - Term::of(Op::key), -kReach, kReach);
  return {Term::of(Op::score) + Term::lookup({DType::f32, {kHeads, 2 * kReach + 1}, terms},
                                             {Term::of(Op::head) % kHeads, distance + kReach}),
          "relative bias"};
}

Function softcap(Random& random) {
  const double limit = random.pick({1.5, 4.0});
  return {Term::of(Op::tanh, {Term::of(Op::score) / limit}) * limit, "softcap"};
}

bool before_the_scale(Problem& p, Edit& /*edit*/) {
  const double scale = p.softmax_scale();
  if (scale == 0) return false;
  p.score_mod.term =
      substituted(p.score_mod.term.value(), {{Op::score, Term::of(Op::score) / scale}}) * scale;
  return true;
}

bool without_slope(Problem& p, Edit& /*edit*/) {
  p.score_mod.term = with_unit_slope(Term::of(Op::score), p.score_mod.term.value());
  return p.backward;
}

}  // namespace

const Option kScoreMod{
    .name = "score_mod",
    .members = {{ATTN_HELD_AND_PASSED(score_mod)}},
    .first_format = 2,
    .help = "A Python function (score, b, h, q_idx, kv_idx) that gives a pair's logit",
    .placeholder = "FILE:FN",
    .check =
        [](const Problem& p) {
          require(!p.score_mod || is_floating((*p.score_mod.term)->dtype),
                  "a score function must give a float");
        },
    .effect = Option::Effect::bends,
    .lower = [](const Problem& p, Program& program) { program.score = program.applied(p.score_mod); },
    .feature = ATTN_SCORE_MOD,
    .usual =
        [](Problem& p) {
          Random random(0);
          p.score_mod = relative_bias(random);
        },
    .chance = 15,
    .draw = [](Problem& p, Random& random) { p.score_mod = random.pick({relative_bias, softcap})(random); },
    .edges = {[](Problem& p, Recipe&, Random& random) { p.score_mod = softcap(random); }},
    .stands_alone = true,
    .noun = "score_mod",
    .trait = "score-mod",
    .words = "a score function",
    .describe = [](const Problem& p) { return p.score_mod ? "score_mod " + p.score_mod.name : ""; },
    .misreadings = with_renumberings<&Problem::score_mod>(
        {{"score-mod-ignored", "without the score function", ignoring<kScoreMod>},
         {"score-mod-unscaled", "in which the score function comes before the scale", before_the_scale},
         {"score-mod-slope", "whose backward pass leaves out the score function's derivative",
          without_slope}}),
};

}  // namespace attn
