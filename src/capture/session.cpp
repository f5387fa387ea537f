#include "capture/session.hpp"

#include <fmt/format.h>

#include <csignal>

#include "core/error.hpp"

namespace attn::capture {
namespace {

using namespace std::chrono_literals;

/// At the program's end, a GPU that finishes no attention call for so long is taken to hang.
constexpr auto kPatience = 10s;

int key_of(DeviceId device) { return device.is_cuda() ? device.index : -1; }

bool is_same_memory(const TensorView& a, const TensorView& b) {
  bool same = a.data == b.data && a.dtype == b.dtype && a.size == b.size;
  for (int axis = 0; axis < 4; ++axis) same = same && (a.size[axis] == 1 || a.stride[axis] == b.stride[axis]);
  return same;
}

}  // namespace

Session::Session(Settings settings)
    : settings_(std::move(settings)), process_report_(settings_), inspector_(settings_, process_report_) {}

Session::~Session() {
  reader_ = {};
  for (auto& [key, state] : devices_) {
    // A graph that outlives the capture goes on scanning.
    if (state.scanner && replays_.holds(*state.scanner)) std::ignore = state.scanner.release();
  }
}

bool Session::number_call(Watched& watched) {
  Call& call = watched.call;
  const std::lock_guard lock(mutex_);
  // The part moves on at a pace that keeps step with no number of layers.
  if (is_large(call) && !settings_.sync) watched.link.part = static_cast<int>(mix(next_turn_) % kParts);
  if (!call.backward) {
    call.number = next_number_++;
    watched.link.memory = static_cast<int>(call.number % kMemories);
  } else if (const auto found = forwards_.find(call.pair); found != forwards_.end()) {
    const Forward& forward = found->second;
    if (forward.number < 0) return false;
    call.number = forward.number;
    call.place = forward.place;
    const auto state = devices_.find(key_of(call.device));
    if (state != devices_.end() && forward.scanner == state->second.scanner.get() &&
        forward.is_recorded == call.is_recorded &&
        (call.is_recorded || next_number_ - call.number < kMemories)) {
      watched.link = forward.link;
      // Recomputed, offloaded or passed around a ring, an input is new memory and may rightly hold other
      // bits.
      for (int i = 0; i < 3; ++i) {
        const bool same = forward.storages[i] != 0 && forward.storages[i] == call.storages.items[i] &&
                          is_same_memory(forward.inputs[i], call.tensors.items[i]);
        watched.link.compared |= same ? 1U << i : 0;
      }
    }
  }
  call.turn = next_turn_++;
  return true;
}

void Session::remember(uint64_t pair, const Forward& forward) {
  if (pair == 0) return;
  const std::lock_guard lock(mutex_);
  if (forwards_.insert_or_assign(pair, forward).second) pairs_.push_back(pair);
  if (pairs_.size() > kMemories) {
    forwards_.erase(pairs_.front());
    pairs_.pop_front();
  }
}

void Session::ignore(uint64_t pair) { remember(pair, {}); }

AsyncScanner* Session::scanner_for(DeviceId device) {
  const std::lock_guard lock(mutex_);
  DeviceState& state = devices_[key_of(device)];
  if (!state.obstacle.empty()) throw Inconclusive(state.obstacle);
  if (state.scanner) return state.scanner.get();
  try {
    state.scanner = make_scanner(device, settings_.max_dump);
  } catch (const Inconclusive& error) {
    state.obstacle = error.what();
    throw;
  }
  if (device.is_cuda() && !reader_.joinable()) start_reader();
  return state.scanner.get();
}

void Session::start_reader() {
  // The thread inherits this mask, and so leaves the program's signals to the program.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  const std::unique_ptr<sigset_t, void (*)(sigset_t*)> restore(
      &before, [](sigset_t* mask) { pthread_sigmask(SIG_SETMASK, mask, nullptr); });
  reader_ = std::jthread([this](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(2ms)) {
      read_outcomes();
      replays_.read(next_turn_);
    }
  });
}

bool Session::attempt(const Call& call, const std::function<void()>& work) {
  std::string why;
  try {
    work();
    return true;
  } catch (const DeviceFault& fault) {
    why = fmt::format("the GPU had faulted: {}", fault.what());
    const std::lock_guard lock(mutex_);
    devices_[key_of(call.device)].obstacle = why;
  } catch (const std::exception& error) {
    why = error.what();
  }
  process_report_.count(kUnwatched, why);
  process_report_.doubt("some calls could not be watched: " + why);
  return false;
}

