#pragma once

#include "commands/audit.hpp"

namespace attn {

/// The trial that calls a kernel on saved tensors as they lay in memory, or the one that a case file records.
Trial trial_for_saved(Session& session, const SavedCase& saved, const Source& source);
/// The trial for the problem that the flags describe, with generated inputs. Throws InputError.
Trial trial_for_flags(Session& session, const Pins& pins, uint64_t seed);

/// Runs the trial, then the probes that apply to a given case. Returns what came of the trial itself.
Observation check(Session& session, const Trial& trial, const ProbeChoice& probes, bool replays);

}  // namespace attn
