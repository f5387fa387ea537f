#include "commands/check.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "core/text.hpp"
#include "explore/conventions.hpp"
#include "explore/questions.hpp"
#include "probes/packing.hpp"

namespace attn {
namespace {

/// Strides under which two elements of a result would be one.
bool overlaps_itself(const Dims& size, const Dims& stride) {
  std::array axes{0, 1, 2, 3};
  std::ranges::sort(axes, {}, [&](int axis) { return stride[axis]; });
  int64_t reach = 0;
  for (const int axis : axes) {
    if (size[axis] > 1 && stride[axis] <= reach) return true;
    reach += (size[axis] - 1) * stride[axis];
  }
  return false;
}

void place_as_saved(Trial& trial, const SavedCase& saved, Session& session) {
  const Problem& problem = trial.problem();
  const Trial contiguous = trial;
  for (const Role role : kStrided) {
    const TensorView& view = saved.tensors[role];
    const Origin& origin = saved.origins[role];
    if (!view || !problem.uses(role) || (is_output(role) && overlaps_itself(view.size, origin.stride)))
      continue;
    if (origin.stride == site_of(contiguous, role).stride && origin.offset == 0) continue;
    trial.placements[role] = {
        .offset = origin.offset, .stride = origin.stride, .storage = is_input(role) ? origin.storage : -1};
  }
  if (trial == contiguous || broken_limit(session.supervisor.abilities(), contiguous)) return;
  if (const auto limit = broken_limit(session.supervisor.abilities(), trial)) {
    session.report.assume(
        fmt::format("the kernel gets contiguous copies of the saved tensors, since {}", *limit));
    trial = contiguous;
  }
}

void run_probes(Session& session, Investigator& investigator, const Trial& given, const ProbeChoice& choice) {
  Supervisor& supervisor = session.supervisor;
  const std::vector<Probe>& probes = all_probes();
  const auto is_chosen = [&](const Probe& probe) { return choice.includes(probe.name, probe.in_check); };
  if (std::none_of(probes.begin() + 1, probes.end(), is_chosen)) return;
  Trial base = given;
  const bool costly = work_of(given.problem()) > (supervisor.on_gpu() ? 2e10 : 2e8);
  if (costly) base = cut_down(given, supervisor.on_gpu() ? 4096 : 512, supervisor.abilities());
  if (base != given)
    session.report.assume("the probes run on a part of the case: " + describe(base.problem()));
  for (size_t i = 1; i < probes.size(); ++i) {
    const Probe& probe = probes[i];
    if (!is_chosen(probe)) continue;
    session.progress(static_cast<double>(i) / static_cast<double>(probes.size()), probe.name);
    const Scope scope{.abilities = supervisor.abilities(),
                      .least_head_dim = std::min(given.problem().head_dim, given.problem().v_dim),
                      .gpu = supervisor.on_gpu(),
                      .free_memory = supervisor.free_memory(),
                      .requested = choice.is_requested(probe.name),
                      .turn = 1};
    Random random(mix(given.subject.recipe.seed, i));
    base.probe = probe.name;
    for (const Trial& trial : probe.derive(base, scope, random)) {
      if (broken_limit(supervisor.abilities(), trial)) continue;
      pose_questions(trial, session.report.coverage);
      investigator.run(trial, 0, supervisor.on_gpu());
    }
  }
  // Packing triples the offsets, so it can overflow at the full size alone.
  Trial packed = given;
  packed.probe = "layout";
  packed.placements = {};
  for (const Role role : {Role::q, Role::k, Role::v}) packed.placements[role].packed = true;
  if (base.problem() != given.problem() && given.problem().kv_dtype.empty() &&
      has_trait(packed, Trait::large_tensor, {}) && choice.includes("layout", true))
    investigator.run(packed);
}

}  // namespace

Trial trial_for_saved(Session& session, const SavedCase& saved, const Source& source) {
  const ProblemFlags& flags = source.options.flags;
  Trial trial = saved.trial.empty() ? Trial{.subject = {saved.problem}} : trial_from_json_text(saved.trial);
  flags.apply_to(trial.problem());
  if (trial.reruns.delays && !session.supervisor.on_gpu()) trial.reruns = {};
  if (!saved.recipe_only) trial.subject.source = source;
  const Abilities& abilities = session.supervisor.abilities();
  if (saved.trial.empty() || abilities.requires_that(ATTN_NEEDS_CONTIGUOUS))
    trial.natural_order = abilities.natural_order();
  if (trial.problem().backward && !saved.tensors[Role::dout] && !saved.recipe_only)
    session.report.assume("the files hold no dout, so the kernel gets one of normal values");
  for (const Option* option : kOptions) {
    // A kernel without such a gradient can still be run on the rest.
    if (option->tensor && is_parameter_gradient(*option->tensor) && !abilities.has(option->feature))
      option->turn_off(trial.problem());
  }
  // Lists in a file are read as pages.
  if (abilities.requires_that(ATTN_NEEDS_SLOT_LISTS)) trial.problem().slot_lists = true;
  trial.problem().joint_gradient = abilities.requires_that(ATTN_NEEDS_LATENT);
  declare_built_in(session.supervisor, trial.problem(), session.report);
  if (!saved.trial.empty()) return trial;

  ProblemFlags stated = flags;
  if (saved.align_stated) stated.settings.push_back({&kAlign, saved.problem});
  follow_conventions(session.supervisor, stated, trial.problem(), session.report);
  place_as_saved(trial, saved, session);
  return trial;
}

Trial trial_for_flags(Session& session, const Pins& pins, uint64_t seed) {
  const Abilities& abilities = session.supervisor.abilities();
  Problem problem{
      abilities.takes(DType::bf16) ? DType::bf16 : (abilities.takes(DType::f16) ? DType::f16 : DType::f32),
      2,
      4,
      4,
      256,
      256};
  keep_within(abilities, problem);
  pins.apply_to(problem, 0);
  problem.dropout_seed = mix(seed) >> 2;
  validate(problem);
  const bool paged = abilities.requires_that(ATTN_NEEDS_PAGED);
  const bool varlen = abilities.requires_that(ATTN_NEEDS_VARLEN);
  Random random(seed);
  const int64_t usual_page = abilities.limits.page > 0 ? abilities.limits.page : 256;
  const int64_t page_size = pins.page_sizes.empty() ? usual_page : pins.page_sizes[0];
  if (paged || varlen)
    pack(problem, {.queries = varlen, .keys = varlen && !paged, .page_size = paged ? page_size : 0},
         abilities, random);
  declare_built_in(session.supervisor, problem, session.report);
  follow_conventions(session.supervisor, pins.flags(), problem, session.report);
  session.report.assume("the inputs are generated: " + describe(problem));
  return {.subject = {problem, {.seed = seed}}, .natural_order = abilities.natural_order()};
}

Observation check(Session& session, const Trial& trial, const ProbeChoice& probes, bool replays) {
  Investigator investigator(session, false);
  Observation own;
  Report& report = session.report;
  const auto work = [&] {
    // The gradients of saved tensors are wanted only as far as the kernel has any.
    const bool insists =
        !trial.subject.source || trial.subject.source->options.flags.find(kBackward) != nullptr;
    require_pass(Pass::forward, report.coverage);
    if (trial.problem().backward && insists) require_pass(Pass::backward, report.coverage);
    pose_questions(trial, report.coverage);
    own = investigator.run(trial);
    if (own.outcome == Outcome::refused || own.outcome == Outcome::skipped)
      report.doubt((trial.reruns.delays ? "" : "the kernel does not take the case: ") + own.reason);
    if (own.backward_refused && !insists) report.assume("only the forward pass is run: " + own.reason);
    if (own.outcome != Outcome::called || (own.failed() && investigator.has_failed())) return;
    probes.require(report.coverage);
    if (session.filing.on_pass && !own.finding) investigator.dump(trial);
    Trial base = trial;
    base.problem().backward = trial.problem().backward && !own.backward_refused;
    if (!replays || !probes.only.empty()) run_probes(session, investigator, base, probes);
  };
  investigator.conduct(work, [] { return 0.0; });
  return own;
}

}  // namespace attn
