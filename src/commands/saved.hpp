#pragma once

// Checks one call that a user saved, or that a case file records.

#include "commands/audit.hpp"
#include "judge/stored.hpp"

namespace attn {

/// Judges the stored results, and writes a case file if they fail.
void check_stored(Device& device, SavedCall& call, const StoredOptions& options, const Filing& filing,
                  Report& report);

/// The same, and then runs the kernel on the inputs. A case file's call is repeated, and its old results are
/// passed over.
void check_saved(Device& device, SavedCall& call, StoredOptions options, Source source, Session& session,
                 const ProbeChoice& probes);

/// Scans the inputs, and reports NaN or Inf in them.
bool has_usable_inputs(Device& device, const SavedCase& saved, Report& report);

/// Reads the calls in the files, and warns of NaN or Inf in the tensors beside them. Tensors that make no
/// call are scanned too: if that finds anything there are no calls, and otherwise this throws as read_calls
/// does.
std::vector<SavedCall> read_and_scan(const Source& source, Report& report);

}  // namespace attn
