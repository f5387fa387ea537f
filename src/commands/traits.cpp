#include "commands/traits.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/text.hpp"
#include "probes/probe.hpp"

namespace attn {
namespace {

using Kind = Trait::Kind;

// The two functions of a trait, from a condition and a statement about the trial `t`, its problem `p` and the
// tensor's placement `x`.
#define ATTN_TRAIT(condition, statement)                      \
  [](const Trial& t, Role role) {                             \
    [[maybe_unused]] const Problem& p = t.problem();          \
    [[maybe_unused]] const Placement& x = t.placements[role]; \
    return static_cast<bool>(condition);                      \
  },                                                          \
      [](Trial& t, Role role) {                               \
        [[maybe_unused]] Problem& p = t.problem();            \
        [[maybe_unused]] Placement& x = t.placements[role];   \
        statement;                                            \
      }

int64_t per_16_bytes(const Problem& p, Role role) { return 16 / size_of(p.dtype_of(role)); }

/// Far enough to leave unmapped gaps, and too near to overflow: the whole tensor spans 1.5 * 2^30 bytes.
int64_t sparse_reach(const Problem& p, Role role) { return (int64_t{3} << 28) / size_of(p.dtype_of(role)); }

bool is_large(const Trial& trial) {
  return std::ranges::any_of(kStrided, [&](Role role) {
    return trial.problem().uses(role) && trial.placements[role].far_axis < 0 &&
           view_of(trial, role).span_bytes() >= int64_t{1} << 31;
  });
}

bool is_rearranged(const Placement& x) {
  return x.order || x.pad > 0 || x.spare_rows > 0 || x.offset > 0 || x.packed || x.far_axis >= 0 || x.stride;
}

std::vector<SequenceChoice> full_sequences(const Problem& p) {
  std::vector<SequenceChoice> sequences;
  for (int64_t i = 0; i < p.batch; ++i) {
    if (const Sequence s = p.sequence(i); s.q_len * s.kv_len > 0) sequences.push_back({i, s.q_len, s.kv_len});
  }
  return sequences;
}

bool is_empty(const Problem& p) {
  return p.ragged() ? std::ssize(full_sequences(p)) < p.batch : p.batch * p.q_len * p.kv_len == 0;
}

void fill_empty(Problem& p) {
  if (p.ragged()) {
    p = with_sequences(p, full_sequences(p));
    return;
  }
  p.batch = std::max<int64_t>(p.batch, 1);
  p.q_len = p.q_len > 0 ? p.q_len : p.kv_len;
  p.kv_len = p.kv_len > 0 ? p.kv_len : p.q_len;
}

bool has_tail(const Problem& p) {
  return (!p.cu_seqlens_q.empty() && p.q_tokens > p.cu_seqlens_q.back()) ||
         (!p.cu_seqlens_k.empty() && p.kv_tokens > p.cu_seqlens_k.back());
}

void cut_tail(Problem& p) {
  p.q_tokens = p.cu_seqlens_q.empty() ? 0 : p.cu_seqlens_q.back();
  p.kv_tokens = p.cu_seqlens_k.empty() ? 0 : p.cu_seqlens_k.back();
}

void make_dense(Problem& p) {
  p.cu_seqlens_q = p.cu_seqlens_k = p.seqused_k = p.block_table = {};
  p.q_tokens = p.kv_tokens = p.page_size = p.pages = 0;
}

void renumber_pages(Problem& p) {
  p.pages = 0;
  for (int32_t& page : p.block_table) page = static_cast<int32_t>(p.pages++);
}

void cut_grid(Problem& p) {
  p.batch = std::min<int64_t>(p.batch, 2);
  p.heads = p.kv_heads = std::min<int64_t>(p.heads, 2);
}

template <Area kArea>
Trait poison_trait(const char* name, const char* headline) {
  return {Kind::poison,     name, ATTN_TRAIT(t.poison[kArea] > 0, t.poison[kArea] = 0),
          Code::stale_read, name, headline};
}

std::vector<Trait> make_traits() {
  return {
      {Kind::call, "a tensor of over 2^31 bytes", ATTN_TRAIT(is_large(t), t = cut_down(t, 4096, {})),
       Code::index_overflow, "index", "offsets into {} overflow 32 bits"},
      {Kind::call, "an earlier call", ATTN_TRAIT(!t.earlier.empty(), t.earlier.clear()),
       Code::history_dependent, "history", "the result depends on an earlier call"},
      {Kind::call, "a side stream", ATTN_TRAIT(t.launch != Launch::plain, t.launch = Launch::plain),
       Code::stream_order, "stream", "the kernel's work is not ordered on the stream that it was given"},
      {Kind::tensor, "a far offset in",
       ATTN_TRAIT(x.far_reach >= int64_t{1} << 31, x.far_reach = sparse_reach(p, role)), Code::index_overflow,
       "index", "offsets into {} overflow 32 bits"},
      {Kind::tensor, "unmapped memory between the slices of", ATTN_TRAIT(x.far_reach > 0, x.far_reach = 0),
       Code::out_of_bounds, "gaps", "the kernel reaches outside the elements of {}"},
      {Kind::tensor, "unmapped memory after", ATTN_TRAIT(x.guard == Guard::end, x.guard = Guard::none),
       Code::out_of_bounds, "end", "the kernel reaches past the end of {}"},
      {Kind::tensor, "unmapped memory before", ATTN_TRAIT(x.guard == Guard::start, x.guard = Guard::none),
       Code::out_of_bounds, "start", "the kernel reaches before the start of {}"},
      {Kind::call, "guards on the kernel's own allocations",
       ATTN_TRAIT(t.own_memory_guard != Guard::none, t.own_memory_guard = Guard::none), Code::out_of_bounds,
       "own memory", "the kernel reaches outside a tensor that it allocated"},
      {Kind::tensor, "read-only memory for", ATTN_TRAIT(x.read_only, x.read_only = false),
       Code::input_modified, "", "the kernel writes to its input {}"},
      poison_trait<Area::slots>("poison in unused slots",
                                "the result depends on slots that belong to no sequence"),
      poison_trait<Area::workspace>("poison in the workspace",
                                    "the result depends on what the workspace held before the call"),
      poison_trait<Area::shared_memory>("poison in shared memory",
                                        "the result depends on what shared memory held before the launch"),
      poison_trait<Area::own_memory>("poison in new allocations",
                                     "the result depends on memory that the kernel allocated and never set"),
      poison_trait<Area::outputs>("poison in the outputs",
                                  "the result depends on what the outputs held before the call"),
      poison_trait<Area::surroundings>("poison around the tensors",
                                       "the result depends on memory around or between a tensor's elements"),
      {Kind::tensor, "an unaligned address for",
       ATTN_TRAIT(x.offset % per_16_bytes(p, role) != 0, (x.offset = 0, x.storage = -1)), Code::misaligned,
       "alignment", "the kernel takes {} at an address that is no multiple of 16 bytes, and then"},
      {Kind::tensor, "an unaligned row pitch for",
       ATTN_TRAIT(x.pad % per_16_bytes(p, role) != 0, x.pad = round_up(x.pad, per_16_bytes(p, role))),
       Code::misaligned, "alignment",
       "the kernel takes {} with a row pitch that is no multiple of 16 bytes, and then"},
      {Kind::tensor, "a stride of 0 in", ATTN_TRAIT(x.broadcast != 0, x.broadcast = 0),
       Code::layout_dependent, "broadcast", "the kernel takes {} with a stride of 0, and then"},
      {Kind::tensor, "other strides for",
       ATTN_TRAIT(is_rearranged(x),
                  (x = {.broadcast = x.broadcast, .guard = x.guard, .read_only = x.read_only})),
       Code::layout_dependent, "layout",
       "the kernel takes {} with other strides than contiguous ones, and then"},

      {Kind::problem, "65,536 batch entries or heads",
       ATTN_TRAIT(std::max(p.batch, p.heads) >= 65536, cut_grid(p))},
      {Kind::problem, "fp8", ATTN_TRAIT(p.dtype == DType::e4m3, p.dtype = DType::bf16)},
      {Kind::problem, "values",
       ATTN_TRAIT(t.subject.recipe.family != Family::normal, t.subject.recipe.family = Family::normal)},
      {Kind::problem, "a NaN in an input", ATTN_TRAIT(t.subject.nan, t.subject.nan.reset())},
      {Kind::problem, "backward", ATTN_TRAIT(p.backward, p.backward = false)},
      {Kind::problem, "dropout", ATTN_TRAIT(p.dropout > 0, p.dropout = 0)},
      {Kind::problem, "an empty sequence or batch", ATTN_TRAIT(is_empty(p), fill_empty(p))},
      {Kind::problem, "rows past the last offset", ATTN_TRAIT(has_tail(p), cut_tail(p))},
      {Kind::problem, "page numbers past 2^16", ATTN_TRAIT(p.pages > 65536, renumber_pages(p))},
      {Kind::problem, "a paged cache", ATTN_TRAIT(p.paged(), make_dense(p))},
      {Kind::problem, "variable lengths", ATTN_TRAIT(p.ragged() && !p.paged(), make_dense(p))},
      {Kind::problem, "a bias", ATTN_TRAIT(p.bias, p.bias.reset())},
      {Kind::problem, "a bias wider than Q",
       ATTN_TRAIT(p.bias == DType::f32 && p.dtype != DType::f32, p.bias = p.dtype_of(Role::out))},
      {Kind::problem, "masked positions in the bias",
       ATTN_TRAIT(p.bias && t.subject.recipe.mask != MaskPattern::none,
                  t.subject.recipe.mask = MaskPattern::none)},
      {Kind::problem, "a stated scale", ATTN_TRAIT(p.scale, p.scale.reset())},
      {Kind::problem, "a scale of 0 or less", ATTN_TRAIT(p.softmax_scale() <= 0, p.scale = 0.1)},
      {Kind::problem, "softcap", ATTN_TRAIT(p.softcap > 0, p.softcap = 0)},
      {Kind::problem, "ALiBi", ATTN_TRAIT(p.alibi, p.alibi = false)},
      {Kind::problem, "sinks", ATTN_TRAIT(p.sinks, p.sinks = false)},
      {Kind::problem, "a window", ATTN_TRAIT(p.windowed(), p.window_left = p.window_right = -1)},
      {Kind::problem, "causal", ATTN_TRAIT(p.causal, p.causal = false)},
      {Kind::problem, "grouped heads", ATTN_TRAIT(p.kv_heads != p.heads, p.kv_heads = p.heads)},
      {Kind::problem, "another head size for V", ATTN_TRAIT(p.v_dim != p.head_dim, p.v_dim = p.head_dim)},
  };
}

std::vector<Trait> with_implications(std::vector<Trait> traits) {
  constexpr std::array<std::pair<std::string_view, const char*>, 7> kImplied{{
      {"unmapped memory between the slices of", "other strides for"},
      {"a far offset in", "other strides for"},
      {"an unaligned address for", "other strides for"},
      {"an unaligned row pitch for", "other strides for"},
      {"a bias wider than Q", "a bias"},
      {"masked positions in the bias", "a bias"},
      {"a scale of 0 or less", "a stated scale"},
  }};
  for (Trait& trait : traits) {
    for (const auto& [name, general] : kImplied) trait.implies = trait.name == name ? general : trait.implies;
  }
  return traits;
}

}  // namespace

std::vector<Role> Trait::holders(const Trial& trial) const {
  if (kind != Kind::tensor) return has(trial, Role::q) ? std::vector{Role::q} : std::vector<Role>{};
  std::vector<Role> roles;
  for (const Role role : kRoles) {
    if ((trial.problem().uses(role) || role == Role::workspace) && has(trial, role)) roles.push_back(role);
  }
  return roles;
}

Trial Trait::without(Trial trial) const {
  for (const Role role : holders(trial)) drop(trial, role);
  for (Trial& earlier : trial.earlier) {
    if (kind == Kind::problem) earlier = without(earlier);
  }
  if (const auto& nan = trial.subject.nan) {
    const Dims size = trial.problem().shape_of(nan->role);
    for (int axis = 0; axis < 4; ++axis) trial.subject.nan->index[axis] %= std::max<int64_t>(size[axis], 1);
  }
  return trial;
}

std::string Trait::describe(const Trial& trial) const {
  const std::string_view text = name;
  if (text == "values") return attn::describe(trial.subject.recipe);
  if (text == "a scale of 0 or less")
    return fmt::format("a scale of {:.3g}", trial.problem().softmax_scale());
  if (trial.launch == Launch::graph && code == Code::stream_order) return "replay as a graph";
  if (kind != Kind::tensor) return name;
  std::vector<std::string> tensors;
  for (const Role role : holders(trial)) {
    const Site site = site_of(trial, role);
    std::string& tensor = tensors.emplace_back(name_of(role));
    if (code == Code::out_of_bounds || code == Code::input_modified) continue;
    tensor += fmt::format(" (strides {}{})", fmt::join(site.stride, ", "),
                          site.offset == 0 ? "" : fmt::format("; offset {}", site.offset));
  }
  return fmt::format("{} {}", name, listed(tensors));
}

const std::vector<Trait>& all_traits() {
  static const std::vector<Trait> traits = with_implications(make_traits());
  return traits;
}

const Trait& large_trait() { return all_traits().front(); }

bool has_all(const Trial& trial, const std::vector<const Trait*>& traits) {
  return std::ranges::all_of(traits, [&](const Trait* trait) { return trait->in(trial); });
}

Trial with_plain_tensors(Trial trial) {
  for (const Trait& trait : all_traits()) {
    if (trait.kind == Trait::Kind::tensor) trial = trait.without(trial);
  }
  return trial;
}

}  // namespace attn