std::optional<Session::Watched> Session::begin(const Call& call) {
  Watched watched{call};
  watched.call.is_recorded = is_recording(call.device, call.stream);
  if (!number_call(watched)) return std::nullopt;
  process_report_.count(kOperators, call.name.text());
  if (watched.call.number < 0) {
    process_report_.count(
        kBlindSpots,
        "a backward call could not be matched to its forward call, so it has no number, and was "
        "only scanned");
  }
  attempt(watched.call, [&] {
    {
      const std::lock_guard lock(mutex_);
      const std::string& obstacle = devices_[key_of(call.device)].obstacle;
      if (!obstacle.empty()) throw Inconclusive(obstacle);
    }
    if (inspector_.guards(watched.call)) inspector_.before(watched.call);
    AsyncScanner* scanner = scanner_for(call.device);
    watched.slot = scanner->before(watched.call, watched.link);
    watched.scanner = scanner;
    if (watched.call.is_recorded && !call.backward) watched.link.memory = kMemories + watched.slot;
  });
  return watched;
}

void Session::end(Watched watched, bool threw) {
  const Call& call = watched.call;
  Forward forward{
      .number = call.number, .place = call.place, .link = watched.link, .is_recorded = call.is_recorded};
  watched.lacks_result = !threw && !call.backward && !call.tensors[Role::out];
  const auto conclude = [&] {
    if (inspector_.guards(call)) inspector_.after(call, threw);
    if (call.is_function && call.is_recorded != is_recording(call.device, call.stream))
      throw Inconclusive("a CUDA graph began or ended inside them");
    watched.scanner->after(call, watched.slot, watched.link, process_report_.has_scaler());
    forward.scanner = watched.scanner;
    if (call.is_recorded) {
      replays_.add(call, *watched.scanner, watched.slot);
    } else {
      const std::lock_guard lock(mutex_);
      waiting_.push_back(watched);
      ++std::atomic_ref(process_report_.journal().facts().unread);
    }
    if (watched.lacks_result) process_report_.count(kUnwatched, "their result could not be read");
    if (!threw) inspector_.examine(call);
    if (call.device.is_cuda() && inspector_.guards(call)) inspector_.wait(call);
  };
  if (watched.scanner != nullptr && attempt(call, conclude) &&
      (!call.device.is_cuda() || inspector_.guards(call))) {
    read_outcomes();
  }
  if (call.backward) return;
  for (int i = 0; i < 3; ++i) {
    forward.inputs[i] = call.tensors.items[i];
    forward.storages[i] = call.storages.items[i];
  }
  remember(call.pair, forward);
}

void Session::pass_over(bool backward, const std::string& why) {
  process_report_.count(kUnwatched, why);
  const std::lock_guard lock(mutex_);
  next_number_ += backward ? 0 : 1;
}

void Session::notice_scaler(bool ends_step) {
  process_report_.notice_scaler(false);
  if (!ends_step) return;
  std::unique_lock lock(mutex_);
  if (!waiting_.empty()) {
    if (waiting_.back().scanner != nullptr) waiting_.emplace_back();
    return;
  }
  lock.unlock();
  process_report_.notice_scaler(true);
}

bool Session::read_outcomes() {
  const std::lock_guard reading(reading_);
  Journal::Facts& facts = process_report_.journal().facts();
  for (bool any = false;; any = true) {
    std::unique_lock lock(mutex_);
    if (waiting_.empty()) return any;
    const Watched& next = waiting_.front();  // A deque keeps it in place while others are added.
    lock.unlock();
    if (next.scanner == nullptr) {
      process_report_.notice_scaler(true);
    } else if (const std::optional<Outcome> outcome = next.scanner->outcome(next.call, next.slot)) {
      std::atomic_ref(facts.read[next.call.backward ? 1 : 0]) += next.lacks_result ? 0 : 1;
      --std::atomic_ref(facts.unread);
      process_report_.record(next.call, *outcome);
      if (outcome->evidence != nullptr) next.scanner->free_copy();
      next.scanner->release(next.slot);
    } else {
      return any;
    }
    lock.lock();
    waiting_.pop_front();
  }
}

void Session::finish() {
  inspector_.land();
  auto deadline = std::chrono::steady_clock::now() + kPatience;
  for (; !gave_up_; std::this_thread::sleep_for(1ms)) {
    if (read_outcomes()) deadline = std::chrono::steady_clock::now() + kPatience;
    std::unique_lock lock(mutex_);
    if (waiting_.empty()) break;
    const Watched next = waiting_.front();
    lock.unlock();
    if (next.scanner == nullptr || (std::chrono::steady_clock::now() < deadline && next.scanner->is_alive()))
      continue;
    if (read_outcomes()) continue;  // What came just before a fault.
    gave_up_ = true;
    const std::optional<int64_t> rank = process_report_.rank();
    const Note note{"stopped",
                    fmt::format("{} is the first that the GPU{} did not finish", title_of(next.call),
                                rank ? fmt::format(" of rank {}", *rank) : "")};
    process_report_.edit([&](Report& report) { report.results.push_back(note); });
  }
  read_outcomes();
  if (!gave_up_) replays_.drain();
  replays_.read(next_turn_);
  process_report_.publish();
}

}  // namespace attn::capture
