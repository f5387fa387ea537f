#include "attention/problem.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "attention/index_check.hpp"
#include "attention/option.hpp"
#include "core/reject.hpp"

namespace attn {
namespace {

void validate_offsets(std::string_view name, const std::vector<int32_t>& offsets, int64_t batch,
                      int64_t tokens, int64_t longest) {
  if (offsets.empty()) return;
  require(std::ssize(offsets) == batch + 1, "{} must hold batch + 1 = {} offsets, but holds {}", name,
          batch + 1, offsets.size());
  require(offsets[0] >= 0, "{} starts at {}, below 0", name, offsets[0]);
  for (int64_t i = 0; i < batch; ++i) {
    require(offsets[i] <= offsets[i + 1], "{} is out of order: entry {} is {} and the next is {}", name, i,
            offsets[i], offsets[i + 1]);
    require(offsets[i + 1] - offsets[i] <= longest, "{} gives sequence {} {} tokens, above the maximum of {}",
            name, i, offsets[i + 1] - offsets[i], longest);
  }
  require(offsets.back() <= tokens, "{} ends at {}, past the {} tokens", name, offsets.back(), tokens);
}

void validate_used_keys(const Problem& p) {
  if (p.seqused_k.empty()) return;
  require(std::ssize(p.seqused_k) == p.batch, "seqused_k must hold {} lengths, but holds {}", p.batch,
          p.seqused_k.size());
  for (int64_t i = 0; i < p.batch; ++i) {
    const int64_t room = p.cu_seqlens_k.empty() ? p.kv_len : p.cu_seqlens_k[i + 1] - p.cu_seqlens_k[i];
    require(p.seqused_k[i] >= 0 && p.seqused_k[i] <= room, "seqused_k[{}] is {}, outside 0 to {}", i,
            p.seqused_k[i], room);
  }
}

void validate_pages(const Problem& p) {
  if (!p.paged() || p.batch == 0) return;
  require(!p.seqused_k.empty(), "a paged cache needs seqused_k");
  require(p.cu_seqlens_k.empty(), "a paged cache takes seqused_k, not cu_seqlens_k");
  const int64_t width = p.pages_per_sequence();
  require(std::ssize(p.block_table) == p.batch * width,
          "block_table has {} entries, which {} sequences cannot share", p.block_table.size(), p.batch);
  for (int64_t i = 0; i < p.batch; ++i) {
    const int64_t needed = ceil_div(p.seqused_k[i], p.page_size);
    require(needed <= width, "sequence {} needs {} pages, but block_table has {} columns", i, needed, width);
    for (int64_t slot = 0; slot < needed; ++slot) {
      const int64_t page = p.block_table[i * width + slot];
      require(page >= 0 && page < p.pages, "block_table[{}, {}] is {}, outside the {} pages", i, slot, page,
              p.pages);
    }
  }
}

}  // namespace

double Problem::softmax_scale() const { return scale.value_or(1 / std::sqrt(static_cast<double>(head_dim))); }

int64_t Problem::pages_per_sequence() const { return batch == 0 ? 0 : std::ssize(block_table) / batch; }

Sequence Problem::sequence(int64_t index) const {
  Sequence s{index, 0, q_len, index, 0, kv_len};
  if (!cu_seqlens_q.empty()) {
    s.q_batch = 0;
    s.q_begin = cu_seqlens_q[index];
    s.q_len = cu_seqlens_q[index + 1] - s.q_begin;
  }
  if (!cu_seqlens_k.empty()) {
    s.kv_batch = 0;
    s.kv_begin = cu_seqlens_k[index];
    s.kv_len = cu_seqlens_k[index + 1] - s.kv_begin;
  }
  if (!seqused_k.empty()) s.kv_len = seqused_k[index];
  return s;
}

std::vector<Sequence> Problem::sequences() const {
  std::vector<Sequence> all(batch);
  for (int64_t i = 0; i < batch; ++i) all[i] = sequence(i);
  return all;
}

bool Problem::alignment_matters() const {
  if (diagonal || !any_is_on(*this, &Option::follows_diagonal)) return false;
  if (!ragged()) return q_len != kv_len;
  for (int64_t i = 0; i < batch; ++i) {
    if (const Sequence s = sequence(i); s.q_len != s.kv_len) return true;
  }
  return false;
}

void Problem::keep_heads(int64_t first, int64_t step, int64_t count) {
  cut.first_head += first * cut.head_step;
  cut.head_step *= step;
  heads = count;
}

void Problem::keep_rows(int64_t first, int64_t count) {
  diagonal = diagonal.value_or(align == Align::top_left ? 0 : kv_len - q_len) + first;
  cut.first_row += first;
  q_len = count;
}

bool Problem::uses(Role role) const {
  static const auto kBringers = [] {
    PerRole<const Option*> options;
    for (const Option* option : kOptions) {
      if (option->tensor) options[*option->tensor] = option;
    }
    return options;
  }();
  if (kBringers[role] != nullptr) return kBringers[role]->is_on(*this);
  if (pass_of(role) == Pass::backward) return backward && !(role == Role::dv && has_joint_gradient());
  if (is_index(role)) return role == Role::block_table ? paged() : !indices(role).empty();
  if (std::ranges::count(kDescales, role) != 0)
    return role == Role::q_descale ? is_scaled(dtype) : is_quantised();
  return role != Role::workspace;
}

unsigned Problem::summed_axes(Role role) const {
  if (role == Role::alibi_slopes) return shared_slopes ? 1U << kBatch : 0;
  const bool of_bias = role == Role::bias || role == Role::dbias;
  return of_bias && uses(Role::dbias) ? static_cast<unsigned>(bias_gradient.value()) : 0;
}

Dims Problem::shape_of(Role role) const {
  using enum TensorRule::Axes;
  const TensorRule& rule = rule_of(role);
  const int64_t columns = std::array{int64_t{1}, head_dim, v_dim}.at(static_cast<size_t>(rule.columns));
  switch (rule.axes) {
    case queries:
      return cu_seqlens_q.empty() ? Dims{batch, heads, q_len, columns} : Dims{1, heads, q_tokens, columns};
    case keys:
      if (paged()) return {pages, kv_heads, page_size, columns};
      return cu_seqlens_k.empty() ? Dims{batch, kv_heads, kv_len, columns}
                                  : Dims{1, kv_heads, kv_tokens, columns};
    case pairs: {
      Dims size{batch, heads, q_len, kv_len};
      for (int axis = 0; axis < 4 && is_gradient(role); ++axis) {
        if ((summed_axes(role) >> axis & 1U) != 0) size[axis] = std::min<int64_t>(size[axis], 1);
      }
      return size;
    }
    case per_entry_and_head:
      return {batch, heads, 1, 1};
    case per_head:
      return {1, heads, 1, 1};
    case per_entry_and_kv_head:
      return {batch, kv_heads, 1, 1};
    case per_entry_and_page:
      return {batch, 1, 1, pages_per_sequence()};
    default:
      return is_index(role) ? Dims{1, 1, 1, std::ssize(indices(role))} : Dims{};
  }
}

DType Problem::dtype_of(Role role) const {
  if (is_input(role) && has_key_rows(role) && fp8_cache()) return fp8_cache().value();
  const DType result = format_of(dtype).result.value_or(dtype);
  const DType parameter = narrow_parameters ? result : DType::f32;
  const std::array types{dtype,      result,     bias.value_or(dtype), parameter,
                         DType::f32, DType::i32, DType::boolean};
  return types.at(static_cast<size_t>(rule_of(role).type));
}

const std::vector<int32_t>& Problem::indices(Role role) const {
  if (role == Role::cu_seqlens_q) return cu_seqlens_q;
  if (role == Role::cu_seqlens_k) return cu_seqlens_k;
  return role == Role::seqused_k ? seqused_k : block_table;
}

Problem with_sequences(const Problem& problem, const std::vector<SequenceChoice>& sequences) {
  Problem p = problem;
  p.batch = std::ssize(sequences);
  p.cu_seqlens_q.resize(problem.cu_seqlens_q.empty() ? 0 : 1);
  p.cu_seqlens_k.resize(problem.cu_seqlens_k.empty() ? 0 : 1);
  p.seqused_k.clear();
  p.block_table.clear();
  p.q_len = p.kv_len = 0;
  for (const auto& [index, q_len, kv_len] : sequences) {
    p.q_len = std::max(p.q_len, q_len);
    p.kv_len = std::max(p.kv_len, kv_len);
    if (!p.cu_seqlens_q.empty())
      p.cu_seqlens_q.push_back(p.cu_seqlens_q.back() + static_cast<int32_t>(q_len));
    if (!p.cu_seqlens_k.empty())
      p.cu_seqlens_k.push_back(p.cu_seqlens_k.back() + static_cast<int32_t>(kv_len));
    if (!problem.seqused_k.empty()) p.seqused_k.push_back(static_cast<int32_t>(kv_len));
    const auto pages = problem.block_table.begin() + index * problem.pages_per_sequence();
    p.block_table.insert(p.block_table.end(), pages, pages + problem.pages_per_sequence());
  }
  // The rows past the last offset stay.
  if (!p.cu_seqlens_q.empty()) p.q_tokens += p.cu_seqlens_q.back() - problem.cu_seqlens_q.back();
  if (!p.cu_seqlens_k.empty()) p.kv_tokens += p.cu_seqlens_k.back() - problem.cu_seqlens_k.back();
  return p;
}

bool is_latent_sound(const Problem& p) {
  return p.latent == 0 || (p.latent == p.v_dim && p.latent <= p.head_dim);
}

void validate(const Problem& p) {
  require(p.batch >= 0 && p.q_len >= 0 && p.kv_len >= 0,
          "batch and lengths must not be negative, but are {}, {} and {}", p.batch, p.q_len, p.kv_len);
  require(p.heads > 0 && p.kv_heads > 0 && p.heads % p.kv_heads == 0,
          "the {} query heads do not divide into the {} KV heads", p.heads, p.kv_heads);
  require(std::min(p.head_dim, p.v_dim) > 0 && std::max(p.head_dim, p.v_dim) <= kMaxHeadDim,
          "head sizes must be from 1 to {}, but are {} and {}", kMaxHeadDim, p.head_dim, p.v_dim);
  const double rows = static_cast<double>(p.batch) * p.heads * std::max(p.q_len, p.kv_len);
  require(std::max(p.q_len, p.kv_len) < (int64_t{1} << 31) && rows < 0x1p40,
          "lengths must be below 2^31, and batch x heads x length below 2^40");
  for (const Option* option : kOptions) option->validate(p);
  require(is_latent_sound(p), "a latent V is the first {} columns of K, but their head sizes are {} and {}",
          p.latent, p.v_dim, p.head_dim);
  validate_offsets("cu_seqlens_q", p.cu_seqlens_q, p.batch, p.q_tokens, p.q_len);
  validate_offsets("cu_seqlens_k", p.cu_seqlens_k, p.batch, p.kv_tokens, p.kv_len);
  validate_used_keys(p);
  validate_pages(p);
  if (const auto error = index_error(p)) throw InputError(*error);
  if (!format_of(p.dtype).result) {
    throw Inconclusive(fmt::format("{} attention is not modelled; --precision judges it as a narrower type",
                                   name_of(p.dtype)));
  }
  if (p.backward && !p.can_have_gradients()) {
    throw Inconclusive(
        "gradients are not modelled for a paged, quantised or growing cache, lists of slots, or a merge");
  }
}

std::string describe(const Problem& p) {
  std::string text =
      fmt::format("{}, batch {}, {} head{}", name_of(p.dtype), p.batch, p.heads, p.heads == 1 ? "" : "s");
  const auto add = [&](bool wanted, const std::string& part) { text += wanted ? part : ""; };
  add(p.kv_heads != p.heads, fmt::format(" on {} KV", p.kv_heads));
  text += fmt::format(", {} x {}, head size {}", p.q_len, p.kv_len, p.head_dim);
  add(p.v_dim != p.head_dim, fmt::format("/{}", p.v_dim));
  for (const Option* option : kOptions) {
    const std::string words = option->describe != nullptr ? option->describe(p) : "";
    add(!words.empty(), (words.starts_with('(') ? " " : ", ") + words);
  }
  add(p.ragged(), ", variable length");
  add(p.paged(), fmt::format(", pages of {}", p.page_size));
  add(p.backward, ", backward");
  return text;
}

}  // namespace attn
