#include "runner/crew.hpp"

#include <sched.h>
#include <spdlog/spdlog.h>

#include <algorithm>

#include "core/stopwatch.hpp"
#include "runner/interrupt.hpp"

namespace attn {

struct Crew::Job {
  enum class State { waiting, running, done, left };
  Work work;
  Abilities abilities;
  Patience patience;
  State state = State::waiting;
};

Crew::Crew(Supervisor& leader, int64_t helpers) : leader_(leader), size_(helpers) {
  for (int64_t i = 0; i < helpers; ++i) {
    Helper& helper = helpers_.emplace_back();
    helper.thread = std::thread(&Crew::serve, this, std::ref(helper), leader.make_helper());
  }
  if (helpers > 0) leader.on_shortage([this] { hold(); });
}

Crew::~Crew() {
  leader_.on_shortage({});
  {
    const std::scoped_lock lock(mutex_);
    is_ending_ = true;
    for (Helper& helper : helpers_) helper.recalled = true;
  }
  changed_.notify_all();
  for (Helper& helper : helpers_) helper.thread.join();
}

int64_t Crew::size() const {
  const std::scoped_lock lock(mutex_);
  return size_;
}

Crew::Ticket Crew::submit(Work work, bool is_urgent) {
  const Ticket ticket = std::make_shared<Job>(Job{std::move(work), leader_.abilities(), leader_.patience()});
  const std::scoped_lock lock(mutex_);
  is_held_ = false;
  if (size_ > 0) queue_.insert(is_urgent ? queue_.begin() : queue_.end(), ticket);
  changed_.notify_all();
  return ticket;
}

bool Crew::collect(const Ticket& ticket, double seconds) {
  const Stopwatch watch;
  std::unique_lock lock(mutex_);
  if (std::exchange(is_held_, false)) changed_.notify_all();
  const auto will_be_done = [&] {
    const bool will_start = size_ > std::ranges::count(helpers_, true, &Helper::is_busy);
    return ticket->state == Job::State::running || (ticket->state == Job::State::waiting && will_start);
  };
  while (will_be_done() && watch.seconds() < seconds) {
    throw_if_interrupted();
    changed_.wait_for(lock, std::chrono::milliseconds(20));
  }
  if (ticket->state == Job::State::waiting) ticket->state = Job::State::left;
  return ticket->state == Job::State::done;
}

bool Crew::is_done(const Ticket& ticket) const {
  const std::scoped_lock lock(mutex_);
  return ticket->state == Job::State::done;
}

bool Crew::is_in_hand(const Ticket& ticket) const {
  const std::scoped_lock lock(mutex_);
  return ticket->state == Job::State::running;
}

void Crew::run_all(const std::vector<Work>& works, const std::function<void(size_t)>& starting) {
  std::vector<Ticket> tickets;
  tickets.reserve(works.size());
  for (const Work& work : works) tickets.push_back(submit(work));
  try {
    for (size_t i = 0; i < works.size(); ++i) {
      starting(i);
      if (!collect(tickets[i])) works[i](leader_);
    }
  } catch (...) {
    recall();  // The works refer to the caller's things.
    throw;
  }
}

void Crew::hold() {
  std::unique_lock lock(mutex_);
  is_held_ = true;
  for (Helper& helper : helpers_) helper.recalled = helper.is_busy;
  changed_.wait(lock, [&] { return std::ranges::none_of(helpers_, &Helper::is_busy); });
}

void Crew::recall() {
  hold();
  const std::scoped_lock lock(mutex_);
  for (const std::weak_ptr<Job>& waiting : std::exchange(queue_, {})) {
    if (const Ticket job = waiting.lock()) job->state = Job::State::left;
  }
}

void Crew::serve(Helper& helper, std::unique_ptr<Supervisor> own) {
  interrupt_this_thread_by(helper.recalled);
  std::unique_lock lock(mutex_);
  for (bool stays = true; stays;) {
    changed_.wait(lock, [&] { return is_ending_ || (!is_held_ && !queue_.empty()); });
    if (is_ending_) return;
    const Ticket job = queue_.front().lock();
    queue_.pop_front();
    if (!job || job->state != Job::State::waiting) continue;
    job->state = Job::State::running;
    helper.is_busy = true;
    helper.recalled = false;
    lock.unlock();
    Job::State outcome = Job::State::left;
    try {
      own->abilities() = job->abilities;
      own->set_patience(job->patience);
      job->work(*own);
      outcome = Job::State::done;
    } catch (const Interrupted&) {
      own->restart();
      if (helper.recalled) outcome = Job::State::waiting;
    } catch (const std::exception& error) {
      // As when there is no memory for another worker. If the job is at fault, the leader will meet that too.
      spdlog::debug("one worker fewer: {}", error.what());
      stays = false;
    }
    lock.lock();
    job->state = outcome;
    if (outcome == Job::State::waiting) queue_.push_front(job);
    helper.is_busy = false;
    size_ -= stays ? 0 : 1;
    changed_.notify_all();
  }
}

int64_t default_jobs(const Supervisor& leader) {
  constexpr int64_t kMost = 16;
  // What a worker takes on the host with a compiler beside it, and on the GPU with its context and caches.
  constexpr int64_t kBytesEach = int64_t{4} << 30;
  // A plug-in does not compile, and contexts would only take turns on its GPU.
  if (!leader.hosts_python()) return 1;
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof cores, &cores);
  // On the CPU, the kernel and the reference have threads of their own.
  const int64_t by_cores = leader.on_gpu() ? CPU_COUNT(&cores) - 1 : CPU_COUNT(&cores) / 4;
  const int64_t memory = std::min(open_device({})->free_memory(), leader.free_memory());
  return std::clamp<int64_t>(std::min(by_cores, memory / kBytesEach), 1, kMost);
}

}  // namespace attn
