#pragma once

// Finds compute-sanitizer, and tells whether it can be used.

#include <optional>
#include <string>
#include <utility>

namespace attn::sanitizer {

using Release = std::pair<int, int>;  ///< The year, and the number within it.
std::optional<Release> release_of(const std::string& version);

/// `stated` if it is not empty. Throws Inconclusive.
std::string find_sanitizer(const std::string& stated);
/// As "2025.3.1.0", or "unknown". Throws Inconclusive if that release lacks flags that a run needs.
std::string usable_version(const std::string& sanitizer);

}  // namespace attn::sanitizer
