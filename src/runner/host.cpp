// The process from which workers are forked. It never touches a device, so each child can make a new context.

#include "runner/host.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <set>
#include <vector>

#include "runner/worker.hpp"

namespace attn {
namespace {

constexpr int kControlDescriptor = 3;

pid_t spawn(const AttnHostHooks& hooks, const Channel& channel) {
  const pid_t host = getpid();
  const pid_t worker = hooks.fork();
  if (worker != 0) return worker;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != host) _exit(0);
  setpgid(0, 0);  // So that a compiler which it starts dies with it.
  close(kControlDescriptor);
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);
  serve_as_worker(channel, hooks);
}

void kill_worker(pid_t worker) {
  kill(-worker, SIGKILL);
  kill(worker, SIGKILL);
}

int wait_for(pid_t worker) {
  int status = 0;
  while (waitpid(worker, &status, 0) < 0 && errno == EINTR) {
  }
  return status;
}

}  // namespace
}  // namespace attn

int attn_check_host(const AttnHostHooks* hooks) {
  using attn::Message;
  const attn::Channel control(attn::kControlDescriptor);
  fcntl(control.descriptor(), F_SETFD, FD_CLOEXEC);
  std::set<pid_t> live;  // An order may name a worker that is gone, and whose number is another process's.
  std::vector<pid_t> discarded;
  for (;;) {
    const attn::Channel::Received order = control.receive();
    std::erase_if(discarded, [](pid_t worker) { return waitpid(worker, nullptr, WNOHANG) != 0; });
    if (order.kind == Message::spawn) {
      const pid_t worker = attn::spawn(*hooks, order.enclosed);
      if (worker > 0) live.insert(worker);
      control.send(Message::answer, std::to_string(worker));
    } else if (order.kind == Message::discard) {
      if (const pid_t worker = std::stoi(order.body); live.erase(worker) > 0)
        attn::kill_worker(discarded.emplace_back(worker));
    } else if (order.kind == Message::reap) {
      const pid_t worker = std::stoi(order.body);
      const bool is_live = live.erase(worker) > 0;
      if (is_live) attn::kill_worker(worker);
      control.send(Message::answer, std::to_string(is_live ? attn::wait_for(worker) : SIGKILL));
    } else {
      for (const pid_t worker : std::exchange(discarded, {})) attn::wait_for(worker);
      if (order.kind == Message::closed) _exit(0);
      control.send(Message::answer);
    }
  }
}
