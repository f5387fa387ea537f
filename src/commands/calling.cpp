#include "commands/calling.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "explore/conventions.hpp"
#include "explore/survey.hpp"

namespace attn {
namespace {

/// With the axes taken for one another, a result's error is at least as large as the result.
constexpr double kRecognisableError = 0.5;
constexpr int kMostCalls = 40;  ///< For one order of axes, in search of a case that it takes.

struct Attempt {
  Trial trial;
  Observation observation{.outcome = Outcome::skipped};

  bool is_judged() const { return !observation.figures.empty(); }
  double excess(Role role) const {
    const auto found = std::ranges::find(observation.figures, name_of(role), &Figures::tensor);
    return found == observation.figures.end() ? 0 : found->typical;
  }
  double error() const {
    const auto& finding = observation.finding;
    return finding && finding->size ? finding->size->relative : HUGE_VAL;
  }
  /// Whether the result is attention on these axes, be it right or wrong.
  bool is_recognisable() const {
    if (!observation.finding) return observation.outcome == Outcome::called;
    const Finding& finding = *observation.finding;
    if (finding.fit) return finding.fit != Cause::swapped_layout;
    return (is_judged() && excess(Role::out) <= 1) || error() < kRecognisableError;
  }
};

Attempt attempt(Runner& runner, const Pins& pins) {
  Attempt last;
  int calls = 0;
  const SurveyCall judged = [&](Trial trial) {
    if (calls == kMostCalls) return Observation{.outcome = Outcome::skipped};
    trial.judged = true;
    // A few unwritten rows must not hide the others.
    trial.poison[Area::own_memory] = trial.poison[Area::outputs] = 0;
    last = {trial, runner.run(trial)};
    calls += last.observation.outcome == Outcome::skipped ? 0 : 1;
    return last.observation;
  };
  Report unused;
  if (!find_plain_problem(runner, pins, judged, unused)) return {};
  return last;
}

/// Where none is recognisable, the first that gives a result stands, unless it is known to be swapped.
Attempt find_axes(Supervisor& supervisor, const Pins& pins) {
  const std::vector<std::string> choices = supervisor.loaded().axes;
  Attempt best = attempt(supervisor, pins);
  const std::optional<Finding> first = best.observation.finding;
  if (best.is_recognisable() || (first && first->code == Code::hang)) return best;
  const auto rank = [](const std::string& axes) { return std::min(axes.find(','), axes.size()); };
  std::string chosen = choices[0];
  for (const std::string& axes : std::span(choices).subspan(1)) {
    if (best.is_judged() && rank(axes) != rank(chosen)) continue;
    supervisor.reload(axes);
    Attempt other = attempt(supervisor, pins);
    if (other.is_recognisable()) return other;
    const bool is_swapped =
        best.observation.finding && best.observation.finding->fit == Cause::swapped_layout;
    if (!other.is_judged() || (best.is_judged() && !is_swapped)) continue;
    best = std::move(other);
    chosen = axes;
  }
  supervisor.reload(chosen);
  return best;
}

bool fits_base_2(Runner& runner, const Attempt& natural) {
  if (natural.excess(Role::lse) <= 1) return false;
  Attempt binary{natural.trial};
  binary.trial.problem().lse_base_2 = true;
  Report unused;
  declare_built_in(runner, binary.trial.problem(), unused);
  binary.observation = runner.run(binary.trial);
  return binary.is_judged() && binary.excess(Role::lse) <= 1;
}

}  // namespace

void find_way_of_calling(Session& session, const Pins& pins) {
  Supervisor& supervisor = session.supervisor;
  if (!supervisor.abilities().is_function) return;
  const std::string usual = supervisor.loaded().axes.at(0);
  const Attempt found = find_axes(supervisor, pins);
  if (const std::string& axes = supervisor.loaded().axes.at(0); axes != usual) {
    session.report.assume(fmt::format(
        "the function was seen to take the axes {}, and is held to that; --axes states them", axes));
    session.filing.replay_words.insert(session.filing.replay_words.end(), {"--axes", axes});
  }
  if (pins.settings_of(kLseBase).empty() && !found.trial.problem().lse_base_2 &&
      fits_base_2(supervisor, found)) {
    supervisor.abilities().features |= ATTN_LSE_BASE_2;
    session.report.assume(
        "the function was seen to give its LSE in base 2, and is held to that; --lse-base states it");
  }
  supervisor.abilities().built_in = 0;
}

std::optional<Pins> pins_like(const SavedCase& saved) {
  if (!saved.trial.empty()) return std::nullopt;
  const Problem& p = saved.problem;
  Pins pins{.head_dims = {p.head_dim}, .v_dims = {p.v_dim}, .dtypes = {p.dtype}};
  for (const Option* option : {&kLatent, &kKvDtype, &kComputes}) {
    if (option->is_on(p)) pins.options.push_back({option, p});
  }
  if (p.causal) pins.options.push_back({&kCausal, p});
  if (p.lse_base_2) pins.options.push_back({&kLseBase, p});
  return pins;
}

}  // namespace attn
