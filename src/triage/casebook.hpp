#pragma once

#include <functional>
#include <list>

#include "triage/briefing.hpp"
#include "triage/study.hpp"

namespace attn {

/// The faults that a run has met. It tells each new failure from them, and studies those that are new.
class Casebook {
 public:
  struct Entry {
    Failure failure;
    int64_t number = 0;  ///< Of the first case or seed that showed it.
    int64_t occurrences = 1;
    bool is_repeat = false;  ///< Another way to an earlier entry's fault, which `fold` will drop.
    bool is_studied = true;  ///< Otherwise it only seems to need nothing, and explains no other.
  };

  explicit Casebook(Lab& lab) : lab_(lab) {}

  /// Runs a trial. A timeout counts as a hang only once it is confirmed, and an exception in a dtype that the
  /// kernel never takes is a refusal. What was seen `ahead` stands if the trial would be judged just so now.
  Observation examine(Trial& trial, const Examined* ahead = nullptr);
  /// For the trial that has just run. Returns its entry if the fault is new. An interrupt leaves the failure
  /// entered as it is. `run` may put a study that has been made already in the place of running one.
  Entry* consider(const Trial& trial, const Observation& observation, int64_t number,
                  const std::function<void(Study&)>& run = {});
  /// The study that a failure will need when its turn comes, unless a known fault may explain it, or one
  /// that was `isolated` ahead of its own turn.
  std::optional<Study> foresee(const Examined& ahead, std::span<const Failure> isolated) const;
  Briefing briefing() const;

  /// Drops the failures that a shortcut or another failure, found since, explains.
  void fold();
  /// A job for each failure that is not settled, in their order, which shrinks it for up to `seconds`. They
  /// may run side by side.
  std::vector<std::function<void(Runner&)>> shrinkers(double seconds);

  std::list<Entry>& entries() { return entries_; }
  const std::list<Entry>& entries() const { return entries_; }

 private:
  double effort() const;
  bool is_another_dtype(const Trial& trial, const Observation& observation);
  Entry* attribute(Failure& sighting);
  Entry* forward_fault_behind(const Failure& sighting);
  Entry* stale_read_behind(const Failure& sighting);
  bool explains(Failure& known, Failure& sighting);
  bool stands_out(const Failure& known, const Failure& sighting);
  bool follows_from_forward(const Failure& known, const Failure& sighting);
  bool may_be_history(const Failure& sighting) const;
  Study study_of(Failure sighting) const;
  Failure finish(Study& study, std::vector<Trial> history);
  bool is_excused(Failure& failure);
  Entry* add(Entry entry);

  Lab& lab_;
  std::list<Entry> entries_;
  std::optional<std::vector<Trial>> history_elsewhere_;  ///< Of the last trial, if another worker ran it.
  uint32_t taken_dtypes_ = 0;
};

}  // namespace attn
