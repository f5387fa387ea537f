#include "commands/conventions.hpp"

#include <fmt/format.h>

#include "core/text.hpp"
#include "plugin/loader.hpp"
#include "probes/probe.hpp"

namespace attn {
namespace {

constexpr uint64_t kAlignments = ATTN_TOP_LEFT | ATTN_BOTTOM_RIGHT;

/// Nothing, if the kernel takes no call in which the two differ.
std::optional<Align> find_alignment(Supervisor& supervisor, const Problem& like) {
  const Abilities& abilities = supervisor.abilities();
  Trial trial = cut_down({.subject = {like}, .natural_order = abilities.natural_order()}, 512, abilities);
  Problem& problem = trial.problem();
  problem.backward = false;
  if (!problem.alignment_matters()) return std::nullopt;
  std::array<double, 2> excess{};
  for (const Align align : {Align::bottom_right, Align::top_left}) {
    problem.align = align;
    const Observation observation = supervisor.run(trial);
    if (observation.outcome != Outcome::called || observation.fatal) return std::nullopt;
    if (observation.passed()) return align;
    // A kernel with some other fault is still far closer to one of the two.
    for (const Figures& figures : observation.figures)
      excess[static_cast<int>(align)] += figures.tensor == "out" ? figures.typical : 0;
  }
  return excess[static_cast<int>(Align::top_left)] < excess[static_cast<int>(Align::bottom_right)]
             ? Align::top_left
             : Align::bottom_right;
}

}  // namespace

void declare_built_in(Session& session, const Problem& problem) {
  const std::string& kernel = session.filing.request.kernel;
  Abilities& abilities = session.supervisor.abilities();
  abilities.built_in = 0;
  if (!needs_python(kernel) || kernel.starts_with("torch:")) return;
  abilities.built_in = features_of(problem) & ~abilities.features &
                       (ATTN_CAUSAL | ATTN_WINDOW | ATTN_SCALE | ATTN_SOFTCAP | ATTN_DROPOUT);
  if (abilities.built_in == 0) return;
  session.report.assume(
      fmt::format("the function has no parameter for {}, and is taken to have that built in",
                  listed(feature_names(abilities.built_in))));
}

void follow_conventions(Session& session, const ProblemFlags& stated, Problem& problem) {
  Abilities& abilities = session.supervisor.abilities();
  problem.lse_base_2 = stated.lse_base_2.value_or(abilities.has(ATTN_LSE_BASE_2));
  if (stated.align) {
    problem.align = *stated.align;
    return;
  }
  if (!abilities.has(kAlignments)) {
    const std::optional<Align> found = find_alignment(session.supervisor, problem);
    if (!found) return;
    abilities.features |= found == Align::top_left ? ATTN_TOP_LEFT : ATTN_BOTTOM_RIGHT;
    session.report.assume(
        fmt::format("the kernel was seen to align the diagonal {}, and is held to that; --align states it",
                    found == Align::top_left ? "top-left" : "bottom-right"));
  }
  if ((abilities.features & kAlignments) != kAlignments) {
    problem.align = abilities.has(ATTN_TOP_LEFT) ? Align::top_left : Align::bottom_right;
  }
}

void describe_kernel(Session& session) {
  const Loaded& loaded = session.supervisor.loaded();
  session.report.environment["device"] = loaded.device_description;
  session.report.environment["kernel"] = session.filing.request.kernel;
  session.report.environment["call"] = loaded.abilities.summary;
  session.report.environment.insert(loaded.versions.begin(), loaded.versions.end());
  if (needs_python(session.filing.request.kernel))
    session.report.results.push_back({"call", loaded.abilities.summary});
  for (const auto& [name, value] : session.report.environment)
    session.filing.request.environment[name] = value;
}

}  // namespace attn
