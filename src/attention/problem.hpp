#pragma once

#include <optional>
#include <string>
#include <vector>

#include "attention/expression.hpp"

namespace attn {

/// Where the diagonal lies when the lengths differ. It moves the causal edge, the window and ALiBi alike.
enum class Align { top_left, bottom_right };

inline constexpr int64_t kMaxHeadDim = 1024;

/// Where one sequence lies in Q and in K. With a paged cache, `kv_batch` and `kv_begin` are not used.
struct Sequence {
  int64_t q_batch, q_begin, q_len;
  int64_t kv_batch, kv_begin, kv_len;
};

/// Where a part lies in the problem that it was cut from. Mask and score functions count as that one does.
struct Cut {
  int64_t first_batch = 0, first_head = 0, head_step = 1, first_row = 0;

  bool operator==(const Cut&) const = default;
};

/// The mathematics of one attention call.
struct Problem {
  DType dtype = DType::bf16;  ///< Of Q and, without `kv_dtype`, of K and V.
  int64_t batch = 1;
  int64_t heads = 1;
  int64_t kv_heads = 1;
  int64_t q_len = 1;  ///< With variable lengths, no sequence is longer.
  int64_t kv_len = 1;
  int64_t head_dim = 64;
  int64_t v_dim = 64;

  // The options. Their defaults are what "off" means.
  bool causal = false;
  Align align = Align::bottom_right;
  int64_t window_left = -1;  ///< -1 is unbounded.
  int64_t window_right = -1;
  std::optional<double> scale;
  double softcap = 0;
  std::optional<DType> bias;  ///< `boolean` for a mask.
  bool alibi = false;
  bool sinks = false;
  double dropout = 0;
  uint64_t dropout_seed = 0;
  uint64_t dropout_offset = 0;
  bool lse_base_2 = false;
  bool kv_head_modulo = false;  ///< Head h reads KV head h mod kv_heads, and not h / group size.
  bool mask_inverted = false;   ///< In a boolean mask, true hides.
  bool backward = false;
  std::optional<int64_t> diagonal;  ///< The key on the diagonal of row 0, whatever `align` says.
  Function mask_mod;
  Function score_mod;
  std::optional<int64_t> bias_gradient;  ///< It is wanted, and summed over each axis whose bit is set.
  bool sink_gradient = false;
  int64_t chunk = 0;
  int64_t latent = 0;    ///< Unless 0, it equals `v_dim`, and V is so many leading columns of K.
  std::string kv_dtype;  ///< An fp8 type, or a coding such as "int8:token".
  bool append = false;   ///< Each sequence's last keys, one for each query, reach the cache within the call.
  std::string computes;  ///< The roundings that the kernel makes by design, as "qk=int8,p=fp8".
  bool slot_lists = false;   ///< The kernel is told each sequence's keys slot by slot.
  bool block_lists = false;  ///< It is told the mask function as lists of blocks.
  int64_t merge_parts = 0;   ///< Unless 0, it gets the results for so many runs of keys, and merges them.

  // For kernels that take the small tensors in no other form.
  bool shared_descales = false;    ///< Each holds one value.
  bool unit_descales = false;      ///< Each holds 1.
  bool shared_slopes = false;      ///< All batch entries have the same ALiBi slopes.
  bool narrow_parameters = false;  ///< What a model learns for each head has the dtype of out, not fp32.
  /// Where a mask is given as index lists: so many rows share a list, whose entries each name so many keys.
  int64_t list_rows = 0, list_keys = 0;
  int64_t list_lanes = 0;  ///< Of lists of single keys, if the kernel takes just one number.
  /// For kernels without a V: the gradient of a latent V is added to the first columns of dk, and there is no
  /// dv.
  bool joint_gradient = false;

  std::vector<int32_t> cu_seqlens_q;  ///< batch + 1 offsets into `q_tokens` packed rows, or empty.
  std::vector<int32_t> cu_seqlens_k;
  int64_t q_tokens = 0;
  int64_t kv_tokens = 0;
  std::vector<int32_t> seqused_k;  ///< The live keys of each sequence, or empty. Required when paged.
  std::vector<int32_t>
      block_table;        ///< (batch, pages per sequence), row-major. Unused entries hold anything.
  int64_t page_size = 0;  ///< 0 when K and V are not paged.
  int64_t pages = 0;
  Cut cut;

  bool operator==(const Problem&) const = default;

