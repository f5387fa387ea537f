#pragma once

#include "capture/process_report.hpp"

namespace attn::capture {

/// The work for which the host waits on the device: --sync, --calls and --verify.
class Inspector {
 public:
  Inspector(const Settings& settings, ProcessReport& process_report)
      : settings_(settings), process_report_(process_report) {}

  /// Whether the call's inputs are saved before its launch, with a wait on both sides.
  bool guards(const Call& call) const {
    return !call.is_recorded && (settings_.sync || settings_.calls.holds(call.number));
  }
  // These two are for guarded calls. They report a fault of the device, and pass its DeviceFault on.
  void before(const Call& call);
  void after(const Call& call, bool threw);
  /// Until all that is queued on the call's device is done.
  void wait(const Call& call);

  /// Dumps and verifies the call, if it is due.
  void examine(const Call& call);
  /// The program has reached its end, so no call is under way.
  void land();

 private:
  Device& device_for(const Call& call);
  HostCopy download(const Call& call, const std::function<std::byte*(int64_t)>& room);
  HostCopy download(const Call& call, Buffer& memory);
  void dump(const Call& call);
  void verify(const Call& call);
  /// Returns why not, if the call cannot be judged.
  std::string judge(const Call& call, Report& verdict);

  const Settings& settings_;
  ProcessReport& process_report_;
  std::mutex mutex_;
  std::map<std::pair<int, void*>, std::unique_ptr<Device>> devices_;  ///< By GPU, or -1, and stream.
  std::vector<std::string> reported_;                                 ///< Ids of findings.
};

/// The inputs that a journal's call was launched with.
HostCopy inputs_in(Journal& journal);

}  // namespace attn::capture
