#include "attention/option.hpp"
#include "core/reject.hpp"

namespace attn {

const Option kScale{
    .name = "scale",
    .spellings = "softmax_scale sm_scale scaling bmm1_scale",
    .members = {{ATTN_HELD_AND_PASSED(scale)}},
    .help = "Of the logits (default: 1/sqrt(head size))",
    .placeholder = "X",
    .check =
        [](const Problem& p) {
          require(std::isfinite(p.scale.value_or(0)), "the scale must be finite, but is {}",
                  p.softmax_scale());
        },
    .feature = ATTN_SCALE,
    .calls_for_feature =
        [](const Problem& p) {
          return std::abs(p.softmax_scale() * std::sqrt(static_cast<double>(p.head_dim)) - 1) > 1e-7;
        },
    .usual = [](Problem& p) { p.scale = 0.2; },
    .chance = 25,
    .draw = [](Problem& p, Random& random) { p.scale = random.pick({0.05, 0.1, 0.2, 0.3}); },
    // A negative scale turns a masked -inf into +inf in any kernel that masks before it scales.
    .edges = {[](Problem& p, Recipe&, Random&) { p.scale = -p.softmax_scale(); },
              [](Problem& p, Recipe&, Random&) { p.scale = 0; },
              [](Problem& p, Recipe&, Random&) { p.scale = 1; }},
    .mixes = true,
    .noun = "scale",
    .trait = "stated-scale",
    .words = "a stated scale",
    .describe = [](const Problem& p) { return p.scale ? fmt::format("scale {:.6g}", *p.scale) : ""; },
};

}  // namespace attn