  double softmax_scale() const;
  int64_t group_size() const { return heads / kv_heads; }
  int64_t kv_head_of(int64_t head) const { return kv_head_modulo ? head % kv_heads : head / group_size(); }
  /// The distance between the query heads that share a KV head, and the first of them.
  int64_t group_step() const { return kv_head_modulo ? kv_heads : 1; }
  int64_t first_head_of(int64_t kv_head) const { return kv_head_modulo ? kv_head : kv_head * group_size(); }
  /// What a boolean mask holds for a key that is seen.
  bool seen_mark() const { return !mask_inverted; }
  bool windowed() const { return window_left >= 0 || window_right >= 0; }
  bool paged() const { return page_size > 0; }
  bool varlen() const { return !cu_seqlens_q.empty() || !cu_seqlens_k.empty(); }
  bool ragged() const { return varlen() || !seqused_k.empty(); }
  int64_t pages_per_sequence() const;
  Sequence sequence(int64_t index) const;
  std::vector<Sequence> sequences() const;
  /// Whether the two alignments give different results.
  bool alignment_matters() const;

  bool can_have_gradients() const {
    return !paged() && !has_narrow_kv() && !append && !slot_lists && merge_parts == 0;
  }
  /// Whether marks in V can show which keys a row used.
  bool can_show_weights() const { return !paged() && !has_narrow_kv() && latent == 0 && merge_parts == 0; }
  /// K and V reach the kernel in 8 bits or fewer.
  bool has_narrow_kv() const { return is_scaled(dtype) || !kv_dtype.empty(); }
  /// The type of K and V, if they are in fp8 under a wider Q.
  std::optional<DType> fp8_cache() const {
    return kv_dtype.empty() || is_scaled(dtype) ? std::nullopt : parse_dtype(kv_dtype);
  }
  /// K and V are in fp8.
  bool is_quantised() const { return is_scaled(dtype) || fp8_cache(); }
  /// The kernel gets K and V as codes and scales, and the problem has their products.
  bool is_coded() const { return !kv_dtype.empty() && !is_quantised(); }
  bool has_joint_gradient() const { return joint_gradient && latent > 0 && backward; }
  /// A latent V stays one.
  void set_head_sizes(int64_t of_keys, int64_t of_values) {
    head_dim = of_keys;
    v_dim = of_values;
    latent = latent > 0 ? of_values : 0;
  }
  /// Numbers the parts that are left, after the caller has cut the tensors.
  void keep_heads(int64_t first, int64_t step, int64_t count);
  /// Of sequences of one length.
  void keep_rows(int64_t first, int64_t count);

  /// Whether a call of this problem has the tensor. The workspace is the kernel's affair, and never counts.
  bool uses(Role role) const;
  Dims shape_of(Role role) const;
  DType dtype_of(Role role) const;
  /// A bit for each axis along which an input is broadcast, and over which its gradient is summed.
  unsigned summed_axes(Role role) const;
  /// The contents of one of kIndexInputs.
  const std::vector<int32_t>& indices(Role role) const;
};

/// Each has a file in options/. Programs apply them in this order.
struct Option;
extern const Option kCausal, kWindow, kAlign, kDiagonal, kChunk, kMaskMod, kScale, kScoreMod, kSoftcap, kBias,
    kBooleanMask, kBiasGradient, kAlibi, kSinks, kSinkGradient, kDropout, kBackward, kLseBase, kKvHeadOrder,
    kMaskInverted, kLatent, kKvDtype, kAppend, kComputes, kSlotLists, kBlockLists, kMergeParts;
inline constexpr std::array kOptions{
    &kCausal,       &kWindow,  &kAlign,    &kDiagonal,    &kChunk,        &kMaskMod,      &kScale,
    &kScoreMod,     &kSoftcap, &kBias,     &kBooleanMask, &kBiasGradient, &kAlibi,        &kSinks,
    &kSinkGradient, &kDropout, &kBackward, &kLseBase,     &kKvHeadOrder,  &kMaskInverted, &kLatent,
    &kKvDtype,      &kAppend,  &kComputes, &kSlotLists,   &kBlockLists,   &kMergeParts};

struct SequenceChoice {
  int64_t index;  ///< In the problem as it is.
  int64_t q_len;
  int64_t kv_len;
};
/// A ragged problem with just these sequences, each no longer than it was, packed and paged as before.
Problem with_sequences(const Problem& problem, const std::vector<SequenceChoice>& sequences);

bool is_latent_sound(const Problem& problem);
/// Throws InputError, with the rule and the values, if the sizes or tables contradict each other, and
/// Inconclusive for a combination that is not modelled.
void validate(const Problem& problem);

/// "bf16, batch 2, 8 heads, 97 x 128, head size 64, causal (top-left), backward"
std::string describe(const Problem& problem);

}  // namespace attn
