#pragma once

// What only Python can read: functions to trace, and benchmarks' tasks. Both throw InputError, or
// Inconclusive.

#include "attention/option.hpp"

namespace attn {

/// The text that Option::read takes, for `FILE.py:FUNCTION`, `py:MODULE:FUNCTION`, a `.json` file that holds
/// a traced function, or `none`.
std::string traced_function(const Option& option, const std::string& name, const std::string& python);
/// What examine_task takes. `workloads` may be empty.
std::string described_task(const std::string& task, const std::string& workloads, const std::string& python);

}  // namespace attn
