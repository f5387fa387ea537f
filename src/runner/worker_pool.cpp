#include "runner/worker_pool.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <thread>
#include <utility>

#include "core/error.hpp"
#include "plugin/loader.hpp"
#include "runner/interrupt.hpp"

namespace attn {

WorkerPool::WorkerPool(KernelOptions options, const std::string& python)
    : options_(std::move(options)), python_(python) {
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
  discard_all_but(-1);
  control_ = Channel();
  // It waits for its workers, so that none outlives the command. They are killed already.
  if (taken_ > 0) host_->wait_for(is_interrupted() ? 1 : 5);
}

int WorkerPool::ask(Message kind, const std::string& body, const Channel* enclosed) {
  const std::scoped_lock lock(mutex_);
  control_.send(kind, body, enclosed);
  Channel::Received answer;
  for (++unanswered_; unanswered_ > 0; --unanswered_) answer = control_.receive();
  if (answer.kind != Message::answer)
    throw Inconclusive("the process that hosts the kernel has ended; its output is above");
  return answer.body.empty() ? 0 : std::stoi(answer.body);
}

Worker WorkerPool::start(const KernelOptions& options) {
  auto [ours, theirs] = Channel::make_pair();
  const pid_t id = ask(Message::spawn, {}, &theirs);
  if (id <= 0) throw Inconclusive("cannot start a worker process");
  sharing_.enter(id);
  ours.send(Message::load, encode(options));
  return {id, std::move(ours)};
}

void WorkerPool::start_spares(size_t count) {
  while (spares_.size() < count) spares_.push_back(start(options_));
}

// A GPU context takes most of a second to make.
void WorkerPool::keep_spares() {
  const std::scoped_lock lock(mutex_);
  if (options_.device.starts_with("cuda") && options_.sanitizer_log.empty())
    start_spares(std::clamp(std::thread::hardware_concurrency() / 4, 1U, 4U));
}

Worker WorkerPool::take(Loaded& loaded) {
  std::unique_lock lock(mutex_);
  start_spares(1);
  Worker worker = std::move(spares_.front());
  spares_.pop_front();
  try {
    if (taken_ > 0) keep_spares();  // A kernel that has needed a new worker will do so again.
  } catch (const Inconclusive&) {
    discard(worker.id);
    throw;
  }
  lock.unlock();
  loaded = await_load(worker);
  lock.lock();
  options_.device = loaded.device;
  imports_ = loaded.imports;
  ++taken_;
  return worker;
}

std::vector<std::string> WorkerPool::imports() {
  const std::scoped_lock lock(mutex_);
  return imports_;
}

Worker WorkerPool::take_patching() {
  std::unique_lock lock(mutex_);
  KernelOptions options = options_;
  lock.unlock();
  if (options.no_delays) throw Inconclusive("--no-delays");
  options.patches_with = delays::find_tools(python_);
  if (options.patches_with->library.empty()) {
    throw Inconclusive(
        "NVIDIA's libsanitizer-public.so is neither in the CUDA toolkit nor installed by pip install "
        "'attn-check[delays]'");
  }
  Worker worker = start(options);
  await_load(worker);
  return worker;
}

Loaded WorkerPool::await_load(const Worker& worker) {
  Channel::Received answer;
  try {
    answer = worker.channel.receive();
  } catch (const Inconclusive&) {
    discard(worker.id);
    throw;
  }
  if (answer.kind == Message::answer) return decode<Loaded>(answer.body);
  const Ending ending = reap(worker.id);
  if (answer.kind == Message::inconclusive) throw Inconclusive(answer.body);
  if (answer.kind == Message::input_error) throw InputError(answer.body);
  throw InputError(
      fmt::format("{}: loading it ends the process with {}", options_.kernel, ending.describe()));
}

void WorkerPool::set_axes(const std::string& axes) {
  const std::scoped_lock lock(mutex_);
  options_.axes = axes;
  taken_ = 0;
}

void WorkerPool::discard(pid_t worker) {
  sharing_.leave(worker);
  const std::scoped_lock lock(mutex_);
  control_.send(Message::discard, std::to_string(worker));
}

bool WorkerPool::discard_all_but(pid_t worker) {
  const std::scoped_lock lock(mutex_);
  std::set<pid_t> others = sharing_.workers();
  others.erase(worker);
  spares_.clear();
  for (const pid_t other : others) discard(other);
  return !others.empty();
}

Ending WorkerPool::reap(pid_t worker) {
  sharing_.leave(worker);
  return Ending::from_wait_status(ask(Message::reap, std::to_string(worker)));
}

void WorkerPool::settle() { ask(Message::settle); }

}  // namespace attn
