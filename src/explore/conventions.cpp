#include "explore/conventions.hpp"

#include <fmt/format.h>

#include "core/text.hpp"
#include "probes/probe.hpp"

namespace attn {
namespace {

constexpr uint64_t kAlignments = ATTN_TOP_LEFT | ATTN_BOTTOM_RIGHT;

struct Alignment {
  Align nearer;
  bool fits;
};

/// A fault may spare another dtype or a smaller case, which then shows the convention.
std::vector<Trial> telling_trials(const Problem& like, const Abilities& abilities) {
  Trial first = cut_down({.subject = {like}, .natural_order = abilities.natural_order()}, 512, abilities);
  first.problem().backward = false;
  Variations variations(first);
  variations.add();
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    if (dtype != like.dtype && !like.bias) variations.add().problem().dtype = dtype;
  }
  if (!like.ragged()) {
    Problem& tiny = variations.add().problem();
    tiny.batch = tiny.heads = tiny.kv_heads = 1;
    tiny.q_len = length_from(2, abilities);
    tiny.kv_len = 4 * tiny.q_len;
  }
  return std::move(variations).in_order();
}

/// Nothing, if the kernel takes no call in which the two differ.
std::optional<Alignment> find_alignment(Runner& runner, const Problem& like) {
  if (!like.alignment_matters()) return std::nullopt;
  std::optional<Alignment> found;
  for (Trial& trial : telling_trials(like, runner.abilities())) {
    std::array<double, 2> excess{};
    for (const Align align : {Align::bottom_right, Align::top_left}) {
      trial.problem().align = align;
      const Observation observation = runner.run(trial);
      if (observation.outcome != Outcome::called || observation.figures.empty()) break;
      if (observation.passed() && !observation.blunt) return Alignment{align, true};
      excess[static_cast<int>(align)] = observation.figures[0].typical;
    }
    if (found) continue;
    if (excess[0] == 0) return std::nullopt;
    found = {excess[static_cast<int>(Align::top_left)] < excess[static_cast<int>(Align::bottom_right)]
                 ? Align::top_left
                 : Align::bottom_right};
  }
  return found;
}

bool takes_other_v_dim(Runner& runner, Trial trial) {
  Problem& p = trial.problem();
  for (const auto& [head_dim, v_dim] : {std::array{p.head_dim, p.head_dim / 2}, {192, 128}}) {
    p.head_dim = head_dim;
    p.v_dim = std::max<int64_t>(v_dim, 1);
    const Observation observation = runner.run(trial);
    if (observation.outcome != Outcome::refused) return observation.passed();
  }
  return false;
}

/// A function with a factor for Q too may look at the others only when Q is in fp8.
bool ignores_cache_factors(Runner& runner, Trial trial) {
  kKvDtype.usual(trial.problem());
  const Observation observation = runner.run(trial);
  return observation.finding &&
         (observation.finding->fit == Cause::descale_ignored || observation.figures.empty());
}

/// Whether it is right with one ALiBi slope for each head, and not with each batch entry's own.
bool takes_only_head_slopes(Runner& runner, Trial trial) {
  kAlibi.usual(trial.problem());
  if (runner.run(trial).passed()) return false;
  trial.problem().shared_slopes = true;
  return runner.run(trial).passed();
}

/// Whether it treats the mask as one of the other kind, or cannot work with it.
bool mistakes_kind(Runner& runner, Trial trial, const Option& kind) {
  kind.usual(trial.problem());
  trial.subject.recipe.mask = &kind == &kBooleanMask ? MaskPattern::random : MaskPattern::none;
  const Observation observation = runner.run(trial);
  if (!observation.finding) return observation.outcome != Outcome::called;
  const std::optional<Cause> cause = observation.finding->fit;
  const auto is = [&](const char* name) { return cause && cause == parse_cause(name); };
  return observation.finding->code == Code::exception ||
         (&kind == &kBooleanMask ? is("mask-added") : is("bias-ignored") || is("bias-as-mask"));
}

}  // namespace

