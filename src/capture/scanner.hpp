#pragma once

#include <mutex>

#include "capture/decision.hpp"
#include "capture/targets.hpp"

namespace attn::capture {

struct Outcome {
  Trouble trouble = Trouble::none;
  const Evidence* evidence = nullptr;  ///< Only for the first of its kind.
  Tensors copy;                  ///< On the host, until the slot is released. Absent if there was no room.
  std::array<float, 3> peaks{};  ///< Of Q, K and V.
};

/// Scans the calls of one device on their own streams, and never makes the host wait for them.
class AsyncScanner {
 public:
  AsyncScanner(const AsyncScanner&) = delete;
  AsyncScanner& operator=(const AsyncScanner&) = delete;
  virtual ~AsyncScanner();

  /// Scans the inputs, and returns the call's slot. Throws Inconclusive or DeviceFault.
  int before(const Call& call, const ForwardLink& link);
  /// Scans the results, decides, and copies the call if it is the first with its trouble. Throws likewise.
  void after(const Call& call, int slot, const ForwardLink& link, bool has_scaler);
  /// Nothing until the device has got that far. It only reads host memory, so it works after a fault too.
  std::optional<Outcome> outcome(const Call& call, int slot) const;
  Outcome outcome_of(const Call& call, Trouble with_evidence) const;
  /// After an outcome with evidence has been dealt with.
  void free_copy();
  void release(int slot);

  // These four are for calls in graphs. Only one thread at a time may ask.
  struct TroubledReplay {
    int slot;
    Trouble trouble;
    const Evidence* evidence;
  };
  std::optional<TroubledReplay> next_troubled_replay();
  /// Since the last time.
  ReplayCounts new_replays();
  /// It expires when the graph that the stream is recording can run no more. Throws Inconclusive.
  virtual std::weak_ptr<void> life_of_graph(void* /*stream*/) { return {}; }
  /// Waits for all of the device's work.
  virtual void drain() {}

  /// False once the device can no longer finish what was queued.
  virtual bool is_alive() = 0;

 protected:
  /// `cap` bounds the memory for copies, which is only taken as calls of that size are met.
  explicit AsyncScanner(int64_t cap);

  /// Adds what is found to the slot's sights.
  virtual void scan(std::span<const Target> targets, int slot, void* stream) = 0;
  /// Decides, copies, clears the slot's sights and posts its status.
  virtual void settle(const Briefing& briefing, void* stream) = 0;
  /// Lets the device write to these pages. Returns whether it can.
  virtual bool expose(std::byte* pages, int64_t bytes) = 0;
  Mailbox* mailbox() const { return mailbox_; }

 private:
  int64_t room_for(int64_t bytes);

  int64_t cap_;
  int64_t mapped_;
  Mailbox* mailbox_;
  std::mutex mutex_;
  int64_t exposed_ = 0;
  std::vector<int> free_slots_;
  ReplayCounts counted_{};
};

Extract extract_of(const Call& call);

/// Whether work queued on the stream now would be recorded into a CUDA graph.
bool is_recording(DeviceId device, void* stream);
/// Throws Inconclusive.
std::unique_ptr<AsyncScanner> make_scanner(DeviceId device, int64_t cap);

// For make_scanner and is_recording, in a build with CUDA.
std::unique_ptr<AsyncScanner> make_cuda_scanner(int index, int64_t cap);
bool is_cuda_recording(int index, void* stream);

}  // namespace attn::capture
