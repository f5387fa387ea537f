#include "attention/option.hpp"

namespace attn {

const Option kCausal{
    .name = "causal",
    .spellings = "is_causal",
    .members = {{ATTN_HELD_AND_PASSED(causal)}},
    .help = "Queries see no later key",
    .effect = Option::Effect::hides,
    .follows_diagonal = true,
    .lower = [](const Problem&, Program& program) { program.band.right = 0; },
    .feature = ATTN_CAUSAL,
    .usual = [](Problem& p) { p.causal = true; },
    .chance = 50,
    .mixes = true,
    .noun = "causal",
    .trait = "causal",
    .words = "causal",
    .describe = [](const Problem& p) -> std::string { return p.causal ? "causal" : ""; },
};

}  // namespace attn
