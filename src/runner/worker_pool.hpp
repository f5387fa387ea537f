#pragma once

#include <deque>

#include "runner/channel.hpp"
#include "runner/messages.hpp"
#include "runner/output_relay.hpp"
#include "runner/process.hpp"

namespace attn {

/// The word after the program's name that makes it a host of workers.
inline constexpr const char* kHostCommand = "host-workers";

struct Worker {
  pid_t id = -1;
  Channel channel;
};

/// Supplies workers that have loaded the kernel, and disposes of them.
class WorkerPool {
 public:
  WorkerPool(KernelOptions options, const std::string& python);
  WorkerPool(const WorkerPool&) = delete;
  WorkerPool& operator=(const WorkerPool&) = delete;
  ~WorkerPool();

  /// Throws InputError or Inconclusive if the kernel cannot be loaded.
  Worker take(Loaded& loaded);
  /// For the workers that are taken from now on.
  void set_axes(const std::string& axes);
  void discard(const Worker& worker) const;
  Ending reap(const Worker& worker) const;
  /// Waits until the discarded workers have given back their memory.
  void settle() const;

 private:
  Worker start() const;
  int ask(Message kind, const std::string& body = {}, const Channel* enclosed = nullptr) const;

  KernelOptions options_;
  OutputRelay relay_;
  Channel control_;
  std::optional<Process> host_;
  std::deque<Worker> spares_;  ///< Loading the kernel meanwhile.
  int64_t taken_ = 0;
};

}  // namespace attn
