#include "core/problem.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "core/error.hpp"

namespace attn {
namespace {

template <class... Args>
void require(bool holds, fmt::format_string<Args...> rule, Args&&... args) {
  if (!holds) throw InputError(fmt::format(rule, std::forward<Args>(args)...));
}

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

bool Problem::alignment_matters() const {
  if (!causal && !windowed() && !alibi) return false;
  if (!ragged()) return q_len != kv_len;
  for (int64_t i = 0; i < batch; ++i) {
    if (const Sequence s = sequence(i); s.q_len != s.kv_len) return true;
  }
  return false;
}

bool Problem::uses(Role role) const {
  switch (role) {
    case Role::dout:
    case Role::dq:
    case Role::dk:
    case Role::dv:
      return backward;
    case Role::bias:
      return bias.has_value();
    case Role::alibi_slopes:
      return alibi;
    case Role::sinks:
      return sinks;
    case Role::q_descale:
    case Role::k_descale:
    case Role::v_descale:
      return dtype == DType::e4m3;
    case Role::cu_seqlens_q:
    case Role::cu_seqlens_k:
    case Role::seqused_k:
      return !indices(role).empty();
    case Role::block_table:
      return paged();
    case Role::dropout_keep:
      return dropout > 0;
    default:
      return role != Role::workspace;
  }
}

Dims Problem::shape_of(Role role) const {
  const auto queries = [&](int64_t columns) {
    return cu_seqlens_q.empty() ? Dims{batch, heads, q_len, columns} : Dims{1, heads, q_tokens, columns};
  };
  const auto keys = [&](int64_t columns) {
    if (paged()) return Dims{pages, kv_heads, page_size, columns};
    return cu_seqlens_k.empty() ? Dims{batch, kv_heads, kv_len, columns}
                                : Dims{1, kv_heads, kv_tokens, columns};
  };
  switch (role) {
    case Role::q:
    case Role::dq:
      return queries(head_dim);
    case Role::out:
    case Role::dout:
      return queries(v_dim);
    case Role::lse:
      return queries(1);
    case Role::k:
    case Role::dk:
      return keys(head_dim);
    case Role::v:
    case Role::dv:
      return keys(v_dim);
    case Role::bias:
    case Role::dropout_keep:
      return {batch, heads, q_len, kv_len};
    case Role::alibi_slopes:
      return {batch, heads, 1, 1};
    case Role::sinks:
      return {1, heads, 1, 1};
    case Role::q_descale:
    case Role::k_descale:
    case Role::v_descale:
      return {batch, kv_heads, 1, 1};
    case Role::block_table:
      return {batch, 1, 1, pages_per_sequence()};
    case Role::workspace:
      return {};
    default:
      return {1, 1, 1, std::ssize(indices(role))};
  }
}

DType Problem::dtype_of(Role role) const {
  if (role <= Role::v) return dtype;
  if (role == Role::bias) return bias.value_or(dtype);
  if (role == Role::dropout_keep || role == Role::workspace) return DType::boolean;
  if (std::ranges::count(kIndexInputs, role) != 0) return DType::i32;
  if (role == Role::out || role == Role::dout || is_gradient(role))
    return dtype == DType::e4m3 ? DType::bf16 : dtype;
  return DType::f32;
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
  require(p.window_left >= -1 && p.window_right >= -1, "window bounds must be -1 or more, but are {} and {}",
          p.window_left, p.window_right);
  require(std::isfinite(p.softmax_scale()), "the scale must be finite, but is {}", p.softmax_scale());
  require(p.softcap >= 0 && std::isfinite(p.softcap), "softcap must be finite and not negative, but is {}",
          p.softcap);
  require(p.dropout >= 0 && p.dropout < 1, "dropout must be at least 0 and below 1, but is {}", p.dropout);
  validate_offsets("cu_seqlens_q", p.cu_seqlens_q, p.batch, p.q_tokens, p.q_len);
  validate_offsets("cu_seqlens_k", p.cu_seqlens_k, p.batch, p.kv_tokens, p.kv_len);
  validate_used_keys(p);
  validate_pages(p);
  if (p.dtype > DType::e4m3) {
    throw Inconclusive(fmt::format("{} attention is not modelled; --precision judges it as a narrower type",
                                   name_of(p.dtype)));
  }
  if (p.backward && (p.paged() || p.dtype == DType::e4m3)) {
    throw Inconclusive("gradients of paged or fp8 attention are not modelled");
  }
}

std::string describe(const Problem& p) {
  std::string text =
      fmt::format("{}, batch {}, {} head{}", name_of(p.dtype), p.batch, p.heads, p.heads == 1 ? "" : "s");
  const auto add = [&](bool wanted, const std::string& part) { text += wanted ? part : ""; };
  add(p.kv_heads != p.heads, fmt::format(" on {} KV", p.kv_heads));
  text += fmt::format(", {} x {}, head size {}", p.q_len, p.kv_len, p.head_dim);
  add(p.v_dim != p.head_dim, fmt::format("/{}", p.v_dim));
  add(p.causal, ", causal");
  add(p.windowed(), fmt::format(", window {},{}", p.window_left, p.window_right));
  add(p.alibi, ", ALiBi");
  add(p.alignment_matters(), p.align == Align::top_left ? " (top-left)" : " (bottom-right)");
  add(p.scale.has_value(), fmt::format(", scale {:.6g}", p.softmax_scale()));
  add(p.softcap > 0, fmt::format(", softcap {:g}", p.softcap));
  add(p.bias.has_value(), fmt::format(", {} bias", name_of(p.dtype_of(Role::bias))));
  add(p.sinks, ", sinks");
  add(p.dropout > 0, fmt::format(", dropout {:g}", p.dropout));
  add(p.ragged(), ", variable length");
  add(p.paged(), fmt::format(", pages of {}", p.page_size));
  add(p.backward, ", backward");
  return text;
}

void ProblemFlags::apply_to(Problem& problem) const {
  problem.causal = causal.value_or(problem.causal);
  problem.align = align.value_or(problem.align);
  if (window) {
    problem.window_left = (*window)[0];
    problem.window_right = (*window)[1];
  }
  if (scale) problem.scale = scale;
  problem.softcap = softcap.value_or(problem.softcap);
  problem.dropout = dropout.value_or(problem.dropout);
  problem.backward = backward.value_or(problem.backward);
  problem.lse_base_2 = lse_base_2.value_or(problem.lse_base_2);
  problem.kv_head_modulo = kv_head_modulo.value_or(problem.kv_head_modulo);
  problem.mask_inverted = mask_inverted.value_or(problem.mask_inverted);
}

}  // namespace attn
