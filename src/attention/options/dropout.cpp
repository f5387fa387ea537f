#include "attention/option.hpp"
#include "core/reject.hpp"

namespace attn {

const Option kDropout{
    .name = "dropout",
    .spellings = "dropout_p p_dropout",
    .members = {{ATTN_HELD_AND_PASSED(dropout)}},
    .tensor = Role::dropout_keep,
    .help = "The share of weights that are dropped",
    .placeholder = "P",
    .check =
        [](const Problem& p) {
          require(p.dropout >= 0 && p.dropout < 1, "dropout must be at least 0 and below 1, but is {}",
                  p.dropout);
        },
    .feature = ATTN_DROPOUT,
    .usual = [](Problem& p) { p.dropout = 0.1; },
    .noun = "dropout",
    .trait = "dropout",
    .words = "dropout",
    .describe = [](const Problem& p) { return p.dropout > 0 ? fmt::format("dropout {:g}", p.dropout) : ""; },
};

}  // namespace attn
