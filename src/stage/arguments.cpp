#include "stage/arguments.hpp"

#include <algorithm>
#include <cmath>

namespace attn {

static_assert(static_cast<int>(GradMode::no_grad) == ATTN_NO_GRAD &&
              static_cast<int>(GradMode::inference) == ATTN_INFERENCE);

AttnCall CallArguments::describe(const Trial& trial, const Tensors& tensors, const Abilities& abilities) {
  const Problem& p = trial.problem();
  const auto argument = [&](Role role) -> const AttnTensor* {
    const TensorView& view = tensors[role];
    if (!view) return nullptr;
    AttnTensor& tensor = tensors_[role] = {sizeof(AttnTensor), view.data, static_cast<int32_t>(view.dtype)};
    std::ranges::copy(view.size, tensor.size);
    std::ranges::copy(view.stride, tensor.stride);
    return &tensor;
  };
  const auto told = [&](uint64_t feature) { return abilities.has(feature); };
  uint32_t frozen = 0;
  for (const int output : {ATTN_DQ, ATTN_DK, ATTN_DV})
    frozen |= is_unwanted(trial, kOutputs.at(output)) ? 1U << output : 0;
  return {.struct_size = sizeof(AttnCall),
          .batch = p.batch,
          .heads = p.heads,
          .kv_heads = p.kv_heads,
          .q_len = p.q_len,
          .kv_len = p.kv_len,
          .head_dim = p.head_dim,
          .v_dim = p.v_dim,
          .causal = p.causal && told(ATTN_CAUSAL) ? 1 : 0,
          .bottom_right = p.align == Align::bottom_right ? 1 : 0,
          .window_left = told(ATTN_WINDOW) ? p.window_left : -1,
          .window_right = told(ATTN_WINDOW) ? p.window_right : -1,
          .scale = told(ATTN_SCALE) ? p.softmax_scale() : 1 / std::sqrt(static_cast<double>(p.head_dim)),
          .softcap = told(ATTN_SOFTCAP) ? p.softcap : 0,
          .dropout = told(ATTN_DROPOUT) ? p.dropout : 0,
          .dropout_seed = p.dropout_seed,
          .dropout_offset = p.dropout_offset,
          .backward_follows = p.backward && abilities.backward ? 1 : 0,
          .q = argument(Role::q),
          .k = argument(Role::k),
          .v = argument(Role::v),
          .bias = argument(Role::bias),
          .out = argument(Role::out),
          .lse = argument(Role::lse),
          .dout = argument(Role::dout),
          .dq = argument(Role::dq),
          .dk = argument(Role::dk),
          .dv = argument(Role::dv),
          .alibi_slopes = argument(Role::alibi_slopes),
          .sinks = argument(Role::sinks),
          .cu_seqlens_q = argument(Role::cu_seqlens_q),
          .cu_seqlens_k = argument(Role::cu_seqlens_k),
          .seqused_k = argument(Role::seqused_k),
          .block_table = argument(Role::block_table),
          .q_descale = argument(Role::q_descale),
          .k_descale = argument(Role::k_descale),
          .v_descale = argument(Role::v_descale),
          .grad_mode = static_cast<int32_t>(trial.grad_mode),
          .frozen = frozen};
}

bool is_unwanted(const Trial& trial, Role role) {
  return std::ranges::any_of(trial.frozen, [&](Role input) {
    return role == std::array{Role::dq, Role::dk, Role::dv}.at(static_cast<size_t>(input));
  });
}

}  // namespace attn
