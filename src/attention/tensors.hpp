#pragma once

// Every tensor that can take part in a call, in one table.

#include <algorithm>
#include <bit>

#include "attention/formats.hpp"
#include "core/tensor.hpp"
#include "plugin/attn_check.h"

namespace attn {

enum class Role : int {
  q,
  k,
  v,
  dout,
  bias,
  alibi_slopes,
  sinks,
  q_descale,
  k_descale,
  v_descale,
  cu_seqlens_q,
  cu_seqlens_k,
  seqused_k,
  block_table,
  dropout_keep,
  out,
  lse,
  dq,
  dk,
  dv,
  dbias,
  dsinks,
  workspace,
};

enum class Pass { forward, backward };
constexpr const char* name_of(Pass pass) { return pass == Pass::forward ? "forward" : "backward"; }

struct TensorRule {
  enum class Flow {
    values,    ///< An input with values to draw.
    indices,   ///< An input that the Problem holds.
    read_out,  ///< An input of the reference alone. Kernels draw their own.
    result,    ///< In the order of the plug-in header's outputs.
    scratch,
  };
  enum class Axes {
    queries,  ///< (batch, heads, q_len, columns), or packed
    keys,     ///< (batch, kv_heads, kv_len, columns), or packed, or paged
    pairs,    ///< (batch, heads, q_len, kv_len)
    per_entry_and_head,
    per_head,
    per_entry_and_kv_head,
    list,
    per_entry_and_page,
  };
  enum class Columns { one, head_dim, v_dim };
  enum class Type { operand, result, bias, parameter, f32, i32, boolean };

  Role role;
  std::string_view name;
  std::string_view spellings;  ///< Its other names in files and signatures, separated by spaces.
  Flow flow;
  Axes axes;
  Type type;
  ptrdiff_t in_call = -1;  ///< The offset of its member of AttnCall.
  int seed_tag = -1;       ///< Tells its values from the others' under one seed. Case files rely on it.
  Columns columns = Columns::one;
  std::optional<Role> gradient_of = {};
  bool is_logit = false;  ///< -inf is a value like any other.
};

#define ATTN_TENSOR(name, spellings, flow, axes, type) \
  Role::name, #name, spellings, TensorRule::Flow::flow, TensorRule::Axes::axes, TensorRule::Type::type
#define ATTN_PASSED(name, ...) ATTN_TENSOR(name, __VA_ARGS__), offsetof(AttnCall, name)

// clang-format off
inline constexpr auto kTensorRules = [] {
  using enum TensorRule::Columns;
  return std::to_array<TensorRule>({
    {ATTN_PASSED(q, "query queries query_states xq", values, queries, operand), 0, head_dim},
    {ATTN_PASSED(k, "key keys key_states k_cache key_cache xk k_buffer", values, keys, operand), 1, head_dim},
    {ATTN_PASSED(v, "value values value_states v_cache value_cache xv v_buffer", values, keys, operand), 2, v_dim},
    {ATTN_PASSED(dout, "do grad_out grad_out_ out_grad grad_output output_grad grad_o o_grad d_out", values,
                 queries, result), 3, v_dim, Role::out},
    {ATTN_PASSED(bias, "attn_bias attn_mask mask attention_mask", values, pairs, bias), 4, one, {}, true},
    {ATTN_PASSED(alibi_slopes, "", values, per_entry_and_head, f32), 5},
    {ATTN_PASSED(sinks, "sink s_aux learnable_sink attention_sinks attn_sink", values, per_head, parameter), 6, one, {}, true},
    {ATTN_PASSED(q_descale, "descale_q", values, per_entry_and_kv_head, f32), 7},
    {ATTN_PASSED(k_descale, "descale_k", values, per_entry_and_kv_head, f32), 8},
    {ATTN_PASSED(v_descale, "descale_v", values, per_entry_and_kv_head, f32), 9},
    {ATTN_PASSED(cu_seqlens_q, "cu_seq_q cum_seq_q qo_indptr cu_seqlens_qo cum_seq_lens_q query_start_loc", indices, list, i32)},
    {ATTN_PASSED(cu_seqlens_k, "cu_seqlens_kv cu_seq_k cum_seq_k cum_seq_lens_k cum_seq_lens_kv", indices, list, i32)},
    {ATTN_PASSED(seqused_k, "cache_seqlens nonpad_kv_seqlen seq_lens kv_lens context_lens key_value_seq_lengths", indices, list, i32)},
    {ATTN_PASSED(block_table, "block_tables page_table", indices, per_entry_and_page, i32)},
    {ATTN_TENSOR(dropout_keep, "", read_out, pairs, boolean)},
    {ATTN_PASSED(out, "o output attn_out attn_output", result, queries, result), -1, v_dim},
    {ATTN_PASSED(lse, "softmax_lse logsumexp log_sumexp out_lse lse_out", result, queries, f32)},
    {ATTN_PASSED(dq, "grad_q q_grad grad_query query_grad", result, queries, result), -1, head_dim, Role::q},
    {ATTN_PASSED(dk, "grad_k k_grad grad_key key_grad", result, keys, result), -1, head_dim, Role::k},
    {ATTN_PASSED(dv, "grad_v v_grad grad_value value_grad", result, keys, result), -1, v_dim, Role::v},
    {ATTN_PASSED(dbias, "d_bias grad_bias bias_grad grad_attn_bias attn_bias_grad grad_attn_mask", result, pairs,
                 bias), -1, one, Role::bias},
    {ATTN_PASSED(dsinks, "dsink d_sinks grad_sinks sinks_grad grad_sink sink_grad", result, per_head, parameter), -1, one,
                 Role::sinks},
    {ATTN_TENSOR(workspace, "", scratch, list, boolean)},
  });
}();
// clang-format on

#undef ATTN_PASSED
#undef ATTN_TENSOR

inline constexpr int kRoleCount = kTensorRules.size();
static_assert(kRoleCount == static_cast<int>(Role::workspace) + 1 &&
              std::ranges::is_sorted(kTensorRules, {}, &TensorRule::role));

constexpr const TensorRule& rule_of(Role role) { return kTensorRules.at(static_cast<size_t>(role)); }
constexpr std::string_view name_of(Role role) { return rule_of(role).name; }
constexpr std::optional<Role> parse_role(std::string_view name) {
  const auto* found = std::ranges::find(kTensorRules, name, &TensorRule::name);
  return found == kTensorRules.end() ? std::nullopt : std::optional(found->role);
}

/// Some rows of the table, in a form that GPU code can use too.
struct RoleSet {
  uint32_t bits = 0;

