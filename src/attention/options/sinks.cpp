// One more logit for each head, which takes a share of every row's weight; and its gradient.
#include "attention/option.hpp"

namespace attn {

const Option kSinks{
    .name = "sinks",
    .members = {{ATTN_HELD(sinks)}},
    .tensor = Role::sinks,
    .lower = [](const Problem&, Program& program) { program.sink = Role::sinks; },
    .feature = ATTN_SINKS,
    .usual = [](Problem& p) { p.sinks = true; },
    .chance = 8,
    .noun = "sinks",
    .trait = "sinks",
    .words = "sinks",
    .describe = [](const Problem& p) -> std::string { return p.sinks ? "sinks" : ""; },
    .misreadings = {{"sinks-ignored", "without the sinks", ignoring<kSinks>}},
};

const Option kSinkGradient{
    .name = "sink_gradient",
    .members = {{ATTN_HELD(sink_gradient)}},
    .tensor = Role::dsinks,
    .applies = [](const Problem& p) { return p.sink_gradient && p.backward && p.sinks; },
    .feature = ATTN_SINK_GRADIENT,
    .usual = [](Problem& p) { p.sinks = p.sink_gradient = true, p.backward = p.can_have_gradients(); },
    .chance = 80,
    .draw = [](Problem& p, Random&) { p.sink_gradient = p.sinks; },
    .noun = "sink gradient",
    .trait = "sink-gradient",
    .words = "a gradient for the sinks",
    .describe = [](const Problem& p) -> std::string { return p.uses(Role::dsinks) ? "dsinks" : ""; },
};

}  // namespace attn
