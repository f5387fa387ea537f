#pragma once

// How a Python function wants to be called, where neither its signature nor a flag says.

#include "commands/session.hpp"
#include "explore/pins.hpp"
#include "io/saved_case.hpp"

namespace attn {

/// Tries the function on a plain case within the pins: with each order of axes that its signature allows, and
/// with its LSE in either base. From then on it is held to what fits, and replays are told.
void find_way_of_calling(Session& session, const Pins& pins);
/// For a plain case of its kind. Nothing for the case file of a run, whose replay says how to call.
std::optional<Pins> pins_like(const SavedCase& saved);

}  // namespace attn
