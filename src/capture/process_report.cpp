#include "capture/process_report.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "capture/blame.hpp"
#include "capture/quiet.hpp"
#include "core/environment.hpp"
#include "core/text.hpp"

namespace attn::capture {
namespace {

/// Each halves the scale: from 2^16, or even 2^32, it is then too small to cause any overflow.
constexpr int kMostOverflowedSteps = 40;
constexpr size_t kMostDoubts = 4;

int64_t rank_in_environment() {
  for (const char* name : {"RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"}) {
    const std::string text = variable(name);
    int64_t rank = -1;
    if (std::from_chars(text.data(), text.data() + text.size(), rank).ec == std::errc{}) return rank;
  }
  return -1;
}

std::string headline(const Finding& finding) {
  return fmt::format("{}[{}]: {}{}", is_error(finding.code) ? "error" : "warning", name_of(finding.code),
                     finding.message, finding.case_file.empty() ? "" : "; saved as " + finding.case_file);
}

}  // namespace

ProcessReport::ProcessReport(const Settings& settings)
    : settings_(settings), journal_(settings.journals, Journal::Open::create_in_folder) {
  journal_.facts().rank = rank_in_environment();
  publish();
}

std::optional<int64_t> ProcessReport::rank() const {
  const int64_t rank = std::atomic_ref(journal_.facts().rank).load();
  return rank < 0 ? std::nullopt : std::optional(rank);
}

void ProcessReport::set_rank(int64_t rank) { std::atomic_ref(journal_.facts().rank).store(rank); }

void ProcessReport::count(const std::string& group, const std::string& value) {
  const std::lock_guard lock(mutex_);
  count_locked(report_.coverage.values[group][value]);
}

void ProcessReport::count(const std::string& name) {
  const std::lock_guard lock(mutex_);
  count_locked(report_.coverage.counts[name]);
}

void ProcessReport::count_locked(int64_t& counter) {
  if (++counter == 1 || std::chrono::steady_clock::now() - published_ > std::chrono::milliseconds(250))
    publish_locked();
}

void ProcessReport::edit(const std::function<void(Report&)>& change) {
  const std::lock_guard lock(mutex_);
  change(report_);
  publish_locked();
}

void ProcessReport::doubt(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  if (report_.inconclusive.size() >= kMostDoubts || std::ranges::count(report_.inconclusive, reason) != 0)
    return;
  report_.doubt(reason);
  publish_locked();
  tell(reason);
}

void ProcessReport::report(Finding finding, const Call& call, const HostCopy* copy) {
  std::unique_lock lock(mutex_);
  const size_t place = report_.findings.size();
  report_.add(finding);
  if (is_error(finding.code)) first_error_turn_ = std::min(first_error_turn_, call.turn);
  // Before the case file, which may take seconds that the program does not have.
  publish_locked();
  if (report_.findings.size() == place) return;
  lock.unlock();
  if (copy != nullptr) add_case(finding, settings_, call, *copy);
  tell(headline(finding));
  edit([&](Report& report) { report.findings[place] = finding; });
}

void ProcessReport::record(const Call& call, const Outcome& outcome) {
  if (!call.backward && !call.is_recorded) {
    const std::lock_guard lock(mutex_);
    history_.add(call.place, outcome.peaks);
  }
  if (outcome.trouble == Trouble::none) return;
  try {
    record_trouble(call, outcome);
  } catch (const std::exception& error) {
    doubt(fmt::format("{} went wrong, but could not be reported: {}", title_of(call), error.what()));
  }
}

void ProcessReport::count_later(int64_t bad_calls) {
  if (bad_calls == 0) return;
  const std::lock_guard lock(mutex_);
  later_calls_ += bad_calls - 1;
  count_locked(later_calls_);
}

void ProcessReport::record_trouble(const Call& call, const Outcome& outcome) {
  if (outcome.trouble >= Trouble::scaled_input) return record_overflow(call, outcome);
  std::unique_lock lock(mutex_);
  if (outcome.evidence == nullptr) {
    const Code code = outcome.trouble == Trouble::changed ? Code::input_modified : Code::non_finite_output;
    const auto same = [&](const Finding& known) { return known.code == code && known.pass == call.pass(); };
    const auto known = std::ranges::find_if(report_.findings, same);
    const bool repeats = outcome.trouble != Trouble::bad_input && known != report_.findings.end();
    return count_locked(repeats ? known->occurrences : later_calls_);
  }
  // No scaler has shown itself, and no step was skipped: the bad gradient was the beginning.
  if (outcome.trouble == Trouble::bad_input && !call.backward && !overflows_.empty() && !has_scaler_) {
    overflows_.front().reached_weights = true;
  }
  Finding finding = blame(call, rank(), outcome);
  if (const auto note = outcome.trouble == Trouble::changed ? std::nullopt : history_.note_on(call.place)) {
    finding.notes.push_back(*note);
    if (report_.findings.empty()) finding.history = history_.layers();
  }
  lock.unlock();
  const HostCopy copy{outcome.copy, outcome.evidence->selection};
  report(finding, call, &copy);
}

void ProcessReport::record_overflow(const Call& call, const Outcome& outcome) {
  std::unique_lock lock(mutex_);
  step_overflowed_ = true;
  if (outcome.evidence == nullptr) {
    return count_locked(overflows_.empty() ? later_calls_ : overflows_.front().finding.occurrences);
  }
  Finding finding = blame(call, rank(), outcome);
  const bool has_infinity = outcome.evidence->sights[outcome.evidence->role].infinities > 0;
  // The kernel's own overflow may leave just NaN, but then the size of dout has vouched for it.
  overflows_.push_back({finding, call.turn, has_infinity || outcome.trouble == Trouble::scaled_gradient});
  const size_t place = overflows_.size() - 1;
  publish_locked();
  lock.unlock();
  add_case(finding, settings_, call, {outcome.copy, outcome.evidence->selection});
  lock.lock();
  overflows_[place].finding = std::move(finding);
  publish_locked();
  tell(headline(word(overflows_[place])));
}

void ProcessReport::notice_scaler(bool ends_step) {
  const std::lock_guard lock(mutex_);
  bool is_news = !has_scaler_.exchange(true);
  if (ends_step) {
    overflowed_steps_ = std::exchange(step_overflowed_, false) ? overflowed_steps_ + 1 : 0;
    if (overflowed_steps_ == kMostOverflowedSteps) is_news = scaler_gave_up_ = true;
  }
  if (is_news) publish_locked();
}

Finding ProcessReport::word(const Overflow& overflow) const {
  Finding finding = overflow.finding;
  if (scaler_gave_up_) {
    finding.notes.push_back(
        {"scaler", fmt::format("{} steps in a row had bad gradients, which no loss scale explains",
                               kMostOverflowedSteps)});
    return finding;
  }
  return has_scaler_ || (overflow.has_infinity && !overflow.reached_weights) ? as_overflow(finding) : finding;
}

void ProcessReport::publish() {
  const std::lock_guard lock(mutex_);
  publish_locked();
}

void ProcessReport::publish_locked() {
  Report report = report_;
  int64_t first_turn = first_error_turn_;
  int64_t later_calls = later_calls_;
  for (const Overflow& overflow : overflows_) {
    Finding finding = word(overflow);
    if (!is_error(finding.code) || overflow.turn > first_turn) {
      report.add(finding);
      continue;
    }
    first_turn = overflow.turn;
    later_calls += std::exchange(finding.occurrences, 1) - 1;
    later_calls += static_cast<int64_t>(std::erase_if(report.findings, [&](const Finding& later) {
      return overflow.reached_weights && later.code == Code::non_finite_input;
    }));
    report.findings.insert(report.findings.begin(), finding);
  }
  const auto first =
      std::ranges::find_if(report.findings, [](const Finding& finding) { return is_error(finding.code); });
  if (first != report.findings.end() && later_calls > 0) {
    first->notes.push_back(
        {"later", fmt::format("NaN or Inf reached {} after it", counted(later_calls, "more call"))});
  }
  journal_.facts().first_error_turn = first_turn;
  journal_.store(std::move(report));
  published_ = std::chrono::steady_clock::now();
}

}  // namespace attn::capture
