#pragma once

#include <deque>
#include <thread>
#include <unordered_map>

#include "capture/inspector.hpp"
#include "capture/replays.hpp"

namespace attn::capture {

/// The watching of one process: it numbers the calls, pairs the passes, and reads the scanners' outcomes.
class Session {
 public:
  /// A call between its launch and its outcome.
  struct Watched {
    Call call;
    AsyncScanner* scanner = nullptr;  ///< Null if it is not scanned.
    int slot = 0;
    ForwardLink link;
    bool lacks_result = false;  ///< It gave one that could not be read.
  };

  /// Throws Inconclusive.
  explicit Session(Settings settings);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  ProcessReport& process_report() { return process_report_; }
  Replays& replays() { return replays_; }

  /// Nothing for the backward call of a forward call that was part of another.
  std::optional<Watched> begin(const Call& call);
  /// `watched.call` has its results by now, unless it threw.
  void end(Watched watched, bool threw);
  /// Counts a call that cannot be read.
  void pass_over(bool backward, const std::string& why);
  /// A forward call inside a watched function. Its backward call will be inside that function's.
  void ignore(uint64_t pair);
  void notice_scaler(bool ends_step);

  /// Waits for the outcomes that can still come, and brings the journal up to date.
  void finish();

 private:
  struct Forward {
    int64_t number = -1;  ///< -1 for an ignored one.
    AsyncScanner* scanner = nullptr;
    std::array<TensorView, 3> inputs;
    std::array<uint64_t, 3> storages{};
    Place place;
    ForwardLink link;
    bool is_recorded = false;
  };
  struct DeviceState {
    std::unique_ptr<AsyncScanner> scanner;
    std::string obstacle;  ///< Why the device is not watched, or no longer.
  };

  /// Returns whether the call is to be watched.
  bool number_call(Watched& watched);
  void remember(uint64_t pair, const Forward& forward);
  AsyncScanner* scanner_for(DeviceId device);
  /// Returns whether `work` ended well. Otherwise the call is counted as unwatched.
  bool attempt(const Call& call, const std::function<void()>& work);
  void start_reader();
  /// Returns whether any outcome was there.
  bool read_outcomes();

  Settings settings_;
  ProcessReport process_report_;
  Inspector inspector_;
  Replays replays_{process_report_};

  std::mutex mutex_;  ///< For the members up to `waiting_`.
  int64_t next_number_ = 0;
  std::atomic<int64_t> next_turn_ = 0;
  std::map<int, DeviceState> devices_;  ///< By GPU, or -1.
  std::unordered_map<uint64_t, Forward> forwards_;
  std::deque<uint64_t> pairs_;  ///< The keys of `forwards_`, oldest first.
  /// In the order of their launches. One without a scanner marks the end of a scaler's step.
  std::deque<Watched> waiting_;

  std::atomic<bool> gave_up_ = false;  ///< On the outcomes of a GPU that faulted or hangs.
  std::mutex reading_;
  std::jthread reader_;
};

}  // namespace attn::capture
