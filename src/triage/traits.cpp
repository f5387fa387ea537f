#include "triage/traits.hpp"

#include <algorithm>

#include "probes/packing.hpp"
#include "probes/probe.hpp"
#include "triage/resize.hpp"

namespace attn {
namespace {

using enum TraitRule::Kind;
using enum Reach;

constexpr int64_t kAny = INT32_MAX;
constexpr int64_t kShort = 256;  ///< No longer length is plain.
constexpr int64_t kTile = 128;
constexpr int64_t kPastGrid = 65536;

// The two functions of a rule, from a condition and a statement about the trial `t`, its problem `p`, its
// recipe `r`, the tensor's placement `x` and what is `plain`.
#define ATTN_TRAIT(condition, statement)                               \
  [](const Trial& t, Role role, [[maybe_unused]] const Plain& plain) { \
    [[maybe_unused]] const Problem& p = t.problem();                   \
    [[maybe_unused]] const Recipe& r = t.subject.recipe;               \
    [[maybe_unused]] const Placement& x = t.placements[role];          \
    return static_cast<bool>(condition);                               \
  },                                                                   \
      [](Trial& t, Role role, [[maybe_unused]] const Plain& plain) {   \
        [[maybe_unused]] Problem& p = t.problem();                     \
        [[maybe_unused]] Recipe& r = t.subject.recipe;                 \
        [[maybe_unused]] Placement& x = t.placements[role];            \
        statement;                                                     \
      }
#define ATTN_POISON(area) \
  poison, ordinary, ATTN_TRAIT(t.poison[area] > 0, t.poison[area] = 0), Code::stale_read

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

bool is_column_major(const Placement& x) {
  return x.far_axis == kColumn || (x.order && (*x.order)[3] != kColumn);
}

/// The other strides stay unlike contiguous ones.
void make_row_major(Placement& x) {
  x = {.order = AxisOrder{kRow, kBatch, kHead, kColumn},
       .broadcast = x.broadcast,
       .far_axis = x.far_axis == kColumn ? kRow : x.far_axis,
       .far_reach = x.far_reach,
       .guard = x.guard,
       .read_only = x.read_only};
}

std::vector<SequenceChoice> full_sequences(const Problem& p) {
  std::vector<SequenceChoice> sequences = sequences_of(p);
  std::erase_if(sequences, [](const SequenceChoice& s) { return s.q_len * s.kv_len == 0; });
  return sequences;
}

bool is_empty(const Problem& p) {
  return p.ragged() ? std::ssize(full_sequences(p)) < p.batch : p.batch * p.q_len * p.kv_len == 0;
}

/// Draws the sequences of a ragged problem anew, at multiples of this length.
void repack(Problem& p, int64_t multiple) {
  Random random(0);
  pack(p, packing_of(p), {.length_multiple = multiple}, random);
}

void fill_empty(Problem& p) {
  if (p.ragged() && !full_sequences(p).empty()) {
    p = with_sequences(p, full_sequences(p));
    return;
  }
  p.batch = std::max<int64_t>(p.batch, 1);
  p.q_len = p.q_len > 0 ? p.q_len : std::max<int64_t>(p.kv_len, 1);
  p.kv_len = p.kv_len > 0 ? p.kv_len : p.q_len;
  repack(p, 1);
}

bool has_spare_rows(const Problem& p) {
  return (!p.cu_seqlens_q.empty() && p.q_tokens > p.cu_seqlens_q.back()) ||
         (!p.cu_seqlens_k.empty() && p.kv_tokens > p.cu_seqlens_k.back());
}

void cut_spare_rows(Problem& p) {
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

void set_heads(Problem& p, int64_t kv_heads, int64_t group) {
  p.kv_heads = kv_heads;
  p.heads = kv_heads * group;
}

/// A grid may fold heads and batch into one axis, which a large batch then overflows as well.
void turn_heads_into_entries(Problem& p) {
  if (!p.ragged()) p.batch *= p.kv_heads;
  set_heads(p, 1, std::min<int64_t>(p.group_size(), 2));
}

void cut_grid(Problem& p) {
  cut_sequences(p, 2, kAny, kAny);
  set_heads(p, std::min<int64_t>(p.kv_heads, 2), p.group_size());
}

/// Where the diagonal matters, equal lengths stay equal.
bool lengths_are_tied(const Problem& p, const Plain& plain) {
  return p.q_len == p.kv_len && (plain.same_length || any_is_on(p, &Option::follows_diagonal));
}

void cut_lengths(Problem& p, const Plain& plain, bool queries) {
  const bool tied = lengths_are_tied(p, plain);
  cut_sequences(p, kAny, queries || tied ? kShort : kAny, !queries || tied ? kShort : kAny);
}

bool has_tail(const Problem& p, int64_t Sequence::* length) {
  for (int64_t i = 0; i < (p.ragged() ? p.batch : 1); ++i) {
    if (p.sequence(i).*length % kTile != 0) return true;
  }
  return false;
}

void fill_tiles(Problem& p, const Plain& plain, int64_t& length) {
  if (lengths_are_tied(p, plain)) p.q_len = p.kv_len = round_up(length, kTile);
  length = round_up(length, kTile);
  repack(p, kTile);
}

void even_out(Problem& p) {
  if (std::max(p.q_len, p.kv_len) <= 4 * kShort) p.q_len = p.kv_len = std::max(p.q_len, p.kv_len);
}

void narrow_window(Problem& p) {
  p.window_left = std::min<int64_t>(p.window_left, 63);
  p.window_right = std::min<int64_t>(p.window_right, 63);
}

void make_normal(Recipe& r, bool& part) {
  part = true;
  if (!shapes_logits(r) && !shapes_values(r))
    r = {.seed = r.seed, .mask = r.mask, .finite_mask = r.finite_mask};
}

void set_dtype(Problem& p, DType dtype) {
  const bool bias_follows = p.bias == p.dtype_of(Role::out);
  p.dtype = dtype;
  if (bias_follows) p.bias = p.dtype_of(Role::out);
}

bool is_dense_and_full(const Problem& p) { return !p.ragged() && !is_empty(p); }

// clang-format off
const TraitRule kRules[] = {
    {Trait::large_tensor, "large-tensor", call, edge, ATTN_TRAIT(is_large(t), t = cut_down(t, 4096, {})),
     Code::index_overflow, "index"},
    {Trait::earlier_call, "earlier-call", call, ordinary, ATTN_TRAIT(!t.earlier.empty(), t.earlier.clear()),
     Code::history_dependent, "history"},
    {Trait::earlier_steps, "earlier-steps", call, ordinary, ATTN_TRAIT(t.stepwise, t.stepwise = false),
     Code::history_dependent, "history"},
    {Trait::same_objects, "same-objects", call, ordinary, ATTN_TRAIT(t.same_objects, t.same_objects = false),
     Code::history_dependent, "history"},
    {Trait::interleaved, "interleaved", call, ordinary, ATTN_TRAIT(t.interleaved, t.interleaved = false),
     Code::history_dependent, "history"},
    {Trait::side_stream, "side-stream", call, edge,
     ATTN_TRAIT(t.launch != Launch::plain, t.launch = Launch::plain), Code::stream_order, "stream"},
    {Trait::far_offset, "far-offset", tensor, edge,
     ATTN_TRAIT(x.far_reach >= int64_t{1} << 31, x.far_reach = sparse_reach(p, role)),
     Code::index_overflow, "index"},
    {Trait::unmapped_gaps, "unmapped-gaps", tensor, ordinary, ATTN_TRAIT(x.far_reach > 0, x.far_reach = 0),
     Code::out_of_bounds, "gaps"},
    {Trait::guard_after, "guard-after", tensor, ordinary,
     ATTN_TRAIT(x.guard == Guard::end, x.guard = Guard::none), Code::out_of_bounds, "end"},
    {Trait::guard_before, "guard-before", tensor, ordinary,
     ATTN_TRAIT(x.guard == Guard::start, x.guard = Guard::none), Code::out_of_bounds, "start"},
    {Trait::own_memory_guard, "own-memory-guard", call, ordinary,
     ATTN_TRAIT(t.own_memory_guard != Guard::none, t.own_memory_guard = Guard::none),
     Code::out_of_bounds, "own memory"},
    {Trait::read_only, "read-only", tensor, ordinary, ATTN_TRAIT(x.read_only, x.read_only = false),
     Code::input_modified},
    {Trait::poisoned_slots, "poisoned-slots", ATTN_POISON(Area::slots), "poison in unused slots"},
    {Trait::poisoned_workspace, "poisoned-workspace", ATTN_POISON(Area::workspace), "poison in the workspace"},
    {Trait::poisoned_shared_memory, "poisoned-shared-memory", ATTN_POISON(Area::shared_memory),
     "poison in shared memory"},
    {Trait::poisoned_allocations, "poisoned-allocations", ATTN_POISON(Area::own_memory),
     "poison in new allocations"},
    {Trait::poisoned_outputs, "poisoned-outputs", ATTN_POISON(Area::outputs), "poison in the outputs"},
    {Trait::poisoned_surroundings, "poisoned-surroundings", ATTN_POISON(Area::surroundings),
     "poison around the tensors"},
    {Trait::unaligned_address, "unaligned-address", tensor, extreme,
     ATTN_TRAIT(x.offset % per_16_bytes(p, role) != 0, (x.offset = 0, x.storage = -1)),
     Code::misaligned, "alignment"},
    {Trait::unaligned_pitch, "unaligned-pitch", tensor, extreme,
     ATTN_TRAIT(x.pad % per_16_bytes(p, role) != 0, x.pad = round_up(x.pad, per_16_bytes(p, role))),
     Code::misaligned, "alignment"},
    {Trait::broadcast, "broadcast", tensor, edge, ATTN_TRAIT(x.broadcast != 0, x.broadcast = 0),
     Code::layout_dependent, "broadcast"},
    {Trait::column_major, "column-major", tensor, extreme, ATTN_TRAIT(is_column_major(x), make_row_major(x)),
     Code::layout_dependent, "layout"},
    {Trait::other_strides, "other-strides", tensor, ordinary,
     ATTN_TRAIT(is_rearranged(x), (x = {.broadcast = x.broadcast, .guard = x.guard, .read_only = x.read_only})),
     Code::layout_dependent, "layout"},

    {Trait::heads_past_grid, "heads-past-grid", size, extreme,
     ATTN_TRAIT(p.heads >= kPastGrid, turn_heads_into_entries(p))},
    {Trait::large_grid, "large-grid", size, edge, ATTN_TRAIT(p.batch * p.heads >= kPastGrid, cut_grid(p))},
    {Trait::many_entries, "many-entries", size, ordinary, ATTN_TRAIT(p.batch > 9, cut_sequences(p, 2, kAny, kAny))},
    {Trait::long_queries, "long-queries", size, ordinary, ATTN_TRAIT(p.q_len > kShort, cut_lengths(p, plain, true))},
    {Trait::long_keys, "long-keys", size, ordinary, ATTN_TRAIT(p.kv_len > kShort, cut_lengths(p, plain, false))},
    {Trait::large_group, "large-group", size, ordinary, ATTN_TRAIT(p.group_size() > 2, set_heads(p, p.kv_heads, 2))},
    {Trait::many_heads, "many-heads", size, ordinary,
     ATTN_TRAIT(p.kv_heads > 4, set_heads(p, 4, p.group_size()))},

    {Trait::huge_logits, "huge-logits", problem, extreme, ATTN_TRAIT(has_huge_logits(r), r = without_huge_logits(r))},
    {Trait::logit_values, "logit-values", problem, edge, ATTN_TRAIT(shapes_logits(r), make_normal(r, r.normal_qk))},
    {Trait::value_values, "value-values", problem, edge, ATTN_TRAIT(shapes_values(r), make_normal(r, r.normal_v))},
    {Trait::nan_input, "nan-input", problem, extreme, ATTN_TRAIT(t.subject.nan, t.subject.nan.reset())},
    {Trait::edits, "edits", size, ordinary, ATTN_TRAIT(t.subject.edits > 0, t.subject.edits = 0)},

    {Trait::inference_mode, "inference-mode", problem, ordinary,
     ATTN_TRAIT(t.grad_mode == GradMode::inference, t.grad_mode = GradMode::no_grad)},
    {Trait::no_grad, "no-grad", problem, ordinary,
     ATTN_TRAIT(t.grad_mode != GradMode::enabled, t.grad_mode = GradMode::enabled)},
    {Trait::frozen_inputs, "frozen-inputs", problem, ordinary, ATTN_TRAIT(!t.frozen.empty(), t.frozen.clear())},
    {Trait::backward, "backward", problem, ordinary,
     ATTN_TRAIT(p.backward, (p.backward = t.interleaved = t.gradients_only = false, t.frozen.clear()))},

    {Trait::empty, "empty", problem, edge, ATTN_TRAIT(is_empty(p), fill_empty(p))},
    {Trait::spare_rows, "spare-rows", problem, edge, ATTN_TRAIT(has_spare_rows(p), cut_spare_rows(p))},
    {Trait::high_pages, "high-pages", problem, edge, ATTN_TRAIT(p.pages > 65536, renumber_pages(p))},
    {Trait::paged, "paged", problem, ordinary, ATTN_TRAIT(p.paged(), make_dense(p))},
    {Trait::ragged, "ragged", problem, ordinary, ATTN_TRAIT(p.ragged() && !p.paged(), make_dense(p))},
    {Trait::wide_bias, "wide-bias", problem, ordinary,
     ATTN_TRAIT(p.bias == DType::f32 && p.dtype != DType::f32, p.bias = p.dtype_of(Role::out))},
    {Trait::masked_positions, "masked-positions", problem, ordinary,
     ATTN_TRAIT(p.bias && r.mask != MaskPattern::none, r.mask = MaskPattern::none)},
    {Trait::masked_rows, "masked-rows", problem, edge,
     ATTN_TRAIT(p.bias && r.mask == MaskPattern::some_rows, r.mask = MaskPattern::random)},
    {Trait::shared_bias, "shared-bias", problem, ordinary, ATTN_TRAIT(p.summed_axes(Role::bias) != 0, p.bias_gradient = 0)},
    {Trait::negative_scale, "negative-scale", problem, extreme,
     ATTN_TRAIT(p.softmax_scale() < 0, p.scale = -2 * p.softmax_scale())},
    {Trait::zero_scale, "zero-scale", problem, extreme, ATTN_TRAIT(p.softmax_scale() == 0, p.scale = 0.05)},
    {Trait::wide_window, "wide-window", size, ordinary,
     ATTN_TRAIT(std::max(p.window_left, p.window_right) > kTile, narrow_window(p))},
    {Trait::grouped_heads, "grouped-heads", problem, ordinary,
     ATTN_TRAIT(p.kv_heads != p.heads, p.kv_heads = p.heads)},
    {Trait::v_dim, "v-dim", problem, ordinary, ATTN_TRAIT(p.v_dim != p.head_dim && p.latent == 0, p.v_dim = p.head_dim)},

    {Trait::more_queries, "more-queries", size, ordinary,
     ATTN_TRAIT(is_dense_and_full(p) && p.q_len > p.kv_len, even_out(p))},
    {Trait::uneven_lengths, "uneven-lengths", size, ordinary,
     ATTN_TRAIT(is_dense_and_full(p) && p.q_len != p.kv_len, even_out(p))},
    {Trait::partial_keys, "partial-keys", size, ordinary,
     ATTN_TRAIT(has_tail(p, &Sequence::kv_len), fill_tiles(p, plain, p.kv_len))},
    {Trait::partial_queries, "partial-queries", size, ordinary,
     ATTN_TRAIT(has_tail(p, &Sequence::q_len), fill_tiles(p, plain, p.q_len))},
    {Trait::head_size, "head-size", size, ordinary,
     ATTN_TRAIT(p.head_dim == p.v_dim && p.head_dim != plain.head_dim, p.set_head_sizes(plain.head_dim, plain.head_dim))},
    {Trait::dtype, "dtype", problem, ordinary, ATTN_TRAIT(p.dtype != plain.dtype, set_dtype(p, plain.dtype))},
};
// clang-format on

static_assert(std::size(kRules) + kOptions.size() == static_cast<size_t>(Trait::dtype) + 1);

TraitRule rule_for(const Option& option) {
  const bool is_trait = *option.trait != '\0';
  return {trait_of(option),
          option.trait,
          problem,
          ordinary,
          [&option, is_trait](const Trial& t, Role, const Plain&) {
            return is_trait && option.is_on(t.problem());
          },
          [&option](Trial& t, Role, const Plain&) { option.turn_off(t.problem()); }};
}

}  // namespace

std::span<const TraitRule> trait_rules() {
  static const std::vector<TraitRule> kAll = [] {
    std::vector<TraitRule> rules(std::begin(kRules), std::end(kRules));
    for (const Option* option : kOptions) rules.push_back(rule_for(*option));
    std::ranges::sort(rules, {}, &TraitRule::trait);
    return rules;
  }();
  return kAll;
}

const TraitRule& rule_of(Trait trait) { return trait_rules()[static_cast<size_t>(trait)]; }

std::vector<Role> holders_of(Trait trait, const Trial& trial, const Plain& plain) {
  const TraitRule& rule = rule_of(trait);
  if (rule.kind != tensor)
    return rule.has(trial, Role::q, plain) ? std::vector{Role::q} : std::vector<Role>{};
  std::vector<Role> roles;
  for (const Role role : kRoles) {
    if ((trial.problem().uses(role) || role == Role::workspace) && rule.has(trial, role, plain))
      roles.push_back(role);
  }
  return roles;
}

bool has_trait(const Trial& trial, Trait trait, const Plain& plain) {
  return !holders_of(trait, trial, plain).empty();
}

bool has_all(const Trial& trial, std::span<const Trait> traits, const Plain& plain) {
  return std::ranges::all_of(traits, [&](Trait trait) { return has_trait(trial, trait, plain); });
}

Trial without(Trial trial, Trait trait, const Plain& plain) {
  constexpr double kCheap = 3e8;
  const TraitRule& rule = rule_of(trait);
  Trial given = trial;
  for (const Role role : holders_of(trait, trial, plain)) rule.drop(trial, role, plain);
  if (rule.kind == size && work_of(trial.problem()) > std::max(kCheap, 8 * work_of(given.problem())))
    return given;
  for (Trial& earlier : trial.earlier) {
    if (!rule.is_of_call()) earlier = without(earlier, trait, plain);
  }
  keep_nan_inside(trial);
  return trial;
}

Reach reach_of(Trait trait, const Trial& trial, const Plain& plain) {
  const TraitRule& rule = rule_of(trait);
  if (trait == Trait::earlier_call) {
    // It is the rarer for the layouts that the earlier calls must have.
    Reach reach = rule.reach;
    for (const Trial& earlier : trial.earlier) {
      for (const TraitRule& other : trait_rules()) {
        if (other.kind == tensor && has_trait(earlier, other.trait, plain))
          reach = std::max(reach, reach_of(other.trait, earlier, plain));
      }
    }
    return reach;
  }
  if (trait < Trait::unaligned_address || trait > Trait::other_strides) return rule.reach;
  // Autograd gives dO, and users give a bias, in any layout.
  const std::vector<Role> holders = holders_of(trait, trial, plain);
  const bool of_qkv =
      std::ranges::any_of(holders, [](Role role) { return role != Role::dout && role != Role::bias; });
  return of_qkv ? rule.reach : edge;
}

bool is_extreme_value(Trait trait) {
  return rule_of(trait).reach == extreme && rule_of(trait).kind == problem;
}

}  // namespace attn
