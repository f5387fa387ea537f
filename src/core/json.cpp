#include "core/json_fields.hpp"

namespace attn {

ATTN_JSON_FIELDS(Problem, dtype, batch, heads, kv_heads, q_len, kv_len, head_dim, v_dim, causal, align,
                 window_left, window_right, scale, softcap, bias, alibi, sinks, dropout, dropout_seed,
                 dropout_offset, lse_base_2, backward, cu_seqlens_q, cu_seqlens_k, q_tokens, kv_tokens,
                 seqused_k, block_table, page_size, pages, kv_head_modulo, mask_inverted)

}  // namespace attn