void settle_guesses(Runner& runner, const Pins& pins, const Problem& plain, Report& report) {
  Abilities& abilities = runner.abilities();
  const Trial trial{.subject = {plain}, .natural_order = abilities.natural_order()};
  const auto is_open = [&](uint64_t feature) {
    return (abilities.guessed & abilities.features & feature) != 0;
  };
  if (is_open(ATTN_V_DIM) && pins.v_dims.empty() && plain.v_dim == plain.head_dim &&
      !takes_other_v_dim(runner, trial))
    abilities.features &= ~uint64_t{ATTN_V_DIM};
  if (is_open(ATTN_KV_DTYPE) && !plain.has_narrow_kv() && ignores_cache_factors(runner, trial))
    abilities.features &= ~uint64_t{ATTN_KV_DTYPE};
  if (is_open(ATTN_ALIBI) && !abilities.limits.head_slopes && takes_only_head_slopes(runner, trial)) {
    abilities.limits.head_slopes = true;
    report.assume("the function was seen to take one ALiBi slope for each head, whatever the batch entry");
  }
  if (!is_open(ATTN_BIAS) || !is_open(ATTN_BOOL_MASK)) return;
  const bool is_boolean = mistakes_kind(runner, trial, kBias);
  if (is_boolean == mistakes_kind(runner, trial, kBooleanMask)) return;
  abilities.features &= ~(is_boolean ? uint64_t{ATTN_BIAS | ATTN_BIAS_GRADIENT} : uint64_t{ATTN_BOOL_MASK});
  report.assume(
      fmt::format("the function was seen to take only {} masks", is_boolean ? "boolean" : "additive"));
}

void declare_built_in(Runner& runner, const Problem& problem, Report& report) {
  Abilities& abilities = runner.abilities();
  abilities.built_in = 0;
  for (const Option* option : kOptions) {
    // A plug-in declares its options, but cannot say that it has one mask or score of its own.
    const bool may_be =
        option->form() == Option::Form::function
            ? !abilities.is_ours
            : abilities.is_function && option->form() != Option::Form::none && option->make_room == nullptr;
    if (may_be && option->needs_feature(problem)) abilities.built_in |= option->feature & ~abilities.features;
  }
  if (abilities.built_in == 0) return;
  report.assume(fmt::format("the {} has no parameter for {}, and is taken to have that built in",
                            abilities.is_function ? "function" : "kernel",
                            listed(feature_names(abilities.built_in))));
}

bool follow_conventions(Runner& runner, const ProblemFlags& stated, Problem& problem, Report& report) {
  Abilities& abilities = runner.abilities();
  const Problem* base = stated.find(kLseBase);
  problem.lse_base_2 = base != nullptr ? base->lse_base_2 : abilities.has(ATTN_LSE_BASE_2);
  if (const Problem* aligned = stated.find(kAlign)) {
    problem.align = aligned->align;
    return true;
  }
  if (!abilities.has(kAlignments)) {
    const std::optional<Alignment> found = find_alignment(runner, problem);
    if (!found) return true;
    problem.align = found->nearer;
    if (!found->fits) {
      report.assume("the kernel fits neither alignment of the diagonal; --align states it");
      return false;
    }
    abilities.features |= problem.align == Align::top_left ? ATTN_TOP_LEFT : ATTN_BOTTOM_RIGHT;
    report.assume(
        fmt::format("the kernel was seen to align the diagonal {}, and is held to that; --align states it",
                    problem.align == Align::top_left ? "top-left" : "bottom-right"));
  }
  if ((abilities.features & kAlignments) != kAlignments) {
    problem.align = abilities.has(ATTN_TOP_LEFT) ? Align::top_left : Align::bottom_right;
  }
  return true;
}

}  // namespace attn
