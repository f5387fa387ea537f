#include "attention/option.hpp"
#include "core/reject.hpp"

namespace attn {
namespace {

constexpr const char* kLate = "mask-before-softcap";
constexpr const char* kLateWords =
    "in which the mask comes before the softcap, so that masked keys keep some weight";

Term capped(const Term& score, double limit) { return Term::of(Op::tanh, {score / limit}) * limit; }

/// A usual cap does nothing to logits of size 1.
void with_large_logits(Problem& p, Recipe& recipe, Random& /*random*/) {
  p.softcap = 30;
  recipe = {Family::large_logits, 40, recipe.seed, recipe.mask};
}

template <bool kAfterMasks, bool kAfterBias>
bool capping_late(Problem& p, Edit& edit) {
  if ((kAfterMasks && !any_is_on(p, Option::Effect::hides)) || (!p.bias && !(kAfterMasks && kAfterBias)))
    return false;
  edit = [given = p](Program& program) {
    if (!kAfterBias) program.score = Term::of(Op::score);
    if (kAfterMasks) program.mask_the_score();
    program.score = capped(program.score, given.softcap);
    if (!kAfterBias) kBias.lower(given, program);
  };
  p.softcap = 0;
  return true;
}

}  // namespace

const Option kSoftcap{
    .name = "softcap",
    .spellings = "soft_cap logits_soft_cap logit_cap attn_logit_softcapping",
    .members = {{ATTN_HELD_AND_PASSED(softcap)}},
    .help = "Logits become X * tanh(logit / X)",
    .placeholder = "X",
    .check =
        [](const Problem& p) {
          require(p.softcap >= 0 && std::isfinite(p.softcap),
                  "softcap must be finite and not negative, but is {}", p.softcap);
        },
    .effect = Option::Effect::bends,
    .lower = [](const Problem& p, Program& program) { program.score = capped(program.score, p.softcap); },
    .feature = ATTN_SOFTCAP,
    .usual = [](Problem& p) { p.softcap = 1.5; },
    .chance = 12,
    .draw = [](Problem& p, Random& random) { p.softcap = random.pick({1.5, 4.0, 30.0}); },
    .edges = {with_large_logits},
    .mixes = true,
    .noun = "softcap",
    .trait = "softcap",
    .words = "softcap",
    .describe = [](const Problem& p) { return p.softcap > 0 ? fmt::format("softcap {:g}", p.softcap) : ""; },
    .misreadings = {{"softcap-ignored", "without the softcap", ignoring<kSoftcap>},
                    {kLate, kLateWords, capping_late<true, true>},
                    {kLate, kLateWords, capping_late<false, true>},
                    {kLate, kLateWords, capping_late<true, false>}},
};

}  // namespace attn
