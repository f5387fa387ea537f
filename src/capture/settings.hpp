#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

namespace attn::capture {

/// Forward calls from `begin` up to, but not including, `end`.
struct CallRange {
  int64_t begin = 0;
  int64_t end = 0;

  bool empty() const { return begin >= end; }
  bool holds(int64_t number) const { return number >= begin && number < end; }
};

/// What a watched process is to do. It reaches the process, and its children, in their environment.
struct Settings {
  std::filesystem::path journals;  ///< The run's private folder. Empty when nothing is being captured.
  std::filesystem::path out = "attn-check-out";
  bool sync = false;
  CallRange calls;
  int64_t verify = 0;
  int64_t max_dump = int64_t{1} << 30;

  std::map<std::string, std::string> to_environment() const;
  static Settings from_environment();
};

}  // namespace attn::capture
