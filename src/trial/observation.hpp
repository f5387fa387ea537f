#pragma once

#include "trial/report.hpp"
#include "trial/trial.hpp"

namespace attn {

enum class Outcome {
  called,     ///< The kernel took the call, whatever came of it.
  refused,    ///< The kernel said no.
  skipped,    ///< The call is outside the kernel's declared limits, and was not made.
  undecided,  ///< Something else stood in the way, such as full memory.
};

struct RerunCounts {
  int64_t runs = 0;            ///< With the first.
  int64_t wrong = 0;           ///< Beyond the allowance.
  PerRole<int64_t> differing;  ///< From the first run, in some bit.
  double seconds = 0;          ///< For the runs after the first, with their comparisons,
  double kernel_seconds = 0;   ///< and the kernel's part of that.
};

/// What came of one trial.
struct Observation {
  Outcome outcome = Outcome::called;
  std::string reason;  ///< For any other outcome, or for a refused backward pass.
  bool backward_refused = false;
  bool has_no_backward = false;  ///< The kernel has none at all, so it refuses nothing by that.
  bool out_of_memory = false;    ///< That is why it is undecided.
  bool blunt = false;            ///< Most of some result could not be checked.
  bool fatal = false;            ///< The worker was lost.

  std::optional<Finding> finding;
  std::string flags;                 ///< With which the result would pass.
  std::optional<int64_t> step;       ///< Of a stepwise trial: the number of edits in the call that failed.
  std::string obstacle;              ///< Why a replay or a read-out that the verdict needs could not run.
  std::vector<std::string> remarks;  ///< What the kernel's host leaves unbound or unjudged.

  std::vector<Figures> figures;
  PerRole<uint64_t> hashes;  ///< Of the results; 0 for an absent one.
  RerunCounts reruns;
  std::vector<Visited> sites;           ///< Those that reruns with delays reached.
  std::vector<SiteLocation> locations;  ///< For each of the holds.
  std::optional<Reruns> schedule;       ///< Of a search among delays: the reruns in which its race struck,
  int64_t delayed_runs = 0;             ///< and all that it made.
  double kernel_seconds = 0;
  double compile_seconds = 0;
  double timeout = 0;  ///< Of a hang: the seconds after which it was given up.

  bool failed() const { return finding && finding->is_error(); }
  bool diagnosed() const { return finding && finding->fit; }
  /// Those that bring out its race.
  std::vector<Hold> holds() const { return schedule ? schedule->delays.value().holds : std::vector<Hold>{}; }
  bool shows(Code code) const { return finding && finding->code == code; }
  /// The kernel ran, and nothing but a warning came of it.
  bool passed() const { return outcome == Outcome::called && !failed(); }
};

}  // namespace attn
