#pragma once

#include "runner/worker_pool.hpp"

namespace attn {

/// Runs trials in a worker process. When the kernel faults, hangs or exits, that is the trial's finding, and
/// a new worker takes the next.
class Supervisor {
 public:
  /// Without a `timeout`, each pass gets 10 s, and more for a large problem.
  Supervisor(const KernelOptions& options, const std::string& python, std::optional<double> timeout);
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;
  ~Supervisor();

  /// Trials outside them are skipped. A caller may narrow them, or declare built-in features.
  Abilities& abilities() { return abilities_; }
  const Loaded& loaded() const { return loaded_; }
  bool on_gpu() const { return loaded_.device != "cpu"; }

  /// Throws InputError for unreadable inputs, and Interrupted.
  Observation run(const Trial& trial);
  Dump dump(const Trial& trial, const DumpRequest& request);
  /// The next trial gets a process that has made no call.
  void restart();
  /// The latest calls that the last trial's worker had made before it, oldest first.
  std::vector<Trial> history() const;

  /// Shortens the timeout while a known hang is studied; std::nullopt ends that.
  void limit_timeout(std::optional<double> seconds) { timeout_limit_ = seconds; }
  double compile_seconds() const { return compile_seconds_; }

 private:
  Worker& worker();
  Observation await(const Trial& trial);
  Observation lose_worker(std::optional<Pass> pass);
  double timeout_for(const Trial& trial) const;

  WorkerPool pool_;
  std::optional<Worker> worker_;
  bool worker_used_ = false;
  Loaded loaded_;
  Abilities abilities_;
  std::optional<double> timeout_;
  std::optional<double> timeout_limit_;
  std::deque<Trial> history_;
  double compile_seconds_ = 0;
};

/// The multiply-adds of a problem's passes, roughly.
double work_of(const Problem& problem);

}  // namespace attn
