// A tensor over the pairs: a bias or a boolean mask, and the bias's gradient.
#include "attention/option.hpp"
#include "core/reject.hpp"

namespace attn {
namespace {

constexpr int64_t kOverBatch = 1 << kBatch, kOverHeads = 1 << kHead, kOverRows = 1 << kRow;

bool is_additive(const Problem& p) { return p.bias && p.bias != DType::boolean; }
void add_bias(Problem& p) { p.bias = p.dtype_of(Role::out); }

/// A hidden key's score may be NaN.
void lower_bias(const Problem& p, Program& program) {
  const Term bias = Term::input(Role::bias, p.bias.value());
  if (!is_additive(p)) {
    program.score =
        p.seen_mark() ? select(bias, program.score, kHidden) : select(bias, kHidden, program.score);
    return;
  }
  program.score = select(equal(bias, kHidden), kHidden, program.score + bias);
  program.addend = Role::bias;
}

bool adding_the_mask(Problem& p, Edit& edit) {
  edit = [](Program& program) {
    program.score = Term::of(Op::score) + Term::input(Role::bias, DType::boolean);
  };
  return !p.alibi && !any_is_on(p, Option::Effect::bends);
}

bool hiding_by_zeros(Problem& p, Edit& edit) {
  edit = [dtype = p.bias.value()](Program& program) {
    program.score = select(equal(Term::input(Role::bias, dtype), 0), kHidden, Term::of(Op::score));
  };
  return is_additive(p) && !p.alibi && !any_is_on(p, Option::Effect::bends);
}

void learn(Problem& p, int64_t summed_axes) {
  if (p.ragged() || !p.can_have_gradients()) return;
  add_bias(p);
  p.backward = true;
  p.bias_gradient = summed_axes;
}

template <int64_t kAxes>
void summing(Problem& p, Recipe& /*recipe*/, Random& /*random*/) {
  learn(p, kAxes);
}

}  // namespace

const Option kBias{
    .name = "bias",
    .members = {{ATTN_HELD(bias)}},
    .tensor = Role::bias,
    .check =
        [](const Problem& p) { require(p.bias != DType::i32, "a bias must be floating-point or boolean"); },
    .effect = Option::Effect::adds,
    .lower = lower_bias,
    .feature = ATTN_BIAS,
    .calls_for_feature = is_additive,
    .usual = add_bias,
    .chance = 10,
    .noun = "bias",
    .trait = "bias",
    .words = "a bias",
    .describe = [](const Problem& p) { return p.bias ? fmt::format("{} bias", name_of(*p.bias)) : ""; },
    .misreadings = {{"bias-ignored", "without the bias",
                     [](Problem& p, Edit& edit) { return is_additive(p) && ignoring<kBias>(p, edit); }},
                    {"bias-as-mask", "in which the bias is taken for a boolean mask: 0 hides a key",
                     hiding_by_zeros}},
};

const Option kBooleanMask{
    .name = "boolean_mask",
    .effect = Option::Effect::adds,
    .applies = [](const Problem& p) { return p.bias == DType::boolean; },
    .feature = ATTN_BOOL_MASK,
    .usual = [](Problem& p) { p.bias = DType::boolean; },
    .chance = 7,
    .noun = "boolean mask",
    .misreadings = {{"bias-ignored", "without the mask", ignoring<kBias>},
                    {"mask-added", "in which the boolean mask is added, as 0 and 1", adding_the_mask}},
};

const Option kBiasGradient{
    .name = "bias_gradient",
    .members = {{ATTN_HELD(bias_gradient)}},
    .tensor = Role::dbias,
    .check =
        [](const Problem& p) {
          require((p.bias_gradient.value_or(0) & ~15) == 0, "a bias has four axes to sum over");
        },
    .applies = [](const Problem& p) { return p.bias_gradient && p.backward && is_additive(p); },
    .feature = ATTN_BIAS_GRADIENT,
    .usual = [](Problem& p) { learn(p, 0); },
    .chance = 50,
    .draw =
        [](Problem& p, Random& random) {
          p.bias_gradient = random.pick<int64_t>({0, kOverBatch, kOverBatch | kOverHeads});
        },
    .edges = {summing<kOverBatch>, summing<kOverBatch | kOverHeads>, summing<kOverHeads | kOverRows>},
    .noun = "bias gradient",
    .trait = "bias-gradient",
    .words = "a gradient for the bias",
    .describe = [](const Problem& p) -> std::string { return p.uses(Role::dbias) ? "dbias" : ""; },
};

}  // namespace attn
