#pragma once

#include <condition_variable>
#include <future>
#include <list>
#include <thread>

#include "runner/supervisor.hpp"

namespace attn {

/// Threads with a worker each, which take jobs off the leading supervisor's hands.
class Crew {
  struct Job;

 public:
  /// It may be broken off, and begun anew.
  using Work = std::function<void(Runner&)>;
  /// A job that is dropped with its ticket is not started.
  using Ticket = std::shared_ptr<Job>;

  /// With no helpers, the leader does each job when it is asked for.
  Crew(Supervisor& leader, int64_t helpers);
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;
  ~Crew();

  int64_t size() const;
  /// The work gets a runner with the leader's abilities and patience, as they are now. Urgent work goes
  /// first.
  Ticket submit(Work work, bool is_urgent = false);
  /// Whether a helper has done the job. Waits for one that is at it, for up to `seconds`. Otherwise the job
  /// is the caller's to do. Throws Interrupted.
  bool collect(const Ticket& ticket, double seconds = std::numeric_limits<double>::infinity());
  bool is_done(const Ticket& ticket) const;
  bool is_in_hand(const Ticket& ticket) const;
  /// Does them all, and rethrows the first failure. `starting` hears of each that is waited for.
  void run_all(const std::vector<Work>& works, const std::function<void(size_t)>& starting);
  /// Gives up the jobs in hand and those that wait.
  void recall();

 private:
  struct Helper {
    std::atomic<bool> recalled = false;
    bool is_busy = false;
    std::thread thread;
  };
  void serve(Helper& helper, std::unique_ptr<Supervisor> own);
  /// The jobs in hand go back to the queue, and none starts until the leader next asks for one.
  void hold();

  Supervisor& leader_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::weak_ptr<Job>> queue_;
  int64_t size_;
  bool is_held_ = false;
  bool is_ending_ = false;
  std::list<Helper> helpers_;
};

/// The number of workers that suits the kernel and the machine.
int64_t default_jobs(const Supervisor& leader);

}  // namespace attn
