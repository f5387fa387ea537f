#include "sanitizer/false_reports.hpp"

#include <fmt/format.h>

#include <array>

#include "sanitizer/installation.hpp"

namespace attn::sanitizer {
namespace {

struct FalseReport {
  Code code;
  Release fixed_in;
  TmaUse needs;
  const char* what;
};

constexpr std::array kFalseReports{
    // The memory that a library's kernel stores is read by any other.
    FalseReport{
        Code::stale_read, {2026, 1}, TmaUse::in_libraries, "memory that TMA has written as unwritten"},
    FalseReport{
        Code::race, {2026, 3}, TmaUse::own, "races around the mbarriers on which TMA copies complete"}};

}  // namespace

void doubt_if_listed_as_false(Finding& finding, const std::string& version, const Outcome& run) {
  const std::optional<Release> release = release_of(version);
  for (const FalseReport& listed : kFalseReports) {
    if (finding.code != listed.code || !release || *release >= listed.fixed_in || run.tma < listed.needs)
      continue;
    finding.code = Code::suspect;
    finding.notes.push_back(
        {"doubt",
         fmt::format("the program uses TMA, and compute-sanitizer before {}.{} can report {}; this is {}",
                     listed.fixed_in.first, listed.fixed_in.second, listed.what, version)});
  }
}

}  // namespace attn::sanitizer
