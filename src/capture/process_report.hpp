#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <mutex>

#include "capture/cases.hpp"
#include "capture/history.hpp"
#include "capture/journal.hpp"
#include "capture/scanner.hpp"

namespace attn::capture {

// Groups of Coverage::values. The run's report makes sentences of all but the first.
inline constexpr const char* kOperators = "operator";
inline constexpr const char* kVerifiedModules = "verified module";
inline constexpr const char* kUnseen =
    "unseen";  ///< Attention that is known to have run without a call of ours.
inline constexpr const char* kUnwatched = "unwatched";    ///< Passes seen but not scanned, by the reason.
inline constexpr const char* kBlindSpots = "blind spot";  ///< Work that may hold attention, or its gradients.

/// What one process has to report, kept up to date in its journal. Any thread may call it.
class ProcessReport {
 public:
  /// Throws Inconclusive.
  explicit ProcessReport(const Settings& settings);

  Journal& journal() { return journal_; }
  std::optional<int64_t> rank() const;
  void set_rank(int64_t rank);

  void count(const std::string& group, const std::string& value);
  void count(const std::string& name);
  void edit(const std::function<void(Report&)>& change);
  /// A failure of ours. The run goes on, and cannot pass.
  void doubt(const std::string& reason);

  /// Tells the user at once, and writes the case file. A finding that is known already is only counted.
  void report(Finding finding, const Call& call, const HostCopy* copy);
  /// Calls must come in the order in which they ran.
  void record(const Call& call, const Outcome& outcome);
  void count_later(int64_t bad_calls);

  bool has_scaler() const { return has_scaler_; }
  void notice_scaler(bool ends_step);

  void publish();

 private:
  /// Whether a scaler explains a non-finite gradient shows only later, so it is worded anew for each report.
  struct Overflow {
    Finding finding;
    int64_t turn;
    bool has_infinity;
    bool reached_weights = false;
  };

  void record_trouble(const Call& call, const Outcome& outcome);
  void record_overflow(const Call& call, const Outcome& outcome);
  void count_locked(int64_t& counter);
  void publish_locked();
  Finding word(const Overflow& overflow) const;

  const Settings& settings_;
  Journal journal_;
  std::mutex mutex_;
  Report report_;
  History history_;
  std::chrono::steady_clock::time_point published_;
  int64_t first_error_turn_ = INT64_MAX;
  int64_t later_calls_ = 0;  ///< Passes with bad inputs after the first error.
  std::vector<Overflow> overflows_;
  std::atomic<bool> has_scaler_ = false;
  bool step_overflowed_ = false;
  int overflowed_steps_ = 0;  ///< In a row.
  bool scaler_gave_up_ = false;
};

}  // namespace attn::capture
