#pragma once

#include "commands/session.hpp"

namespace attn {

/// What racecheck and synccheck report of one call on the case.
std::vector<Note> ask_race_tools(Session& session, Trial trial);

}  // namespace attn
