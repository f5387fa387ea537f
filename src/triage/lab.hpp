#pragma once

#include <functional>

#include "explore/pins.hpp"
#include "triage/failure.hpp"
#include "trial/runner.hpp"

namespace attn {

/// What came of changing a failure's trial.
enum class Attempt {
  holds,
  gone,     ///< The trial passes, or fails in a far milder way.
  unclear,  ///< It was not run or not taken, or it fails in another way.
};

/// How like the old symptom a new one must be.
enum class Likeness {
  strict,  ///< The same code and, if there was one, the same cause.
  loose,   ///< Any wrong or non-finite value in the same pass stands for any other.
};

/// Where triage runs its trials. It keeps them within the user's pins, and remembers what the kernel has
/// shown.
class Lab {
 public:
  /// With `simplifies`, failures lose the options and sizes that they do not need.
  Lab(Runner& runner, bool simplifies, Pins pins = {})
      : runner_(&runner), simplifies_(simplifies), pins_(std::move(pins)) {}

  /// A copy that works on another runner.
  Lab on(Runner& runner) const;
  /// Takes over what a copy has seen of the kernel.
  void learn_from(const Lab& copy);
  Runner& runner() const { return *runner_; }
  bool simplifies() const { return simplifies_; }
  const Plain& plain() const { return plain_; }
  void set_plain(const Plain& plain) { plain_ = plain; }
  /// The shortcuts that the kernel was seen to take.
  const std::vector<Cause>& shortcuts() const { return shortcuts_; }

  bool admits(const Trial& trial) const {
    return pins_.allow(trial.problem()) && !broken_limit(runner_->abilities(), trial);
  }
  /// Judges the trial as its probe does. The trial gets the known shortcuts, a stepwise one ends at the
  /// step that failed, and a delayed one gets the schedule that struck. With `seen`, another worker has run
  /// it.
  Observation examine(Trial& trial, const Observation* seen = nullptr);
  /// The same for a trial that triage has changed: in a fresh process if earlier calls could matter, and not
  /// at all outside the pins.
  Observation examine_changed(Trial& trial);
  /// Takes the changed trial for the failure's own if it fails in the same way.
  Attempt attempt(Failure& failure, Trial changed, Likeness likeness = Likeness::strict);
  /// The same, but a slight failure is gone only if it is so under several seeds.
  Attempt attempt_closely(Failure& failure, Trial changed, Likeness likeness = Likeness::strict);

  /// Runs `simplify`, whose trials may leave state in the kernel that makes the later ones fail. If the
  /// outcome does not hold in a fresh process, it starts over, and from then on a changed trial fails only if
  /// it does so in one.
  void simplify_soundly(Failure& failure, const std::function<void()>& simplify);

  /// From now on the kernel gets more time for each pass.
  void be_generous();
  /// Runs `work` with another patience.
  template <class Work>
  auto with_patience(Patience patience, const Work& work) {
    const struct Reset {
      Lab& lab;
      ~Reset() { lab.runner_->set_patience(lab.patience_); }
    } reset{*this};
    runner_->set_patience(patience);
    return work();
  }
  /// Once a kernel is known to hang, the trials that study the hang need not each wait as long.
  Patience patience_for(const Failure& failure) const;

 private:
  Runner* runner_;
  bool simplifies_;
  Pins pins_;
  Plain plain_;
  Patience patience_ = Patience::usual;
  bool is_stateful_ = false;
  std::vector<Cause> shortcuts_;
};

}  // namespace attn
