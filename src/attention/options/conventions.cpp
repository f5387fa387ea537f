// Options that any kernel has one way or the other, so that none declares them.
#include "attention/option.hpp"

namespace attn {

const Option kBackward{
    .name = "backward",
    .members = {{ATTN_HELD(backward)}},
    .tensor = Role::dout,
    .help = "Check the gradients too",
};

const Option kLseBase{
    .name = "lse_base",
    .members = {{ATTN_HELD(lse_base_2)}},
    .help = "The base of the log-sum-exp",
    .choices = {"e ln 2.718", "2 log2"},
};

const Option kKvHeadOrder{
    .name = "kv_head_order",
    .members = {{ATTN_HELD(kv_head_modulo)}},
    .first_format = 2,
    .help = "Head h reads KV head h / group size (default), or h mod the number of KV heads",
    .choices = {"grouped", "modulo"},
};

const Option kMaskInverted{
    .name = "mask_inverted",
    .members = {{ATTN_HELD(mask_inverted)}},
    .first_format = 2,
    .help = "In a boolean mask, true hides a key",
};

}  // namespace attn
