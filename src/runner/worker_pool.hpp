#pragma once

#include <deque>

#include "io/process.hpp"
#include "runner/channel.hpp"
#include "runner/messages.hpp"
#include "runner/output_relay.hpp"
#include "runner/sharing.hpp"

namespace attn {

/// The word after the program's name that makes it a host of workers.
inline constexpr const char* kHostCommand = "host-workers";

struct Worker {
  pid_t id = -1;
  Channel channel;
};

/// Supplies workers that have loaded the kernel, and disposes of them. Any thread may use it.
class WorkerPool {
 public:
  WorkerPool(KernelOptions options, const std::string& python);
  WorkerPool(const WorkerPool&) = delete;
  WorkerPool& operator=(const WorkerPool&) = delete;
  ~WorkerPool();

  /// Throws InputError or Inconclusive if the kernel cannot be loaded.
  Worker take(Loaded& loaded);
  /// One that patches the kernel's machine code, for delays. Throws Inconclusive if there can be none.
  Worker take_patching();
  /// Those of the latest worker, which has what earlier ones imported during their calls.
  std::vector<std::string> imports();
  /// For the workers that are started from now on.
  void set_axes(const std::string& axes);
  /// From now on some workers load the kernel in advance, if it runs on a GPU.
  void keep_spares();
  void discard(pid_t worker);
  /// Returns whether there were any.
  bool discard_all_but(pid_t worker);
  Ending reap(pid_t worker);
  /// Waits until the discarded workers have given back their memory.
  void settle();
  bool tries_delays() const { return !options_.no_delays; }
  Sharing& sharing() { return sharing_; }

 private:
  Worker start(const KernelOptions& options);
  Loaded await_load(const Worker& worker);
  void start_spares(size_t count);
  int ask(Message kind, const std::string& body = {}, const Channel* enclosed = nullptr);

  std::recursive_mutex mutex_;
  KernelOptions options_;
  std::string python_;
  OutputRelay relay_;
  Channel control_;
  int unanswered_ = 0;  ///< Questions to the host. An interrupt leaves some.
  std::optional<Process> host_;
  Sharing sharing_;
  std::deque<Worker> spares_;  ///< Loading the kernel meanwhile.
  std::vector<std::string> imports_;
  int64_t taken_ = 0;
};

}  // namespace attn
