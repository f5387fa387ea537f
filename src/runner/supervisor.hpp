#pragma once

#include <functional>

#include "runner/worker_pool.hpp"
#include "trial/runner.hpp"

namespace attn {

/// Runs trials in a worker process. When the kernel faults, hangs or exits, that is the trial's finding, and
/// a new worker takes the next.
class Supervisor final : public Runner {
 public:
  /// Without a `timeout`, each pass gets 10 s, and more for a large problem.
  Supervisor(const KernelOptions& options, const std::string& python, std::optional<double> timeout);
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;
  ~Supervisor() override;
  /// One more for the same kernel and device, for another thread. Where memory is short, it throws
  /// Inconclusive.
  std::unique_ptr<Supervisor> make_helper() const;

  Observation run(const Trial& trial) override;
  void restart() override;
  std::vector<Trial> history() const override;
  void set_patience(Patience patience) override { patience_ = patience; }
  Abilities& abilities() override { return abilities_; }
  bool on_gpu() const override { return loaded_.device != "cpu"; }
  int64_t free_memory() const override { return loaded_.free_memory; }
  double compile_seconds() const override { return compile_seconds_; }

  const Loaded& loaded() const { return loaded_; }
  Patience patience() const { return patience_; }
  bool hosts_python() const { return hosts_python_; }
  WorkerPool& pool() const { return *pool_; }
  /// `hold` makes the helpers idle, so that their workers' memory can be taken.
  void on_shortage(std::function<void()> hold) { hold_helpers_ = std::move(hold); }
  /// The spare ones and the helpers' too. The helpers must be idle.
  void discard_workers();
  /// Loads a Python function anew with other axes, and forgets what was learned of it.
  void reload(const std::string& axes);
  Dump dump(const Trial& trial, const DumpRequest& request);

 private:
  /// A worker, and the calls that it has made.
  struct Seat {
    std::optional<Worker> worker;
    bool used = false;
    std::deque<Trial> history;
  };

  Supervisor() = default;
  Seat& seat() { return is_delayed_ ? patching_ : plain_; }
  Worker& worker();
  void vacate(Seat& seat);
  Observation run_delayed(const Trial& trial);
  Observation run_once(const Trial& trial, bool& lost_solitude);
  bool makes_room();
  /// Gives up `alone` if the kernel begins to compile.
  Observation await(const Trial& trial, std::optional<Sharing::Alone>& alone);
  Observation lose_worker(std::optional<Pass> pass);
  double timeout_for(const Trial& trial) const;

  std::shared_ptr<WorkerPool> pool_;
  bool is_helper_ = false;
  bool hosts_python_ = false;
  std::function<void()> hold_helpers_;
  Seat plain_;
  Seat patching_;                         ///< Patches can hide a race, so only trials with delays go there.
  bool is_delayed_ = false;               ///< The latest trial was such a one.
  std::optional<std::string> no_delays_;  ///< Why no more of them are run.
  /// An exception can leave a stream in a state, such as a broken recording, in which every later call fails.
  bool has_raised_ = false;
  Loaded loaded_;
  Abilities abilities_;
  std::optional<double> timeout_;
  Patience patience_ = Patience::usual;
  double recent_seconds_ = 0;  ///< What small calls have lately taken, at most.
  double compile_seconds_ = 0;
};

}  // namespace attn
