#include "attention/names.hpp"

#include <algorithm>
#include <map>

#include "core/text.hpp"

namespace attn {
namespace {

using enum NameKind;

/// Beside the tensors and the options.
constexpr KnownName kOtherNames[] = {
    {"qkv", tensor, ""},
    {"kv", tensor, "kv_cache paged_kv_cache"},
    {"dqkv", tensor, "grad_qkv qkv_grad"},
    {"dkv", tensor, "grad_kv kv_grad"},
    {"q_nope", tensor, "ql_nope"},
    {"q_pe", tensor, "q_rope"},
    {"ckv", tensor, "ckv_cache kv_c kv_c_cache"},
    {"kpe", tensor, "kpe_cache k_pe k_pe_cache"},
    {"dq_nope", tensor, "grad_q_nope q_nope_grad"},
    {"dq_pe", tensor, "dq_rope grad_q_pe q_pe_grad grad_q_rope q_rope_grad"},
    {"dckv", tensor, "dkv_c grad_ckv ckv_grad grad_kv_c kv_c_grad"},
    {"dkpe", tensor, "dk_pe grad_kpe kpe_grad grad_k_pe k_pe_grad"},
    {"indices", table, "sparse_indices topk_indices"},
    {"topk_length", table, "topk_lengths"},
    {"cu_seqlens", table, ""},
    {"max_seqlen", option, ""},
    {"max_seqlen_q", option, "max_q max_q_len max_query_len max_seqlen_qo"},
    {"max_seqlen_k", option, "max_seqlen_kv max_k max_kv_len"},
    {"dropout_seed", option, "philox_seed"},
    {"dropout_offset", option, "philox_offset"},
    {"lse_layout", option, ""},
    {"layout", option, "qkv_format"},
    {"kv_layout", option, ""},
    {"dtype", option, ""},
    {"q_num_heads", option, ""},
    {"num_heads", option, "n_heads nheads n_head num_attention_heads num_q_heads num_qo_heads"},
    {"kv_num_heads", option, "num_kv_heads n_kv_heads num_key_value_heads"},
    {"enable_gqa", option, ""},
    {"return_lse", option,
     "return_softmax_lse return_attn_probs return_logsumexp return_attn_lse need_lse with_lse output_lse "
     "compute_lse compute_log_sumexp"},
    {"block_mask", unmodelled, ""},
    {"cache_batch_idx", unmodelled, "kv_batch_idx"},
    {"cache_leftpad", unmodelled, "leftpad_k"},
    {"key_padding_mask", unmodelled, ""},
    {"k_new", unmodelled, "new_k knew key_new new_key"},
    {"v_new", unmodelled, "new_v vnew value_new new_value"},
    {"k_cache_after", unmodelled, "key_cache_after kv_cache_after k_after"},
    {"v_cache_after", unmodelled, "value_cache_after v_after"},
    {"past_key", unmodelled, ""},
    {"past_value", unmodelled, ""},
    {"qv", unmodelled, ""},
    {"rotary_cos", unmodelled, ""},
    {"seqused_q", unmodelled, ""},
    {"kv_indptr", parameter, "paged_kv_indptr"},
    {"kv_indices", parameter, "paged_kv_indices"},
    {"last_page_len", parameter, "kv_last_page_len paged_kv_last_page_len"},
    {"batch_size", parameter, "batch num_seqs"},
    {"head_dim", parameter, "head_size"},
    {"page_size", parameter, ""},
    {"workspace", parameter, "workspace_buffer"},
    {"unit_factor", parameter, "bmm2_scale out_scale o_scale"},
    {"q_scale", parameter, ""},
    {"k_scale", unmodelled,
     "k_scales key_scale key_scales k_scale_cache k_sf sf_k sfk k_block_scale kv_scale kv_scales"},
    {"v_scale", unmodelled, "v_scales value_scale value_scales v_scale_cache v_sf sf_v sfv v_block_scale"},
    {"k_global_scale", unmodelled, "k_tensor_scale kv_global_scale"},
    {"v_global_scale", unmodelled, "v_tensor_scale"},
    {"slot_mapping", parameter, "out_cache_loc cache_loc"},
    {"block_indices", parameter, "block_idx q2k_index q2k_indices lut"},
    {"block_counts", parameter, "block_count block_cnt q2k_num kv_num_blocks"},
    {"module", parameter, ""},
};

/// A name that ends in one of these words says where or how a call ran, repeats a size, or holds a
/// by-product.
constexpr std::string_view kRunWords =
    " arch atol backend batch comment commit date description deterministic device dim epoch format gpu host "
    "id"
    " idx index iter iteration kernel layer loss lr model name note pid probs rank rtol seed seqlen shape "
    "splits"
    " stages step stride strides tag time timestamp training version warps weights ";

}  // namespace

std::vector<std::string> words_of(std::string_view name) {
  std::vector<std::string> words(1);
  for (const char letter : lower_case(name)) {
    if (letter >= 'a' && letter <= 'z') {
      words.back() += letter;
    } else if (!words.back().empty()) {
      words.emplace_back();
    }
  }
  if (words.back().empty()) words.pop_back();
  return words;
}

bool describes_run(std::string_view name) {
  const std::vector<std::string> words = words_of(name);
  if (words.empty()) return false;
  return name == "batch_size" || name == "head_size" || name == "seq_len" || words[0] == "return" ||
         kRunWords.find(" " + words.back() + " ") != std::string_view::npos;
}

const std::vector<KnownName>& all_names() {
  static const std::vector<KnownName> kNames = [] {
    std::vector<KnownName> names(std::begin(kOtherNames), std::end(kOtherNames));
    for (const TensorRule& rule : kTensorRules) {
      const bool is_small = rule.axes > TensorRule::Axes::pairs && !is_output(rule.role);
      if (rule.role != Role::workspace)
        names.push_back({rule.name, is_small ? table : tensor, rule.spellings});
    }
    for (const Option* each : kOptions) {
      // Files have the backward pass when they have its input.
      if (each->form() == Option::Form::none || each == &kBackward) continue;
      names.push_back({each->name, option, each->spellings, each});
      for (const Member& member : each->members) {
        if (each->members.size() > 1) names.push_back({member.key, option, member.spellings, each, &member});
      }
    }
    return names;
  }();
  return kNames;
}

const KnownName* find_name(std::string_view spelling) {
  static const auto index = [] {
    std::map<std::string_view, const KnownName*> spellings;
    for (const KnownName& known : all_names()) {
      if (known.kind == parameter) continue;
      spellings[known.name] = &known;
      for (const std::string_view word : parts_of(known.other_spellings)) spellings[word] = &known;
    }
    return spellings;
  }();
  const auto found = index.find(lower_case(spelling));
  return found == index.end() ? nullptr : found->second;
}

}  // namespace attn
