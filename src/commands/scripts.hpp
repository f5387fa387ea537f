#pragma once

#include <filesystem>

#include "commands/session.hpp"
#include "runner/crew.hpp"

namespace attn {

/// A standalone script for one finding.
struct Script {
  std::filesystem::path path;
  std::string source;
  ScriptGoal goal;
  Trial trial;
  std::optional<std::string> obstacle = "the run was interrupted before it could be tried";
};

/// Writes each and runs it. One that shows its fault loses its obstacle, and the others are removed again.
void try_scripts(Session& session, Crew& crew, const std::vector<Script*>& scripts);
/// Gives the finding its script, or the reason why it has none.
void hand_over(const Script& script, Finding& finding);

}  // namespace attn
