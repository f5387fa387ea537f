#pragma once

#include <functional>

#include "report/baseline.hpp"
#include "runner/supervisor.hpp"

namespace attn {

/// Where case files go, and how to run them again.
struct Filing {
  DumpRequest request;
  bool on_pass = false;                   ///< --dump
  std::vector<std::string> replay_words;  ///< What follows `attn-check check FILE`.
  std::string replayed;                   ///< A case file that is being replayed, which needs no copy.
  std::string python;                     ///< --python, in which scripts are tried.
};

/// What a command that runs a kernel is given.
struct Session {
  Supervisor& supervisor;
  Report& report;
  Filing filing;
  bool no_refusals = false;
  std::function<void(double fraction, const std::string& text)> progress;
  const Baseline* baseline = nullptr;
  std::optional<std::vector<Cause>> only_shortcuts;  ///< If set, any other is an error.
  Stopwatch clock;                                   ///< From before the kernel was loaded.
};

/// Puts the kernel's own summary and its device in the report, and in the case files to come.
void describe_kernel(Session& session);

}  // namespace attn
