#include "runner/interrupt.hpp"

#include <atomic>
#include <csignal>
#include <ctime>

namespace attn {
namespace {

constexpr double kWindUpSeconds = 1.3;

std::atomic<double> interrupted_at = 0;
thread_local bool winding_up = false;
thread_local const std::atomic<bool>* own_flag = nullptr;

/// Safe in a signal handler.
double now() {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

}  // namespace

void catch_interrupts() {
  struct sigaction action{};
  action.sa_handler = [](int /*signal*/) { interrupted_at = now(); };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  sigaction(SIGINT, &action, nullptr);
  sigaction(SIGTERM, &action, nullptr);
}

void interrupt_this_thread_by(const std::atomic<bool>& flag) { own_flag = &flag; }

bool is_interrupted() { return interrupted_at != 0 || (own_flag != nullptr && *own_flag); }

void throw_if_interrupted() {
  if (is_interrupted() && !(winding_up && now() - interrupted_at < kWindUpSeconds)) throw Interrupted();
}

WindUp::WindUp() { winding_up = true; }
WindUp::~WindUp() { winding_up = false; }

}  // namespace attn
