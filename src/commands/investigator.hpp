#pragma once

#include "commands/foresight.hpp"
#include "commands/scripts.hpp"
#include "commands/session.hpp"
#include "runner/crew.hpp"
#include "triage/casebook.hpp"

namespace attn {

/// Runs trials, counts them, and turns their failures into findings: one for each fault, with a case file.
class Investigator {
 public:
  /// With `simplifies`, failures lose the options and sizes that they do not need, within the pins.
  Investigator(Session& session, bool simplifies, const Pins& pins = {}, int64_t helpers = 0)
      : session_(session),
        lab_(session.supervisor, simplifies, pins),
        casebook_(lab_),
        crew_(session.supervisor, helpers) {}

  Lab& lab() { return lab_; }
  Crew& crew() { return crew_; }
  Foresight& foresight() { return foresight_; }
  /// As of the last finding. Any thread may ask.
  std::shared_ptr<const Briefing> briefing() const;
  /// Judges the trial as its probe does, and neither counts it nor looks into a failure.
  Observation examine(Trial& trial, const Examined* ahead = nullptr) {
    return casebook_.examine(trial, ahead);
  }
  /// These two are for a trial that has just been examined. `number` is that of its case or seed.
  void count(const Trial& trial, const Observation& observation);
  void consider(const Trial& trial, const Observation& observation, int64_t number = 0);
  /// All three. A trial that would only meet a known hang, or with `spares_workers` a known device fault,
  /// again is not run: that failure answers it. Nor are delays, once a race is known.
  Observation run(Trial trial, int64_t number = 0, bool spares_workers = false,
                  const Examined* ahead = nullptr);

  /// The failures that `conduct` will shrink.
  int64_t to_shrink() const;
  /// These two pass over what the baseline accepts.
  bool has_failed() const { return failed_; }
  int64_t hangs() const { return hangs_; }
  bool is_accepted(const Observation& observation) const;
  /// Writes the case file of the trial that has just run, and says so in the report.
  void dump(const Trial& trial);

  /// Runs `work`, then shrinks each failure for up to `seconds()`, writes the case files and fills the
  /// report. After an interrupt it files and reports what there is, unshrunk.
  void conduct(const std::function<void()>& work, const std::function<double()>& seconds);

 private:
  Finding finding_of(const Failure& failure) const;
  bool fails_the_run(const Finding& finding) const;
  void refuse_no_values(const Trial& trial, const Observation& refusal);
  void look_past_forward(Trial trial, const Observation& observation, int64_t number);
  /// Looks for its place in the code.
  void pursue_race(Casebook::Entry& entry);
  bool knows_race() const;
  void write_case(const Casebook::Entry& entry);
  void publish(Rehearsal& rehearsal);

  Session& session_;
  Lab lab_;
  Casebook casebook_;
  std::map<const Casebook::Entry*, Dump> dumps_;
  bool failed_ = false;
  int64_t hangs_ = 0;
  int64_t looks_past_forward_ = 0;
  mutable std::mutex briefing_mutex_;
  std::shared_ptr<const Briefing> briefing_ = std::make_shared<Briefing>(casebook_.briefing());
  Crew crew_;  ///< So late, since its jobs use the others.
  Foresight foresight_{casebook_, crew_};
};

}  // namespace attn
