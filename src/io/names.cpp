#include "io/names.hpp"

#include <algorithm>
#include <map>

namespace attn {
namespace {

using enum NameKind;

constexpr KnownName kNames[] = {
    {"q", tensor, "query queries query_states xq"},
    {"k", tensor, "key keys key_states k_cache key_cache xk"},
    {"v", tensor, "value values value_states v_cache value_cache xv"},
    {"qkv", tensor, ""},
    {"kv", tensor, "kv_cache paged_kv_cache"},
    {"out", tensor, "o output attn_out attn_output"},
    {"lse", tensor, "softmax_lse logsumexp log_sumexp"},
    {"dout", tensor, "do grad_out out_grad grad_output output_grad grad_o o_grad d_out"},
    {"dq", tensor, "grad_q q_grad grad_query query_grad"},
    {"dk", tensor, "grad_k k_grad grad_key key_grad"},
    {"dv", tensor, "grad_v v_grad grad_value value_grad"},
    {"dqkv", tensor, "grad_qkv qkv_grad"},
    {"dkv", tensor, "grad_kv kv_grad"},
    {"bias", tensor, "mask attn_mask attn_bias attention_mask"},
    {"dropout_keep", tensor, ""},
    {"alibi_slopes", table, ""},
    {"sinks", table, "sink s_aux learnable_sink attention_sinks"},
    {"q_descale", table, "descale_q"},
    {"k_descale", table, "descale_k"},
    {"v_descale", table, "descale_v"},
    {"cu_seqlens", table, ""},
    {"cu_seqlens_q", table, "cu_seq_q cum_seq_q qo_indptr"},
    {"cu_seqlens_k", table, "cu_seqlens_kv cu_seq_k cum_seq_k"},
    {"seqused_k", table, "cache_seqlens nonpad_kv_seqlen"},
    {"block_table", table, "block_tables page_table"},
    {"max_seqlen", option, ""},
    {"max_seqlen_q", option, "max_q"},
    {"max_seqlen_k", option, "max_seqlen_kv max_k"},
    {"causal", option, "is_causal"},
    {"align", option, ""},
    {"scale", option, "softmax_scale sm_scale scaling"},
    {"window", option, "window_size sliding_window"},
    {"window_left", option, "window_size_left left_window_size"},
    {"window_right", option, "window_size_right right_window_size"},
    {"softcap", option, "soft_cap logits_soft_cap"},
    {"dropout", option, "dropout_p p_dropout"},
    {"dropout_seed", option, "philox_seed"},
    {"dropout_offset", option, "philox_offset"},
    {"lse_base", option, ""},
    {"lse_layout", option, ""},
    {"layout", option, "qkv_format"},
    {"kv_layout", option, ""},
    {"dtype", option, ""},
    {"q_num_heads", option, ""},
    {"num_heads", option, "n_heads nheads n_head num_attention_heads num_q_heads"},
    {"kv_num_heads", option, "num_kv_heads n_kv_heads num_key_value_heads"},
    {"kv_head_order", option, ""},
    {"mask_inverted", option, ""},
    {"attention_chunk", unmodelled, ""},
    {"block_mask", unmodelled, "mask_mod"},
    {"cache_batch_idx", unmodelled, "kv_batch_idx"},
    {"cache_leftpad", unmodelled, "leftpad_k"},
    {"key_padding_mask", unmodelled, ""},
    {"k_new", unmodelled, ""},
    {"v_new", unmodelled, ""},
    {"past_key", unmodelled, ""},
    {"past_value", unmodelled, ""},
    {"qv", unmodelled, ""},
    {"rotary_cos", unmodelled, ""},
    {"score_mod", unmodelled, ""},
    {"seqused_q", unmodelled, ""},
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

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return lower;
}

const KnownName* find_name(std::string_view spelling) {
  static const auto index = [] {
    std::map<std::string_view, const KnownName*> spellings;
    for (const KnownName& known : kNames) {
      spellings[known.name] = &known;
      for (std::string_view rest = known.other_spellings; !rest.empty();) {
        const std::string_view word = rest.substr(0, rest.find(' '));
        spellings[word] = &known;
        rest.remove_prefix(std::min(word.size() + 1, rest.size()));
      }
    }
    return spellings;
  }();
  const auto found = index.find(lower_case(spelling));
  return found == index.end() ? nullptr : found->second;
}

}  // namespace attn
