#pragma once

#include <array>

#include "sanitizer/addresses.hpp"
#include "sanitizer/tool_run.hpp"
#include "trial/report.hpp"

namespace attn::sanitizer {

inline constexpr std::array kTools{"memcheck", "racecheck", "initcheck", "synccheck"};

/// Runs programs under the sanitizer, and adds to a report what it found and why it may have missed
/// something.
class Session {
 public:
  /// Finds the sanitizer if `options` names none. Throws Inconclusive if it is missing or too old, or there
  /// is no GPU.
  explicit Session(Options options);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  /// Where a program may leave files for the length of the session.
  const std::filesystem::path& folder() const { return folder_; }
  /// Each tool may run once. `trial_log` is where the program, if it is our own, lists its tensors.
  /// The program's exit code is left for the caller to judge.
  Outcome run(const std::string& tool, const std::vector<std::string>& program, Report& report,
              const std::filesystem::path& trial_log = {});

 private:
  Options options_;
  std::string version_;
  std::filesystem::path folder_;
};

/// attn-check with these arguments, as a program to run. Its report is not shown: that would say "pass" of
/// calls in which the sanitizer has found faults. With `is_silent`, neither are its messages.
std::vector<std::string> own_command(const std::vector<std::string>& arguments, bool is_silent);

/// Adds the findings of a saved report. Throws InputError.
void add_saved_report(const std::filesystem::path& xml, Report& report);

}  // namespace attn::sanitizer
