#pragma once

#include "cli/arguments.hpp"
#include "report/baseline.hpp"

namespace attn {

/// --json, --junit, --html, --baseline and --strict, which every command with a report takes.
struct OutputFlags {
  std::string json;
  std::string junit;
  std::string html;
  std::string baseline;
  bool strict = false;
  Baseline accepted;  ///< Read by `publish`, before the work starts.

  void declare(Arguments& arguments);

  /// Runs `work` on a new report, then applies the baseline, prints, writes the files and returns the exit
  /// code. Paths and the baseline are checked before the work starts. An Inconclusive thrown by it becomes a
  /// doubt.
  int publish(const std::string& command, const std::function<void(Report&)>& work);
};

}  // namespace attn
