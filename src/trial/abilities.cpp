#include "trial/abilities.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <numeric>

#include "attention/coding.hpp"
#include "attention/index_check.hpp"
#include "attention/slots.hpp"
#include "core/error.hpp"
#include "core/text.hpp"

namespace attn {
namespace {

using Reason = std::optional<std::string>;

struct ShapeFeature {
  uint64_t feature;
  const char* noun;
  bool (*is_needed)(const Problem&);
};
constexpr ShapeFeature kShapeFeatures[] = {
    {ATTN_GROUPED_HEADS, "grouped heads", [](const Problem& p) { return p.kv_heads != p.heads; }},
    {ATTN_V_DIM, "v-dim", [](const Problem& p) { return p.v_dim != p.head_dim; }},
    {ATTN_VARLEN, "variable length", [](const Problem& p) { return p.varlen(); }},
    {ATTN_PAGED, "paged KV", [](const Problem& p) { return p.paged(); }},
    {ATTN_SEQUSED, "seqused_k", [](const Problem& p) { return !p.seqused_k.empty() && !p.paged(); }},
};

struct Ceiling {
  const char* name;
  int64_t Limits::* limit;
  int64_t (*size)(const Problem&);
};
constexpr Ceiling kCeilings[] = {
    {"max-batch", &Limits::batch, [](const Problem& p) { return p.batch; }},
    {"max-heads", &Limits::heads, [](const Problem& p) { return p.heads; }},
    {"max-kv-heads", &Limits::kv_heads, [](const Problem& p) { return p.kv_heads; }},
    {"max-group", &Limits::group, [](const Problem& p) { return p.group_size(); }},
    {"max-queries", &Limits::queries, [](const Problem& p) { return p.q_len; }},
    {"max-keys", &Limits::keys, [](const Problem& p) { return p.kv_len; }},
    {"top-k", &Limits::keys, [](const Problem& p) { return p.kv_len; }},
    {"max-window", &Limits::window, [](const Problem& p) { return std::max(p.window_left, p.window_right); }},
    {"max-page", &Limits::page, [](const Problem& p) { return p.page_size; }},
    {"list-rows", &Limits::list_rows, [](const Problem& p) { return p.list_rows; }},
    {"list-keys", &Limits::list_keys, [](const Problem& p) { return p.list_keys; }},
};

bool any_sequence(const Problem& p, bool (*holds)(const Sequence&)) {
  for (int64_t i = 0; i < (p.ragged() ? p.batch : 1); ++i) {
    if (holds(p.sequence(i))) return true;
  }
  return false;
}

struct Rule {
  const char* name;
  bool Limits::* stated;
  bool (*is_broken)(const Trial&);
};
constexpr Rule kRules[] = {
    {"no-more-queries", &Limits::no_more_queries,
     [](const Trial& t) {
       return any_sequence(t.problem(), [](const Sequence& s) { return s.q_len > s.kv_len; });
     }},
    {"non-empty", &Limits::non_empty,
     [](const Trial& t) {
       return t.problem().batch == 0 ||
              any_sequence(t.problem(), [](const Sequence& s) { return s.q_len * s.kv_len == 0; });
     }},
    {"no-spare-rows", &Limits::no_spare_rows,
     [](const Trial& t) {
       const Problem& p = t.problem();
       return (!p.cu_seqlens_q.empty() && p.cu_seqlens_q.back() < p.q_tokens) ||
              (!p.cu_seqlens_k.empty() && p.cu_seqlens_k.back() < p.kv_tokens);
     }},
    // The binding then leaves the new rows in the cache.
    {"read-only-cache", &Limits::read_only_cache, [](const Trial&) { return false; }},
    {"positive-scale", &Limits::positive_scale,
     [](const Trial& t) { return t.problem().softmax_scale() <= 0; }},
    {"finite", &Limits::finite, [](const Trial& t) { return t.subject.nan.has_value(); }},
    {"usual-logits", &Limits::usual_logits, [](const Trial& t) { return has_huge_logits(t.subject.recipe); }},
    {"one-descale", &Limits::one_descale,
     [](const Trial& t) { return t.problem().is_quantised() && !t.problem().shared_descales; }},
    {"no-descales", &Limits::no_descales,
     [](const Trial& t) { return t.problem().is_quantised() && !t.problem().unit_descales; }},
    {"head-slopes", &Limits::head_slopes,
     [](const Trial& t) { return t.problem().alibi && !t.problem().shared_slopes; }},
    {"same-dtype", &Limits::same_dtype,
     [](const Trial& t) {
       return !t.problem().narrow_parameters && std::ranges::any_of(kValueInputs, [&](Role role) {
         return rule_of(role).type == TensorRule::Type::parameter && t.problem().uses(role);
       });
     }},
    {"32-bit-offsets", &Limits::offsets_in_32_bits,
     [](const Trial& t) {
       return std::ranges::any_of(kStrided, [&](Role role) {
         return t.problem().uses(role) && view_of(t, role).span_bytes() >= int64_t{1} << 31;
       });
     }},
};

Reason broken_by_requirement(const Limits& limits, const Trial& trial) {
  for (const auto& [name, limit, size] : kCeilings) {
    if (limits.*limit > 0 && size(trial.problem()) > limits.*limit)
      return fmt::format("--requires {}={}", name, limits.*limit);
  }
  for (const auto& [name, stated, is_broken] : kRules) {
    if (limits.*stated && is_broken(trial)) return fmt::format("--requires {}", name);
  }
  return std::nullopt;
}

Reason broken_by_sizes(const Abilities& a, const Problem& p) {
  if (!is_latent_sound(p)) return "a latent V must lie within K";
  if (a.requires_that(ATTN_NEEDS_LATENT) && p.latent == 0) return "the kernel takes V only from K's columns";
  if (a.max_head_dim > 0 && std::max(p.head_dim, p.v_dim) > a.max_head_dim) {
    return fmt::format("head sizes must be at most {}", a.max_head_dim);
  }
  if (a.head_dim_multiple > 0 &&
      (p.head_dim % a.head_dim_multiple != 0 || p.v_dim % a.head_dim_multiple != 0)) {
    return fmt::format("head sizes must be multiples of {}", a.head_dim_multiple);
  }
  for (int64_t i = 0; i < (p.ragged() ? p.batch : 1); ++i) {
    const Sequence s = p.sequence(i);
    if (a.requires_that(ATTN_NEEDS_SAME_LENGTH) && s.q_len != s.kv_len) return "Q and K must have one length";
    if (a.length_multiple > 0 && (s.q_len % a.length_multiple != 0 || s.kv_len % a.length_multiple != 0)) {
      return fmt::format("lengths must be multiples of {}", a.length_multiple);
    }
  }
  return std::nullopt;
}

Reason broken_by_options(const Abilities& a, const Problem& p) {
  if (!a.takes(p.dtype)) return fmt::format("the kernel does not declare {}", name_of(p.dtype));
  uint64_t declared = a.features | a.built_in;
  // A function needs lists without the feature, since its binding makes them.
  for (const Option* option : kOptions) declared |= a.requires_that(option->need) ? option->feature : 0;
  if (const uint64_t missing = features_of(p) & ~declared) {
    return "the kernel does not declare " + listed(feature_names(missing));
  }
  if (const uint64_t off = a.built_in & ~features_of(p))
    return "the kernel always applies " + listed(feature_names(off));
  const uint64_t wanted = p.align == Align::top_left ? ATTN_TOP_LEFT : ATTN_BOTTOM_RIGHT;
  if (a.has(ATTN_TOP_LEFT | ATTN_BOTTOM_RIGHT) && !a.has(wanted) && p.alignment_matters()) {
    return fmt::format("the kernel aligns the diagonal {}",
                       a.has(ATTN_TOP_LEFT) ? "top-left" : "bottom-right");
  }
  if (a.requires_that(ATTN_NEEDS_VARLEN) && !p.varlen()) return "the kernel takes only variable lengths";
  if (a.requires_that(ATTN_NEEDS_PAGED) && !p.paged()) return "the kernel takes only a paged cache";
  return index_error(p);
}

Reason broken_by_coding(const Abilities& a, const Trial& trial) {
  const Problem& p = trial.problem();
  const std::optional<Coding> coding = coding_of(p);
  if (!coding) return std::nullopt;
  if (!a.is_function && !a.has(ATTN_KV_CODES))
    return fmt::format("the kernel does not declare a cache of codes, as {} is", p.kv_dtype);
  if (coding->block > 0 && (p.head_dim % coding->block != 0 || p.v_dim % coding->block != 0))
    return fmt::format("head sizes must be multiples of {}", coding->block);
  if (p.append) return "nothing is appended to a cache of codes";
  if (trial.subject.nan && trial.subject.nan->role != Role::q) return "codes hold no NaN";
  for (const Role role : {Role::k, Role::v}) {
    const Placement& place = trial.placements[role];
    const Placement guarded{.guard = place.guard, .read_only = place.read_only};
    if (place != (a.is_function ? Placement{} : guarded)) return "codes lie in memory of their own";
    const int64_t bytes = p.shape_of(role)[kColumn] / (coding->codes == Coding::Codes::e2m1 ? 2 : 1);
    if (a.alignment > 0 && bytes % a.alignment != 0)
      return fmt::format("rows of codes must be multiples of {} bytes", a.alignment);
  }
  return std::nullopt;
}

Reason broken_by_appending(const Trial& trial) {
  const Problem& p = trial.problem();
  if (!p.append) return std::nullopt;
  for (const Role role : {Role::k, Role::v}) {
    const Placement& place = trial.placements[role];
    if (place.read_only || place.broadcast != 0 || (place.packed && trial.placements[Role::q].packed))
      return "a cache that is written must have memory of its own";
  }
  return obstacle_to_appending(p);
}

Reason broken_by_forms(const Abilities& a, const Problem& p) {
  for (const Option* option : kOptions) {
    if (a.requires_that(option->need) && !option->is_on(p))
      return fmt::format("the kernel takes no call without {}", option->noun);
    if (!option->has_room(p))
      return fmt::format("the call has more queries or options than go with {}", option->noun);
  }
  // The host asks the mask function about every pair.
  if (p.block_lists && count_of(p.shape_of(Role::dropout_keep)) > 1 << 26)
    return "lists of blocks are made for at most 2^26 pairs";
  return std::nullopt;
}

Reason broken_by_calling(const Abilities& a, const Trial& trial) {
  const bool has_mode = trial.grad_mode != GradMode::enabled;
  if (has_mode && trial.problem().backward) return "no backward pass follows a call without gradients";
  if ((has_mode || !trial.frozen.empty()) && !a.has(ATTN_GRAD_MODES))
    return "the kernel does not declare grad modes";
  if (trial.interleaved && !a.has(ATTN_INTERLEAVED)) return "the kernel does not declare interleaved calls";
  if (trial.same_objects && !a.has(ATTN_SAME_OBJECTS)) return "the kernel takes no tensor objects";
  return std::nullopt;
}

Reason broken_by_placement(const Abilities& a, const Trial& trial, const Trial& contiguous, Role role) {
  const TensorView view = view_of(trial, role);
  const Dims natural = site_of(contiguous, role).stride;
  const int64_t element = size_of(view.dtype);
  bool aligned = a.alignment == 0 || site_of(trial, role).offset * element % a.alignment == 0;
  for (int axis = 0; axis < 4; ++axis) {
    if (view.size[axis] <= 1) continue;
    if (a.requires_that(ATTN_NEEDS_CONTIGUOUS) && view.stride[axis] != natural[axis]) {
      return "tensors must be contiguous";
    }
    if (axis == kColumn && a.requires_that(ATTN_NEEDS_UNIT_COLUMN_STRIDE) && view.stride[axis] != 1) {
      return "columns must have a stride of 1";
    }
    // The row pitch of a contiguous bias is its number of keys, which no kernel can ask to be aligned.
    const bool exempt =
        axis == kColumn ? view.stride[axis] == 1 : role == Role::bias && view.stride[axis] == natural[axis];
    if (a.alignment > 0 && !exempt) {
      aligned = aligned && view.stride[axis] * element % a.alignment == 0;
    }
  }
  return aligned ? Reason{} : fmt::format("addresses and strides must be multiples of {} bytes", a.alignment);
}

}  // namespace

Abilities abilities_of(const AttnKernel& kernel) {
  AttnInfo info{.struct_size = sizeof(AttnInfo)};
  kernel.describe(kernel.self, &info);
  Abilities abilities{.summary = info.summary != nullptr ? info.summary : "",
                      .devices = info.devices,
                      .dtypes = info.dtypes,
                      .features = info.features,
                      .needs = info.needs,
                      .alignment = info.alignment,
                      .length_multiple = info.length_multiple,
                      .head_dim_multiple = info.head_dim_multiple,
                      .max_head_dim = info.max_head_dim,
                      .backward = kernel.backward != nullptr,
                      .limits = {.list_rows = info.list_rows, .list_keys = info.list_keys}};
  // A merge never sees a mask, which only leaves some of its parts empty.
  if (abilities.requires_that(ATTN_NEEDS_MERGE))
    abilities.features |= ATTN_CAUSAL | ATTN_WINDOW | ATTN_BOTTOM_RIGHT;
  for (const char* const* variant = info.variants; variant != nullptr && *variant != nullptr; ++variant) {
    abilities.variants.emplace_back(*variant);
  }
  return abilities;
}

std::string requirement_names() {
  std::string names = "contiguous, unit-stride, align=N, multiple=N, same-length, same-heads, same-dims";
  for (const Rule& rule : kRules) names += fmt::format(", {}", rule.name);
  for (const Ceiling& ceiling : kCeilings) names += fmt::format(", {}=N", ceiling.name);
  return names;
}

void add_requirement(Abilities& abilities, const std::string& item) {
  const auto number = [&](int64_t most = 4096) {
    int64_t value = 0;
    const auto [end, error] = std::from_chars(&item[item.find('=') + 1], item.data() + item.size(), value);
    if (error != std::errc{} || *end != '\0' || value < 1 || value > most) {
      throw InputError(fmt::format("'{}' needs a whole number from 1 to {}", item, most));
    }
    return value;
  };
  for (const Rule& rule : kRules) {
    if (item == rule.name) return void(abilities.limits.*rule.stated = true);
  }
  for (const Ceiling& ceiling : kCeilings) {
    if (item.starts_with(fmt::format("{}=", ceiling.name)))
      return void(abilities.limits.*ceiling.limit = number(INT32_MAX));
  }
  if (item == "contiguous") {
    abilities.needs |= ATTN_NEEDS_CONTIGUOUS;
  } else if (item == "unit-stride") {
    abilities.needs |= ATTN_NEEDS_UNIT_COLUMN_STRIDE;
  } else if (item == "same-length") {
    abilities.needs |= ATTN_NEEDS_SAME_LENGTH;
  } else if (item == "same-heads") {
    abilities.features &= ~uint64_t{ATTN_GROUPED_HEADS};
  } else if (item == "same-dims") {
    abilities.features &= ~uint64_t{ATTN_V_DIM};
  } else if (item.starts_with("align=")) {
    abilities.alignment = std::max(abilities.alignment, number());
    if ((number() & (number() - 1)) != 0) throw InputError(fmt::format("'{}' needs a power of two", item));
  } else if (item.starts_with("multiple=")) {
    abilities.length_multiple = std::lcm(std::max<int64_t>(abilities.length_multiple, 1), number());
  } else {
    throw InputError(fmt::format("'{}' is none of {}", item, requirement_names()));
  }
}

void share_heads_within(const Limits& limits, Problem& problem) {
  if (limits.kv_heads > 0 && problem.kv_heads > limits.kv_heads)
    problem.kv_heads = std::gcd(problem.heads, limits.kv_heads);
}

void keep_within(const Abilities& abilities, Problem& problem) {
  const Limits& limits = abilities.limits;
  share_heads_within(limits, problem);
  if (abilities.requires_that(ATTN_NEEDS_LATENT)) problem.latent = problem.v_dim;
  const auto cut = [](int64_t& size, int64_t most) { size = most > 0 ? std::min(size, most) : size; };
  cut(problem.batch, limits.batch);
  cut(problem.q_len, limits.queries);
  cut(problem.kv_len, limits.keys);
  problem.unit_descales = limits.no_descales;
  problem.shared_descales = limits.no_descales || limits.one_descale;
  problem.shared_slopes = limits.head_slopes;
  problem.narrow_parameters = limits.same_dtype;
  problem.joint_gradient = abilities.requires_that(ATTN_NEEDS_LATENT);
  problem.list_lanes = limits.keys;
  if (limits.list_rows > 0) problem.list_rows = limits.list_rows;
  if (limits.list_keys > 0) problem.list_keys = limits.list_keys;
  for (const Option* option : kOptions) {
    if (abilities.requires_that(option->need) && !option->is_on(problem)) option->usual(problem);
  }
}

uint64_t features_of(const Problem& problem) {
  uint64_t features = 0;
  for (const Option* option : kOptions) features |= option->needs_feature(problem) ? option->feature : 0;
  for (const ShapeFeature& shape : kShapeFeatures) features |= shape.is_needed(problem) ? shape.feature : 0;
  return features;
}

std::vector<std::string> feature_names(uint64_t features) {
  std::vector<std::string> names;
  for (const Option* option : kOptions) {
    if ((features & option->feature) != 0) names.emplace_back(option->noun);
  }
  for (const ShapeFeature& shape : kShapeFeatures) {
    if ((features & shape.feature) != 0) names.emplace_back(shape.noun);
  }
  return names;
}

Reason broken_limit(const Abilities& abilities, const Trial& trial) {
  if (Reason reason = broken_by_calling(abilities, trial)) return reason;
  if (Reason reason = broken_by_options(abilities, trial.problem())) return reason;
  if (Reason reason = broken_by_sizes(abilities, trial.problem())) return reason;
  if (Reason reason = broken_by_requirement(abilities.limits, trial)) return reason;
  if (Reason reason = broken_by_coding(abilities, trial)) return reason;
  if (Reason reason = broken_by_appending(trial)) return reason;
  if (Reason reason = broken_by_forms(abilities, trial.problem())) return reason;
  const Trial contiguous{.subject = {trial.problem()}, .natural_order = abilities.natural_order()};
  for (const Role role : kStrided) {
    if (!has_own_memory(trial.problem(), role)) continue;
    if (Reason reason = broken_by_placement(abilities, trial, contiguous, role)) return reason;
  }
  for (const Trial& earlier : trial.earlier) {
    if (Reason reason = broken_limit(abilities, earlier)) return reason;
  }
  return std::nullopt;
}

}  // namespace attn
