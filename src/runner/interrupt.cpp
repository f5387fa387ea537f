#include "runner/interrupt.hpp"

#include <atomic>
#include <csignal>

namespace attn {
namespace {

std::atomic<bool> interrupted = false;
thread_local bool winding_up = false;

}  // namespace

void catch_interrupts() {
  struct sigaction action{};
  action.sa_handler = [](int /*signal*/) { interrupted = true; };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  sigaction(SIGINT, &action, nullptr);
  sigaction(SIGTERM, &action, nullptr);
}

bool is_interrupted() { return interrupted; }

void throw_if_interrupted() {
  if (interrupted && !winding_up) throw Interrupted();
}

WindUp::WindUp() { winding_up = true; }
WindUp::~WindUp() { winding_up = false; }

}  // namespace attn
