#include "runner/worker_pool.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <thread>
#include <utility>

#include "core/error.hpp"
#include "plugin/loader.hpp"

namespace attn {

WorkerPool::WorkerPool(KernelOptions options, const std::string& python) : options_(std::move(options)) {
  auto [ours, theirs] = Channel::make_pair();
  control_ = std::move(ours);
  Command command{.words = {own_program(), kHostCommand},
                  .descriptors = {{STDOUT_FILENO, relay_.inlet()},
                                  {STDERR_FILENO, relay_.inlet()},
                                  {3, theirs.descriptor()}},
                  .own_group = true};
  if (needs_python(options_.kernel))
    command.words = {python_interpreter(python), package_folder() / "_host.py"};
  host_.emplace(command);
}

WorkerPool::~WorkerPool() {
  for (const Worker& spare : spares_) discard(spare);
  control_ = Channel();
  host_->wait_for(taken_ > 0 ? 5 : 0);  // It waits for its workers, so that none outlives the command.
}

int WorkerPool::ask(Message kind, const std::string& body, const Channel* enclosed) const {
  control_.send(kind, body, enclosed);
  const Channel::Received answer = control_.receive();
  if (answer.kind != Message::answer)
    throw Inconclusive("the process that hosts the kernel has ended; its output is above");
  return answer.body.empty() ? 0 : std::stoi(answer.body);
}

Worker WorkerPool::start() const {
  auto [ours, theirs] = Channel::make_pair();
  Worker worker{ask(Message::spawn, {}, &theirs), std::move(ours)};
  if (worker.id <= 0) throw Inconclusive("cannot start a worker process");
  worker.channel.send(Message::load, encode(options_));
  return worker;
}

Worker WorkerPool::take(Loaded& loaded) {
  // A GPU context takes most of a second to make, and a kernel that has faulted once will do so again.
  const bool keeps_spares =
      taken_ > 0 && options_.device.starts_with("cuda") && options_.sanitizer_log.empty();
  const size_t spares = keeps_spares ? std::min(std::thread::hardware_concurrency() / 4, 3U) : 0;
  while (spares_.size() <= spares) spares_.push_back(start());
  const Channel::Received answer = spares_.front().channel.receive();
  Worker worker = std::move(spares_.front());
  spares_.pop_front();
  if (answer.kind == Message::answer) {
    loaded = decode<Loaded>(answer.body);
    options_.device = loaded.device;
    ++taken_;
    return worker;
  }
  const Ending ending = reap(worker);
  if (answer.kind == Message::inconclusive) throw Inconclusive(answer.body);
  if (answer.kind == Message::input_error) throw InputError(answer.body);
  throw InputError(
      fmt::format("{}: loading it ends the process with {}", options_.kernel, ending.describe()));
}

void WorkerPool::set_axes(const std::string& axes) {
  options_.axes = axes;
  for (const Worker& spare : std::exchange(spares_, {})) discard(spare);
  taken_ = 0;
}

void WorkerPool::discard(const Worker& worker) const {
  control_.send(Message::discard, std::to_string(worker.id));
}

Ending WorkerPool::reap(const Worker& worker) const {
  return Ending::from_wait_status(ask(Message::reap, std::to_string(worker.id)));
}

void WorkerPool::settle() const { ask(Message::settle); }

}  // namespace attn
