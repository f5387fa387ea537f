#pragma once

#include "triage/lab.hpp"

namespace attn {

/// The first steps with a failure that may be new: it is repeated in a fresh process, and isolated. They need
/// nothing of the casebook, so any worker may take them, also ahead of the failure's turn.
class Study {
 public:
  /// `may_be_history`: it looks like a known dependence on earlier calls.
  Study(Lab lab, Failure sighting, bool may_be_history);

  void run(Runner& runner);
  /// Whether the other would come to the same.
  bool stands_for(const Study& other) const;
  /// For a failure that did not repeat. `flaky` is a known race or dependence on history, which it then
  /// becomes. Otherwise it may need some of the calls in `history`.
  void explain(Runner& runner, std::vector<Trial> history, const Failure* flaky);

  const Lab& lab() const { return lab_; }
  bool may_be_history() const { return may_be_history_; }
  const Failure& failure() const { return failure_; }
  /// As it was before it was isolated, if it came so far.
  const std::optional<Failure>& confirmed() const { return confirmed_; }

 private:
  void isolate_soundly();

  Lab lab_;
  Failure sighting_;
  std::vector<Cause> shortcuts_;  ///< As they were known at the start.
  bool may_be_history_;
  Failure failure_;
  std::optional<Observation> quiet_rerun_;
  std::optional<Failure> confirmed_;
};

}  // namespace attn
