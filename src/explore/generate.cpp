#include "explore/generate.hpp"

#include <algorithm>

#include "attention/coding.hpp"

namespace attn {
namespace {

int64_t draw_length(Random& random) {
  const int64_t tiles = random.pick({1, 1, 1, 2, 2, 3, 4, 8});
  switch (random.between(0, 9)) {
    case 0:
    case 1:
      return 128 * tiles;
    case 2:
    case 3:
      return 128 * tiles + random.pick({-64, 64});
    case 4:
    case 5:
      return 64 * tiles + 1;
    case 6:
      return random.pick({16, 32, 64, 128}) * tiles + random.pick({-1, 0, 1});
    case 7:
      return random.pick({1, 1, 2, 3, 5, 8, 17});
    default:
      return random.between(2, 150 * tiles);
  }
}

void draw_sizes(Problem& p, const Space& space, Random& random) {
  const Abilities& abilities = space.abilities;
  p.dtype = random.pick(space.dtypes);
  if (is_scaled(p.dtype) && random.percent(50)) p.dtype = space.dtypes[0];
  if (space.head_dims.empty() || (!space.dim_pairs.empty() && random.percent(8))) {
    const auto [head_dim, v_dim] = random.pick(space.dim_pairs);
    p.head_dim = head_dim;
    p.v_dim = v_dim;
  } else {
    p.head_dim = p.v_dim = space.head_dims[random.between(
        0, random.percent(50) ? std::min<int64_t>(1, std::ssize(space.head_dims) - 1)
                              : std::ssize(space.head_dims) - 1)];
  }
  p.batch = random.pick({1, 2, 2, 3});
  p.kv_heads = random.pick({1, 2, 2, 3, 4});
  p.heads = p.kv_heads *
            (abilities.has(ATTN_GROUPED_HEADS) && random.percent(35) ? random.pick({2, 2, 3, 4, 7}) : 1);

  p.q_len = p.kv_len = length_from(draw_length(random), abilities);
  const bool uneven = !abilities.requires_that(ATTN_NEEDS_SAME_LENGTH);
  if (uneven && random.percent(45)) p.q_len = length_from(draw_length(random), abilities);
  if (space.longest_q > 0 || (space.decodes && random.percent(10))) {
    p.q_len = random.percent(50) ? 1 : random.between(1, space.longest_q > 0 ? space.longest_q : 8);
    // Long enough to be split across keys.
    if (random.percent(60))
      p.kv_len = length_from(random.between(1, 4) << random.between(8, 15), abilities) +
                 (abilities.length_multiple > 1 ? 0 : random.between(-1, 0));
  }
}

/// Tiles are powers of two, so a size with few factors of two ends in a partial one.
void move_to_edges(Problem& p, const Space& space, Random& random) {
  if (space.abilities.length_multiple <= 1 && random.percent(80)) {
    p.kv_len += p.kv_len % 16 == 0 ? 1 : 0;
    p.q_len += p.q_len % 16 == 0 ? 1 : 0;
  }
  if (space.head_dims.empty() || p.head_dim != p.v_dim || random.percent(40)) return;
  const auto twos = [](int64_t size) { return size & -size; };
  p.head_dim = p.v_dim = std::ranges::min(
      {random.pick(space.head_dims), random.pick(space.head_dims), random.pick(space.head_dims)}, {}, twos);
}

bool is_insisted_on(const Option& option, const Space& space) {
  return space.abilities.requires_that(option.need) ||
         std::ranges::any_of(space.pins.settings_of(option),
                             [&](const Setting& pinned) { return option.is_on(pinned.holder); });
}

/// A form that was only drawn gives way to what is pinned.
void settle_forms(Problem& p, const Space& space) {
  for (const Option* option : kOptions) {
    if (!option->has_room(p) && is_insisted_on(*option, space)) option->make_room(p);
  }
  for (const Option* option : kOptions) {
    if (!option->has_room(p)) option->turn_off(p);
  }
  // A user's mask function may have an edge at any key.
  if (!space.pins.settings_of(kMaskMod).empty()) {
    p.list_rows = space.abilities.limits.list_rows;
    p.list_keys = space.abilities.limits.list_keys;
  }
}

void draw_options(Problem& p, const Space& space, const Probe& probe, Random& random) {
  const Abilities& abilities = space.abilities;
  const auto on = [&](uint64_t feature, int chance) {
    const bool drawn = random.percent(chance) || (probe.wants & feature) != 0;
    return drawn && abilities.has(feature) && (probe.avoids & feature) == 0;
  };
  p.causal = space.always_causal;
  p.backward = abilities.backward && random.percent(65);
  if (abilities.has(ATTN_TOP_LEFT) && abilities.has(ATTN_BOTTOM_RIGHT))
    p.align = random.pick({Align::top_left, Align::bottom_right});
  // What is pinned comes later, and has a say in what goes with it.
  Problem pinned;
  space.pins.flags().apply_to(pinned);
  for (const Option* option : kOptions) {
    if (option->chance > 0 && on(option->feature, option->chance) && option->goes_with(p) &&
        option->goes_with(pinned))
      option->turn_on(p, random);
  }
  if ((p.bias || p.mask_mod) && !p.diagonal && !space.always_causal && random.percent(70)) p.causal = false;
}

/// A plug-in's other ways to take a call.
void draw_forms(Problem& p, const Space& space, const Probe& probe, Random& random) {
  if (!space.codings.empty() && random.percent(space.abilities.backward ? 6 : 30))
    use_coding(p, random.pick(space.codings));
  std::vector<const Option*> forms;
  for (const Option* option : kOptions) {
    if (option->make_room == nullptr || !space.abilities.has(option->feature)) continue;
    if (is_insisted_on(*option, space)) return option->turn_on(p, random);
    forms.push_back(option);
  }
  if (!forms.empty() && (probe.wants & ATTN_DROPOUT) == 0 && random.percent(10))
    random.pick(forms)->turn_on(p, random);
}

Packing draw_packing(const Space& space, const Probe& probe, Random& random) {
  const Abilities& abilities = space.abilities;
  const auto on = [&](uint64_t feature, uint64_t need, int chance) {
    const bool drawn =
        (random.percent(chance) && space.pins.shapes.empty() && (probe.avoids & feature) == 0) ||
        (probe.wants & feature) != 0;
    return abilities.requires_that(need) || (drawn && abilities.has(feature));
  };
  if (on(ATTN_PAGED, ATTN_NEEDS_PAGED, probe.at_edges ? 15 : 8) && !space.page_sizes.empty()) {
    return {.queries = space.packs_queries_for_pages && on(ATTN_VARLEN, ATTN_NEEDS_VARLEN, 30),
            .page_size = random.pick(space.page_sizes)};
  }
  if (on(ATTN_VARLEN, ATTN_NEEDS_VARLEN, probe.at_edges ? 35 : 14)) {
    // Engines pad the tokens to a fixed number. That is no ordinary call, though.
    const bool spare = probe.name != kReferenceProbe && random.percent(probe.at_edges ? 80 : 40);
    return {.queries = true,
            .keys = true,
            .used_keys = abilities.requires_that(ATTN_NEEDS_VARLEN) && on(ATTN_SEQUSED, 0, 15),
            .spare_rows = spare ? random.pick({1, 2, 70}) : 0};
  }
  return {.used_keys = on(ATTN_SEQUSED, 0, 4)};
}

/// Takes from what matters least, and keeps the tails of the lengths.
void fit_work(Problem& p, double most_work, const Abilities& abilities) {
  const int64_t tile = length_from(128, abilities);
  while (work_of(p) > most_work) {
    int64_t& longer = p.q_len > p.kv_len ? p.q_len : p.kv_len;
    if (p.batch > 2) {  // NOLINT(bugprone-branch-clone): the second entry is the last thing to go.
      --p.batch;
    } else if (p.kv_heads > 2 || (p.kv_heads == 2 && longer <= 3 * tile && p.group_size() == 1)) {
      p.heads -= p.group_size();
      --p.kv_heads;
    } else if (p.group_size() > 2) {
      p.heads = 2 * p.kv_heads;
    } else if (longer > 3 * tile) {
      const int64_t shorter = longer - std::max<int64_t>(longer / tile / 2, 1) * tile;
      if (p.q_len == p.kv_len) p.q_len = shorter;
      longer = shorter;
    } else if (p.batch > 1) {
      --p.batch;
    } else {
      return;
    }
  }
}

}  // namespace

void complete(Problem& p, const Packing& packing, const Space& space, Random& random) {
  const DType drawn = p.dtype;
  keep_within(space.abilities, p);
  space.pins.apply_to(p, random.next());
  settle_forms(p, space);
  if (is_scaled(p.dtype) && space.pins.settings_of(kKvDtype).empty()) p.kv_dtype.clear();
  if (p.bias == drawn) p.bias = p.dtype_of(Role::out);
  if (!space.pins.kv_lens.empty() && space.pins.shapes.empty() &&
      space.abilities.requires_that(ATTN_NEEDS_SAME_LENGTH))
    p.q_len = p.kv_len;
  if (packing.ragged()) p.bias.reset();
  if (packing.keys && !is_insisted_on(kAppend, space)) p.append = false;
  pack(p, packing, space.abilities, random);
  p.backward = p.backward && p.can_have_gradients();
}

Trial trial_for(const Problem& problem, const Probe& probe, const Space& space, uint64_t seed) {
  const MaskPattern mask = problem.bias == DType::boolean ? MaskPattern::random : MaskPattern::none;
  Trial trial{.subject = {problem, {.seed = seed, .mask = mask}},
              .probe = probe.name,
              .natural_order = space.abilities.natural_order(),
              .mask_reading = MaskReading::on_mismatch};
  trial.problem().dropout_seed = mix(seed) >> 2;
  return trial;
}

Trial draw_case(const Space& space, const Probe& probe, double most_work, Random& random) {
  Problem p{.align = space.plain.align, .lse_base_2 = space.plain.lse_base_2};
  keep_within(space.abilities, p);  // Some options are drawn in the form that the kernel takes.
  draw_sizes(p, space, random);
  if (probe.at_edges) move_to_edges(p, space, random);
  if (!space.pins.dtypes.empty()) p.dtype = random.pick(space.pins.dtypes);
  draw_options(p, space, probe, random);
  draw_forms(p, space, probe, random);
  const Packing packing = draw_packing(space, probe, random);
  if (packing.page_size > 0 && !packing.queries) {
    p.q_len = std::min(p.q_len,
                       random.percent(50) ? 1 : random.between(1, space.longest_q > 0 ? space.longest_q : 8));
  }
  if (packing.queries || packing.used_keys) p.batch += 1;
  fit_work(p, most_work, space.abilities);
  complete(p, packing, space, random);

  Trial trial = trial_for(p, probe, space, random.next());
  Recipe& recipe = trial.subject.recipe;
  // Some faults need two causes at once.
  if (probe.name != kReferenceProbe && random.percent(10)) {
    recipe.family = random.pick({Family::shifted_logits, Family::large_logits});
    recipe.level = recipe.family == Family::shifted_logits ? -120 : 16;
  }
  return trial;
}

}  // namespace attn
