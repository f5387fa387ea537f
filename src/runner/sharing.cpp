#include "runner/sharing.hpp"

#include <csignal>

#include "runner/interrupt.hpp"

namespace attn {

template <class Ready>
void Sharing::wait_until(std::unique_lock<std::mutex>& lock, const Ready& ready) {
  while (!changed_.wait_for(lock, std::chrono::milliseconds(50), ready)) throw_if_interrupted();
}

void Sharing::signal_others(int signal) const {
  for (const pid_t worker : workers_) {
    if (worker != alone_) kill(worker, signal);
  }
}

void Sharing::enter(pid_t worker) {
  const std::scoped_lock lock(mutex_);
  workers_.insert(worker);
  if (alone_) kill(worker, SIGSTOP);
}

void Sharing::leave(pid_t worker) {
  const std::scoped_lock lock(mutex_);
  workers_.erase(worker);
}

std::set<pid_t> Sharing::workers() const {
  const std::scoped_lock lock(mutex_);
  return workers_;
}

Sharing::Alone::Alone(Sharing& sharing, pid_t worker) : sharing_(sharing) {
  std::unique_lock lock(sharing.mutex_);
  sharing.wait_until(lock, [&] { return !sharing.alone_; });
  sharing.alone_ = worker;
  sharing.since_alone_ = {};
  sharing.signal_others(SIGSTOP);
}

Sharing::Alone::~Alone() {
  const std::scoped_lock lock(sharing_.mutex_);
  sharing_.signal_others(SIGCONT);
  sharing_.stopped_seconds_ += sharing_.since_alone_.seconds();
  sharing_.alone_.reset();
  sharing_.changed_.notify_all();
}

double Sharing::stopped_seconds() const {
  const std::scoped_lock lock(mutex_);
  return stopped_seconds_ + (alone_ ? since_alone_.seconds() : 0);
}

Sharing::Hazard::Hazard(Sharing& sharing) : sharing_(sharing) {
  constexpr int kMostHazards = 3;
  std::unique_lock lock(sharing.mutex_);
  sharing.wait_until(lock, [&] { return sharing.hazards_ < kMostHazards; });
  ++sharing.hazards_;
}

Sharing::Hazard::~Hazard() {
  const std::scoped_lock lock(sharing_.mutex_);
  --sharing_.hazards_;
  sharing_.changed_.notify_all();
}

void Sharing::note_fault(bool provoking) {
  const std::scoped_lock lock(mutex_);
  faults_when_provoked_ = true;
  if (!provoking) since_unprovoked_fault_.emplace();
}

bool Sharing::may_fault(bool provoking) const {
  constexpr double kWarySeconds = 5;
  const std::scoped_lock lock(mutex_);
  return (since_unprovoked_fault_ && since_unprovoked_fault_->seconds() < kWarySeconds) ||
         (provoking && faults_when_provoked_);
}

}  // namespace attn
