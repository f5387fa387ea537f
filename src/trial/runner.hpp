#pragma once

#include "trial/abilities.hpp"
#include "trial/observation.hpp"

namespace attn {

/// How long a pass may take before it counts as hanging.
enum class Patience {
  usual,
  brief,     ///< While a known hang is studied.
  generous,  ///< To tell a hang from a slow kernel or machine.
};

/// A loaded kernel, as probes, search and triage see it.
class Runner {
 public:
  virtual ~Runner() = default;

  /// A fault, a hang or an exit of the kernel is the trial's finding. Throws InputError for unreadable
  /// inputs, and Inconclusive when the run is interrupted.
  virtual Observation run(const Trial& trial) = 0;
  /// The next trial gets a process that has made no call.
  virtual void restart() = 0;
  /// The latest calls that the last trial's process had made before it, oldest first.
  virtual std::vector<Trial> history() const = 0;
  virtual void set_patience(Patience patience) = 0;

  /// Trials outside them are skipped. A caller may narrow them, or declare built-in features.
  virtual Abilities& abilities() = 0;
  virtual bool on_gpu() const = 0;
  virtual int64_t free_memory() const = 0;
  /// All that the kernel has spent compiling.
  virtual double compile_seconds() const = 0;
};

}  // namespace attn
