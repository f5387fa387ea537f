#pragma once

#include <atomic>

#include "core/error.hpp"

namespace attn {

/// Ctrl-C or SIGTERM. What was found so far still stands.
struct Interrupted : Inconclusive {
  Interrupted() : Inconclusive("interrupted before the end") {}
};

/// From now on the first such signal makes every wait for a worker throw. A second one ends the process.
void catch_interrupts();
/// From now on this thread's waits also throw while the flag is set.
void interrupt_this_thread_by(const std::atomic<bool>& flag);
bool is_interrupted();
void throw_if_interrupted();

/// While it lives, this thread's waits go on for a moment after the first signal, so that what was found can
/// be saved.
struct WindUp {
  WindUp();
  WindUp(const WindUp&) = delete;
  WindUp& operator=(const WindUp&) = delete;
  ~WindUp();
};

}  // namespace attn
