#include "capture/operators.hpp"

#include <algorithm>

#include "attention/names.hpp"
#include "core/error.hpp"

namespace attn::capture {
namespace {

using enum Layout;
using enum Align;

constexpr std::string_view kGradients = "dq dk dv";
constexpr std::string_view kFlashResults = "out lse rng_state";
constexpr std::string_view kLongResults = "out lse - - - - philox_seed philox_offset";
constexpr std::string_view kEfficientResults = "out lse philox_seed philox_offset";
constexpr std::string_view kFlash2 = "py:flash_attn:flash_attn_func";
constexpr std::string_view kFlash2Packed = "py:flash_attn:flash_attn_varlen_func";
constexpr std::string_view kFlash3 = "py:flash_attn_interface:flash_attn_func";
constexpr std::string_view kVllm = "py:vllm.vllm_flash_attn:flash_attn_varlen_func";

constexpr Operator kOperators[]{
    {"aten::_scaled_dot_product_flash_attention", false, bhsd, bottom_right, "torch:flash", kLongResults},
    {"aten::_scaled_dot_product_flash_attention_backward", true, bhsd, bottom_right, "torch:flash",
     kGradients},
    {"aten::_flash_attention_forward", false, bshd, bottom_right, "torch:flash", kFlashResults},
    {"aten::_flash_attention_forward_no_dropout_inplace", false, bshd, bottom_right, "", "lse"},
    {"aten::_flash_attention_backward", true, bshd, bottom_right, "torch:flash", kGradients},
    {"aten::_scaled_dot_product_flash_attention_for_cpu", false, bhsd, top_left, "torch:flash", "out lse"},
    {"aten::_scaled_dot_product_flash_attention_for_cpu_backward", true, bhsd, top_left, "torch:flash",
     kGradients},
    {"aten::_scaled_dot_product_efficient_attention", false, bhsd, top_left, "torch:efficient",
     kEfficientResults},
    {"aten::_scaled_dot_product_efficient_attention_backward", true, bhsd, top_left, "torch:efficient",
     kGradients},
    {"aten::_efficient_attention_forward", false, bshd, top_left, "torch:efficient", kEfficientResults},
    {"aten::_efficient_attention_backward", true, bshd, top_left, "torch:efficient", kGradients},
    {"aten::_scaled_dot_product_cudnn_attention", false, bhsd, top_left, "torch:cudnn", kLongResults},
    {"aten::_scaled_dot_product_cudnn_attention_backward", true, bhsd, top_left, "torch:cudnn", kGradients},
    {"aten::_cudnn_attention_forward", false, bhsd, top_left, "torch:cudnn", kLongResults},
    {"aten::_cudnn_attention_forward_no_dropout_inplace", false, bhsd, top_left, "", "lse"},
    {"aten::_cudnn_attention_backward", true, bhsd, top_left, "torch:cudnn", kGradients},
    {"aten::_scaled_dot_product_attention_math", false, bhsd, top_left, "torch:math", "out"},
    {"flash_attn::_flash_attn_forward", false, bshd, bottom_right, kFlash2, "out lse - rng_state"},
    {"flash_attn::_flash_attn_backward", true, bshd, bottom_right, kFlash2, ""},
    {"flash_attn::_flash_attn_varlen_forward", false, bshd, bottom_right, kFlash2Packed,
     "out lse - rng_state"},
    {"flash_attn::_flash_attn_varlen_backward", true, bshd, bottom_right, kFlash2Packed, ""},
    {"flash_attn_3::fwd", false, bshd, bottom_right, kFlash3, "out lse"},
    {"flash_attn_3::bwd", true, bshd, bottom_right, kFlash3, kGradients},
    {"_vllm_fa2_C::varlen_fwd", false, bshd, bottom_right, kVllm, "out lse"},
    {"_vllm_fa3_C::fwd", false, bshd, bottom_right, kVllm, "out lse"},
};

/// These mean something else elsewhere.
constexpr std::pair<Role, std::string_view> kOwnSpellings[]{
    {Role::seqused_k, "seqlen_k"},
    {kSeed, "philox_seed rng_state"},
    {kSeedOffset, "philox_offset"},
};
constexpr std::string_view kIdleTensors = "unused scheduler_metadata";
/// With one of these it is not known which slots are live, and NaN in the others is no fault.
constexpr std::string_view kSlotMovers =
    "k_new v_new seqused_q leftpad_k kv_batch_idx cache_batch_idx cache_leftpad";

std::string_view next_word(std::string_view& words) {
  const std::string_view word = words.substr(0, words.find(' '));
  words.remove_prefix(std::min(word.size() + 1, words.size()));
  return word;
}

bool is_among(std::string_view word, std::string_view words) {
  while (!words.empty()) {
    if (next_word(words) == word) return true;
  }
  return false;
}

bool mentions(std::string_view text, std::string_view lower_case) {
  return !std::ranges::search(text, lower_case, {}, [](char letter) { return letter | 0x20; }).empty();
}

std::optional<Role> role_named(std::string_view name) {
  for (const auto& [role, spellings] : kOwnSpellings) {
    if (is_among(name, spellings)) return role;
  }
  const KnownName* known = find_name(name);
  const std::optional<Role> role = known != nullptr ? parse_role(known->name) : std::nullopt;
  return role == kSeed || (role && is_parameter_gradient(*role)) ? std::nullopt : role;
}

void read_option(Call& call, std::string_view name, double value) {
  const double whole = std::trunc(std::clamp(value, -1.0, 0x1p61));
  // These two are the efficient back end's. Its window counts the diagonal.
  if (name == "window_size") return call.set(kWindow, std::max(whole - 1, -1.0));
  if (name == "custom_mask_type") {
    call.set(kCausal, whole);
    return call.set(kAlign, static_cast<double>(whole == 2 ? bottom_right : top_left));
  }
  // Context parallelism deals the keys out to the ranks.
  if (name == "cp_world_size" && value > 1) call.unmodelled = name;
  const KnownName* known = find_name(name);
  if (known == nullptr) return;
  if (known->name == "max_seqlen_q") call.longest_q = static_cast<int64_t>(whole);
  if (known->name == "max_seqlen_k") call.longest_kv = static_cast<int64_t>(whole);
  if (known->kind == NameKind::unmodelled && value != 0) call.unmodelled = name;
  if (known->member != nullptr)
    return call.set(*known->option, whole, known->member - known->option->members.data());
  const Option* option = known->option;
  if (option != nullptr && option->members.size() == 1 && option->form() != Option::Form::choice &&
      option->form() != Option::Form::text)
    call.set(*option, value);
}

/// For each of our axes, which of the tensor's it is, or -1. Nothing if the rank does not suit the role.
std::optional<std::array<int, 4>> axes_of(const Call& call, Role role, int rank) {
  using Axes = std::array<int, 4>;
  const auto only = [](bool suits, Axes axes) { return suits ? std::optional(axes) : std::nullopt; };
  const Axes right_aligned{rank - 4, rank - 3, rank - 2, rank - 1};
  if (role == Role::lse)
    return call.tensors[Role::cu_seqlens_q] ? only(rank == 2, {-1, 0, 1, -1})
                                            : only(rank >= 3, {0, 1, 2, -1});
  switch (rule_of(role).axes) {
    case TensorRule::Axes::pairs:
      return right_aligned;
    case TensorRule::Axes::list:
      return only(rank == 1, right_aligned);
    case TensorRule::Axes::per_entry_and_page:
      return only(rank == 2, {0, -1, -1, 1});
    case TensorRule::Axes::per_entry_and_head:
    case TensorRule::Axes::per_head:
    case TensorRule::Axes::per_entry_and_kv_head:
      return only(rank <= 2, {rank - 2, rank - 1, -1, -1});
    default:
      if (rank == 3 && (call.layout != bhsd || call.tensors[Role::cu_seqlens_q])) return Axes{-1, 1, 0, 2};
      return only(rank == 4 || call.layout == bhsd, call.layout == bhsd ? right_aligned : Axes{0, 2, 1, 3});
  }
}

bool is_on_device(const Call& call, const AttnSeenValue& value) {
  return value.kind == ATTN_SEEN_TENSOR && value.device == (call.device.is_cuda() ? call.device.index : -1);
}

int64_t count_in(const AttnSeenValue& value) {
  int64_t count = 1;
  for (int axis = 0; axis < value.rank; ++axis) count *= value.size[axis];
  return count;
}

void take_dropout_state(Call& call, Role role, const AttnSeenValue& value) {
  if (!call.has_dropout() || value.kind != ATTN_SEEN_TENSOR || value.element_size != 8) return;
  const int64_t words = count_in(value);
  const int first = role == kSeed ? 0 : 1;
  // Flash keeps both numbers in its seed, and leaves its offset unwritten.
  if (words < 1 || first + words > 2 || (role == kSeedOffset && call.tensors[kSeed].count() == 4)) return;
  if (value.device < 0) {
    memcpy(&call.dropout_state[first], value.data, words * 8);
  } else if (is_on_device(call, value)) {
    call.tensors[role] = TensorView::dense(value.data, DType::i32, {1, 1, 1, 2 * words});
  }
}

/// Broadcasts, and cuts the padding from an LSE. Returns whether the view then has the role's shape.
bool fit(const Call& call, Role role, TensorView& view) {
  const Dims q = call.tensors[Role::q].size;
  const Dims k = call.tensors[Role::k].size;
  const TensorView& offsets = call.tensors[Role::cu_seqlens_q];
  const int64_t batch = offsets ? offsets.count() - 1 : q[kBatch];
  const auto broadcast = [&](const Dims& size) {
    for (int axis = 0; axis < 4; ++axis) {
      if (view.size[axis] == 1 && size[axis] != 1) view.size[axis] = size[axis], view.stride[axis] = 0;
    }
    return view.size == size;
  };
  if (role == Role::q) return true;
  if (role == Role::k) {
    return view.size[kHead] > 0 && q[kHead] % view.size[kHead] == 0 &&
           broadcast({call.has_tables() ? view.size[kBatch] : batch, view.size[kHead], view.size[kRow],
                      q[kColumn]});
  }
  if (role == Role::v)
    return view.size[kRow] == k[kRow] && broadcast({k[kBatch], k[kHead], k[kRow], view.size[kColumn]});
  if (is_index(role)) return view.dtype == DType::i32 && (role == Role::block_table || view.is_dense());
  if (role == Role::lse) view.size[kRow] = std::min(view.size[kRow], q[kRow]);
  // Packed or paged, a tensor with rows has those of Q or of K.
  const int64_t entries = has_query_rows(role) ? q[kBatch] : (has_key_rows(role) ? k[kBatch] : batch);
  const Problem sizes{{},      entries, q[kHead],   k[kHead],
                      q[kRow], k[kRow], q[kColumn], call.tensors[Role::v].size[kColumn]};
  if (has_query_rows(role) || has_key_rows(role)) return view.size == sizes.shape_of(role);
  return !(role == Role::bias && call.has_tables()) && broadcast(sizes.shape_of(role));
}

/// Returns whether the tensor suits the role.
bool take_tensor(Call& call, Role role, const AttnSeenValue& value) {
  if (role == kSeed || role == kSeedOffset) return take_dropout_state(call, role, value), true;
  if (role == Role::lse && !call.is_function) call.pair = value.storage;
  const auto axes = axes_of(call, role, value.rank);
  if (!is_on_device(call, value) || value.dtype < 0 || !axes) return false;
  TensorView view{value.data, static_cast<DType>(value.dtype), {1, 1, 1, 1}, {}, true};
  for (int axis = 3; axis >= 0; --axis) {
    const int from = (*axes)[axis];
    view.size[axis] = from < 0 ? 1 : value.size[from];
    view.stride[axis] = from >= 0         ? value.stride[from]
                        : axis == kColumn ? 1
                                          : view.span_bytes() / size_of(view.dtype);
  }
  if (!fit(call, role, view)) return false;
  call.tensors[role] = view;
  call.offsets[role] = value.offset;
  call.storages[role] = value.storage;
  return true;
}

void check_tables(const Call& call) {
  const Tensors& t = call.tensors;
  const int64_t batch = t[Role::cu_seqlens_q] ? t[Role::cu_seqlens_q].count() - 1 : t[Role::q].size[kBatch];
  const bool keys_fit = t[Role::block_table]    ? t[Role::block_table].size[kBatch] == batch
                        : t[Role::cu_seqlens_k] ? t[Role::cu_seqlens_k].count() == batch + 1
                                                : t[Role::k].size[kBatch] == batch;
  if (!keys_fit || (t[Role::seqused_k] && t[Role::seqused_k].count() != batch)) {
    throw Inconclusive("index tables that do not fit the batch");
  }
}

void take_tensors(Call& call, const PerRole<const AttnSeenValue*>& given) {
  if (given[Role::q] == nullptr || given[Role::k] == nullptr || given[Role::v] == nullptr ||
      given[Role::q]->kind != ATTN_SEEN_TENSOR) {
    throw Inconclusive("tensors that cannot be read");
  }
  if (given[Role::q]->device >= 0) call.device = {DeviceId::Kind::cuda, given[Role::q]->device};
  const auto take = [&](Role role) {
    const AttnSeenValue* value = given[role];
    if (value == nullptr || call.tensors[role] || take_tensor(call, role, *value) || role == Role::lse)
      return;
    if (role <= Role::dout || role >= Role::cu_seqlens_q) {
      throw Inconclusive("a shape, dtype or device of " + std::string(name_of(role)) + " that does not fit");
    }
    call.unmodelled = name_of(role);
  };
  // The tables come first, since they decide how the others are read. Unused ones are passed empty.
  for (const Role role : kIndexInputs) {
    if (given[role] != nullptr && count_in(*given[role]) > (role <= Role::cu_seqlens_k ? 1 : 0)) take(role);
  }
  for (const Role role : kRoles) {
    if (!is_index(role)) take(role);
  }
  check_tables(call);
}

std::string_view kernel_for(const Call& call, const Operator& known) {
  if (!call.tensors[Role::cu_seqlens_q]) return known.kernel;
  if (known.kernel == kFlash3) return "py:flash_attn_interface:flash_attn_varlen_func";
  if (known.kernel == "torch:flash") return "torch:varlen";
  return known.kernel.ends_with("varlen_func") ? known.kernel : "";
}

}  // namespace

const Operator* find_operator(std::string_view name) {
  const auto* found = std::ranges::find(kOperators, name, &Operator::name);
  return found == std::end(kOperators) ? nullptr : found;
}

bool sounds_like_attention(std::string_view name) {
  if (name.starts_with("aten::")) return name == "aten::_native_multi_head_attention";
  // The last is a part of what the Python package watches.
  if (name.starts_with("autograd::") || name == "FlexAttentionAutogradOp") return false;
  name.remove_prefix(name.rfind(':') + 1);
  return (mentions(name, "attn") || mentions(name, "attention")) && !mentions(name, "backward") &&
         !mentions(name, "bwd");
}

bool belongs_to_scaler(std::string_view name) { return name.starts_with("aten::_amp_"); }

Call read_call(const AttnSeenCall& seen, const Operator* known) {
  Call call;
  call.name = seen.name;
  call.stream = seen.stream;
  if (known != nullptr) {
    call.backward = known->backward;
    call.layout = known->layout;
    call.set(kAlign, static_cast<double>(known->align));
  } else {
    call.is_function = true;
    call.backward = seen.backward != 0;
    call.layout = std::string_view(seen.layout) == "bhsd"  ? bhsd
                  : std::string_view(seen.layout) == "thd" ? thd
                                                           : bshd;
    call.pair = seen.pair;
    call.functions = seen.functions;
  }
  PerRole<const AttnSeenValue*> given;
  for (const AttnSeenValue& value : std::span(seen.arguments, seen.count)) {
    const std::string_view name = value.name;
    if (name.starts_with('?')) call.doubted = name.substr(1);
    if (value.kind == ATTN_SEEN_NUMBER) read_option(call, name, value.number);
    if (value.kind == ATTN_SEEN_NUMBER || value.kind == ATTN_SEEN_NOTHING) continue;
    if (is_among(name, kSlotMovers)) throw Inconclusive("the argument " + std::string(name));
    if (const std::optional<Role> role = role_named(name)) {
      given[*role] = &value;
    } else if (!is_among(name, kIdleTensors)) {
      call.unmodelled = name;
    }
  }
  // An operator that is otherwise top-left and has its heads first decodes from a cache as the others do.
  if (known != nullptr && known->layout == bhsd && given[Role::seqused_k] != nullptr)
    call.set(kAlign, static_cast<double>(bottom_right));
  if (known != nullptr && given[Role::block_table] != nullptr) call.layout = bshd;
  take_tensors(call, given);
  call.kernel = known != nullptr ? kernel_for(call, *known) : seen.kernel;
  return call;
}

void read_results(Call& call, const Operator* known, std::span<const AttnSeenValue> results) {
  std::string_view names = known != nullptr ? known->results : "";
  for (const AttnSeenValue& value : results) {
    const std::optional<Role> role = role_named(known != nullptr ? next_word(names) : value.name);
    if (role && value.kind == ATTN_SEEN_TENSOR && !call.tensors[*role]) take_tensor(call, *role, value);
  }
}

}  // namespace attn::capture
