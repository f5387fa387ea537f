#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "plugin/attn_check.h"

namespace attn {

/// One of our own, with or without a +VARIANT.
bool is_shipped(const std::string& name);
/// `torch:NAME`, `py:MODULE:FUNCTION` and `FILE.py:FUNCTION` need a Python interpreter to run in.
bool needs_python(const std::string& name);

/// Loads a kernel of the folder `shipped` or a user's library, either with an optional +VARIANT. It stays
/// loaded. Throws InputError, or Inconclusive for a shipped kernel that this build lacks.
AttnKernel load_kernel(const std::string& name, const std::filesystem::path& shipped);

/// The names of the kernels in that folder.
std::vector<std::string> shipped_kernels(const std::filesystem::path& shipped);

/// A table of any release as one of this release. Throws InputError if it lacks what every kernel needs.
AttnKernel checked_table(const AttnKernel& table, const std::string& name);

}  // namespace attn
