#pragma once

#include <functional>

#include "commands/triage.hpp"

namespace attn {

/// Where case files go, and how to run them again.
struct Filing {
  DumpRequest request;
  bool on_pass = false;                   ///< --dump
  std::vector<std::string> replay_words;  ///< What follows `attn-check check FILE`.
  std::string replayed;                   ///< A case file that is being replayed, which needs no copy.
};

/// What a command that runs a kernel is given.
struct Session {
  Supervisor& supervisor;
  Report& report;
  Filing filing;
  bool no_refusals = false;
  std::function<void(double fraction, const std::string& text)> progress;
};

/// Runs trials, counts them, and turns their failures into findings: one for each cause, with a case file.
class Investigator {
 public:
  /// With `simplify`, failures lose the options and sizes that they do not need, within any `head_dims`.
  Investigator(Session& session, bool simplify, std::vector<int64_t> head_dims = {})
      : session_(session), simplify_(simplify), head_dims_(std::move(head_dims)) {}

  /// Judges the trial as its probe does. `number` is that of its case or seed.
  Observation run(const Trial& trial, int64_t number = 0);
  /// For a trial that has just run, and is not counted.
  void consider(const Trial& trial, const Observation& observation, int64_t number = 0);
  /// Whether it would only lose a worker to a known fault again.
  bool is_doomed(const Trial& trial) const;
  /// The failures that `finish` will shrink.
  int64_t to_shrink() const;
  bool has_failed() const;
  int64_t hangs() const { return hangs_; }
  /// Writes the case file of the trial that has just run, and says so in the report.
  void dump(const Trial& trial);

  /// Runs `work`, then shrinks each failure for up to `seconds()`, writes the case files and fills the
  /// report. After an interrupt it files and reports what there is, unshrunk.
  void conduct(const std::function<void()>& work, const std::function<double()>& seconds);

 private:
  struct Entry {
    Failure failure;
    int64_t number = 0;
    int64_t occurrences = 1;
    std::optional<Dump> dump;
  };
  void count(const Trial& trial, const Observation& observation);
  Entry* explained_by_known(const Trial& trial, const Observation& observation);
  Entry* explained_under_poison(const Trial& trial);
  void add(Entry entry);
  void write_case(Entry& entry);
  void fold();
  void publish();

  Session& session_;
  bool simplify_;
  std::vector<int64_t> head_dims_;
  std::vector<Entry> entries_;
  int64_t hangs_ = 0;
};

/// Doubts a report in which nothing was judged.
void require_judged(Report& report);

}  // namespace attn
