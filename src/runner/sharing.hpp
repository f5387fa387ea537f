#pragma once

#include <sys/types.h>

#include <condition_variable>
#include <mutex>
#include <optional>
#include <set>

#include "core/stopwatch.hpp"

namespace attn {

/// How the workers of one pool share their device. Any thread may use it.
class Sharing {
 public:
  void enter(pid_t worker);
  /// Before the worker is killed, so that its number is never used once it is another process's.
  void leave(pid_t worker);
  std::set<pid_t> workers() const;

  /// While it lives, all other workers are stopped. That takes no waiting for their compilers.
  class Alone {
   public:
    Alone(Sharing& sharing, pid_t worker);
    Alone(const Alone&) = delete;
    Alone& operator=(const Alone&) = delete;
    ~Alone();

   private:
    Sharing& sharing_;
  };
  /// All the time for which workers have been stopped.
  double stopped_seconds() const;

  /// A fault beside other contexts' work can stall a GPU's driver or bring it down, so a call that may fault
  /// runs `Alone`. One that compiles lets the others go on, and this keeps such calls to a few.
  class Hazard {
   public:
    explicit Hazard(Sharing& sharing);
    Hazard(const Hazard&) = delete;
    Hazard& operator=(const Hazard&) = delete;
    ~Hazard();

   private:
    Sharing& sharing_;
  };
  /// A call is `provoking` if it has an unusual layout, size or guard.
  void note_fault(bool provoking);
  bool may_fault(bool provoking) const;

 private:
  /// Throws Interrupted.
  template <class Ready>
  void wait_until(std::unique_lock<std::mutex>& lock, const Ready& ready);
  void signal_others(int signal) const;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::set<pid_t> workers_;
  std::optional<pid_t> alone_;
  Stopwatch since_alone_;
  double stopped_seconds_ = 0;
  int hazards_ = 0;
  bool faults_when_provoked_ = false;
  std::optional<Stopwatch> since_unprovoked_fault_;
};

}  // namespace attn
