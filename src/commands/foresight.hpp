#pragma once

#include <deque>
#include <list>
#include <set>

#include "runner/crew.hpp"
#include "triage/casebook.hpp"

namespace attn {

/// Trials that a helper runs ahead of their turn.
struct Ahead {
  Crew::Ticket ticket;
  std::shared_ptr<std::vector<Examined>> trials = std::make_shared<std::vector<Examined>>();
};

/// Has the helpers study the failures of later cases while the leader is at an earlier one. A wrong guess
/// costs only time.
class Foresight {
 public:
  Foresight(const Casebook& casebook, Crew& crew) : casebook_(casebook), crew_(crew) {}

  /// Those that are given out and not yet taken up, in their order.
  std::deque<Ahead>& cases() { return cases_; }
  /// Runs the study, or puts a helper's in its place.
  void run(Study& study, Runner& leader);

 private:
  /// The manner, the pass and the unusual traits.
  using Looks = std::tuple<Manner, Pass, std::vector<Trait>>;
  struct Guess {
    std::shared_ptr<const Study> begun;
    std::shared_ptr<Study> done;
    Crew::Ticket ticket;
  };
  static Looks looks_of(const Study& study);
  bool is_covered(const Study& study) const;
  /// By the helpers, so far.
  std::vector<Failure> isolated() const;
  void look_ahead();

  const Casebook& casebook_;
  Crew& crew_;
  std::deque<Ahead> cases_;
  std::list<Guess> guesses_;
  std::set<Looks> studied_;  ///< By the leader or by a helper.
};

}  // namespace attn
