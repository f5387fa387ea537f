#pragma once

// A benchmark's task: what its solutions must compute, and on which cases.

#include "explore/pins.hpp"
#include "runner/supervisor.hpp"
#include "trial/report.hpp"

namespace attn {

struct Task {
  std::string axes;
  std::vector<std::string> requirements;
  Pins pins;
  std::vector<Case> workloads;
  Case sample;                   ///< A small case on which the task's own reference is right.
  std::vector<Cause> shortcuts;  ///< Those that the reference takes itself.
};

/// `description` is the Python package's account of the files, and `options` name the task. Finds the axes
/// and conventions under which the task's own reference computes attention, and throws Inconclusive if there
/// are none.
Task examine_task(const std::string& description, KernelOptions options, const std::string& python);
/// Fills in the task's limits, where the user has stated none.
void impose(const Task& task, Pins& pins, KernelOptions& options);
/// Says in the report what one call of the solution launches.
void list_launches(const Task& task, KernelOptions options, const std::string& python, Report& report);

}  // namespace attn
