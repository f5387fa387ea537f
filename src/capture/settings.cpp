#include "capture/settings.hpp"

#include <fmt/format.h>

#include <sstream>

#include "core/environment.hpp"

namespace attn::capture {

std::map<std::string, std::string> Settings::to_environment() const {
  return {{"ATTN_CHECK_CAPTURE", journals},
          {"ATTN_CHECK_CAPTURE_OUT", out},
          {"ATTN_CHECK_CAPTURE_MODE",
           fmt::format("{:d} {} {} {} {}", sync, calls.begin, calls.end, verify, max_dump)}};
}

Settings Settings::from_environment() {
  Settings s{variable("ATTN_CHECK_CAPTURE"), variable("ATTN_CHECK_CAPTURE_OUT")};
  std::istringstream(variable("ATTN_CHECK_CAPTURE_MODE")) >> s.sync >> s.calls.begin >> s.calls.end >>
      s.verify >> s.max_dump;
  return s;
}

}  // namespace attn::capture
