#pragma once

#include <functional>

#include "explore/plan.hpp"

namespace attn {

/// An audit's cases by number: those of its plan, and then random ones. Any thread may run any of them.
class Cases {
 public:
  /// Unless they must be `repeatable`, a shape that took long to compile gets more trials.
  Cases(Space space, ProbeChoice probes, uint64_t seed, bool repeatable);

  const std::vector<PlannedCase>& plan() const { return plan_; }
  bool exists(int64_t number) const { return number < std::ssize(plan_) || !schedule_.empty(); }

  struct Hands {
    Runner& runner;
    std::function<Outcome(const Trial&)> run;  ///< On that runner.
    std::function<bool()> goes_on;             ///< Asked before each further trial.
  };
  void run(int64_t number, const Hands& hands) const;

 private:
  struct Draw;
  enum class Progress { no_trial, case_refused, tried };
  void run_random(const Probe& probe, Draw& draw) const;
  Progress run_probe(const Probe& probe, Trial base, Draw& draw, bool keeps_shape = false) const;

  Space space_;
  ProbeChoice probes_;
  uint64_t seed_;
  bool repeatable_;
  std::vector<PlannedCase> plan_;
  std::vector<const Probe*> schedule_;
};

}  // namespace attn
