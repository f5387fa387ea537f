#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "repro/script.hpp"

namespace attn {

/// Writes a standalone script and runs it. Unless it shows its fault, it is removed again, and the reason is
/// returned.
std::optional<std::string> try_script(const std::filesystem::path& path, const std::string& source,
                                      const ScriptGoal& goal, const std::string& python);

}  // namespace attn