  template <class Test>
  static consteval uint32_t where(Test test) {
    uint32_t found = 0;
    for (const TensorRule& rule : kTensorRules) found |= test(rule) ? 1U << static_cast<int>(rule.role) : 0;
    return found;
  }
  ATTN_HD constexpr bool has(Role role) const { return (bits >> static_cast<int>(role) & 1U) != 0; }
};

namespace roles {
using Flow = TensorRule::Flow;
using Axes = TensorRule::Axes;
consteval uint32_t with(Flow flow) {
  return RoleSet::where([flow](const TensorRule& rule) { return rule.flow == flow; });
}
consteval uint32_t with(Axes axes) {
  return RoleSet::where([axes](const TensorRule& rule) { return rule.axes == axes; });
}
inline constexpr uint32_t kResults = with(Flow::result);
inline constexpr uint32_t kIndices = with(Flow::indices);
inline constexpr uint32_t kInputs = with(Flow::values) | kIndices | with(Flow::read_out);
inline constexpr uint32_t kQueryRows = with(Axes::queries);
inline constexpr uint32_t kKeyRows = with(Axes::keys);
inline constexpr uint32_t kKvHeads = kKeyRows | with(Axes::per_entry_and_kv_head);
inline constexpr uint32_t kOfBackward =
    RoleSet::where([](const TensorRule& rule) { return rule.gradient_of.has_value(); });
inline constexpr uint32_t kGradients = kResults & kOfBackward;
inline constexpr uint32_t kParameterGradients = kGradients & ~(kQueryRows | kKeyRows);

template <uint32_t kBits>
consteval auto listed() {
  std::array<Role, std::popcount(kBits)> list{};
  auto next = list.begin();
  for (const TensorRule& rule : kTensorRules) {
    if (RoleSet{kBits}.has(rule.role)) *next++ = rule.role;
  }
  return list;
}
}  // namespace roles

inline constexpr auto kRoles = roles::listed<(1U << kRoleCount) - 1>();
inline constexpr auto kValueInputs = roles::listed<roles::with(roles::Flow::values)>();
inline constexpr auto kIndexInputs = roles::listed<roles::kIndices>();
inline constexpr auto kOutputs = roles::listed<roles::kResults>();
inline constexpr auto kGradients = roles::listed<roles::kGradients>();
inline constexpr auto kParameterGradients = roles::listed<roles::kParameterGradients>();
inline constexpr auto kDescales = roles::listed<roles::with(roles::Axes::per_entry_and_kv_head)>();

ATTN_HD constexpr bool is_input(Role role) { return RoleSet{roles::kInputs}.has(role); }
ATTN_HD constexpr bool is_index(Role role) { return RoleSet{roles::kIndices}.has(role); }
ATTN_HD constexpr bool is_output(Role role) { return RoleSet{roles::kResults}.has(role); }
ATTN_HD constexpr bool is_gradient(Role role) { return RoleSet{roles::kGradients}.has(role); }
/// Of an input that a model learns, and that many rows share.
ATTN_HD constexpr bool is_parameter_gradient(Role role) {
  return RoleSet{roles::kParameterGradients}.has(role);
}
ATTN_HD constexpr bool has_query_rows(Role role) { return RoleSet{roles::kQueryRows}.has(role); }
ATTN_HD constexpr bool has_key_rows(Role role) { return RoleSet{roles::kKeyRows}.has(role); }
ATTN_HD constexpr bool has_kv_heads(Role role) { return RoleSet{roles::kKvHeads}.has(role); }
/// The pass that writes a result, or that alone reads an input.
constexpr Pass pass_of(Role role) { return rule_of(role).gradient_of ? Pass::backward : Pass::forward; }
constexpr std::optional<Role> gradient_role(Role of) {
  const auto* found = std::ranges::find(kTensorRules, of, &TensorRule::gradient_of);
  return found == kTensorRules.end() ? std::nullopt : std::optional(found->role);
}

template <class T>
struct PerRole {
  std::array<T, kRoleCount> items{};
  ATTN_HD T& operator[](Role role) { return items[static_cast<int>(role)]; }
  ATTN_HD const T& operator[](Role role) const { return items[static_cast<int>(role)]; }
  bool operator==(const PerRole&) const = default;
};

using Tensors = PerRole<TensorView>;

inline bool has_gradients(const Tensors& tensors) {
  return std::ranges::any_of(kGradients, [&](Role role) { return tensors[role].present; });
}

}  // namespace attn
