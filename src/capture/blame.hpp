#pragma once

// The words for what went wrong in a call.

#include "capture/journal.hpp"
#include "capture/scanner.hpp"

namespace attn::capture {

/// For an outcome with evidence. A scaled trouble is worded as the error that it is if no scaler explains it.
Finding blame(const Call& call, std::optional<int64_t> rank, const Outcome& outcome);
/// Such a finding as a warning.
Finding as_overflow(Finding finding);

/// `fault` is the device's error. It came while the call ran, or was found before its launch.
Finding blame_fault(const Call& call, std::optional<int64_t> rank, const std::string& fault, bool pending);
/// For a call that a process never came back from, or whose exception was the last thing seen.
Finding blame_flight(const Call& call, std::optional<int64_t> rank, Journal::Flight flight);

}  // namespace attn::capture
