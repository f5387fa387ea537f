#pragma once

// The side of a capture that starts it, and gathers what the watched processes have left.

#include "capture/settings.hpp"
#include "trial/report.hpp"

namespace attn::capture {

/// Makes the folder of journals, and notes it in `settings`. Returns the variables that make a program and
/// its children watch themselves. Throws InputError or Inconclusive.
std::map<std::string, std::string> prepare_run(Settings& settings);

/// Merges the journals into the report, writes the cases of calls that never returned, and removes the
/// folder.
void gather_run(const Settings& settings, bool program_failed, Report& report);

}  // namespace attn::capture
