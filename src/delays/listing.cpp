#include "delays/listing.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <regex>
#include <utility>

#include "core/error.hpp"
#include "io/memory_file.hpp"
#include "io/process.hpp"

namespace attn::delays {
namespace {

constexpr double kMostSeconds = 40;

/// Whether the instruction comes from the same `depth` outermost calls.
bool is_within(const Instruction& instruction, const std::vector<SourceLine>& lines, size_t depth) {
  return instruction.lines.size() >= depth &&
         std::equal(lines.rbegin(), lines.rbegin() + static_cast<int64_t>(depth), instruction.lines.rbegin());
}

/// The outermost line would be the kernel's call of its body, and the innermost a helper that all waits
/// share. Between them lies the first call that is small and does one thing.
size_t telling_line(const Listing& listing, const std::vector<SourceLine>& lines,
                    const std::vector<uint64_t>& sites) {
  for (size_t depth = 1; depth < lines.size(); ++depth) {
    const auto size = std::ranges::count_if(
        listing, [&](const auto& entry) { return is_within(entry.second, lines, depth); });
    const bool does_more = std::ranges::any_of(sites, [&](uint64_t site) {
      const auto other = listing.find(site);
      return other != listing.end() && is_within(other->second, lines, depth) &&
             other->second.lines[0] != lines[0];
    });
    if (!does_more && 4 * size <= std::ssize(listing)) return lines.size() - depth;
  }
  return 0;
}

}  // namespace

Listing read_listing(std::istream& text, const std::string& kernel) {
  static const std::regex source(R"re(^\s*//## File "(.*?)", line (\d{1,9}))re");
  static const std::regex code(R"(^\s*/\*([0-9a-f]{4,8})\*/\s+(.*\S)\s*;)");
  Listing listing;
  std::vector<SourceLine> lines;
  bool is_wanted = false;
  bool follows_code = true;
  for (std::string line; std::getline(text, line);) {
    if (line.starts_with(".text.")) is_wanted = line == ".text." + kernel + ":";
    if (!is_wanted) continue;
    if (std::smatch found; std::regex_search(line, found, source)) {
      if (std::exchange(follows_code, false)) lines.clear();
      lines.push_back({std::filesystem::path(found.str(1)).lexically_normal(), std::stol(found[2])});
    } else if (std::regex_search(line, found, code)) {
      follows_code = true;
      listing[std::stoul(found[1], nullptr, 16)] = {found[2], lines};
    }
  }
  return listing;
}

Listing disassemble(const std::string& disassembler, const std::string& cubin, const std::string& kernel) {
  if (disassembler.empty()) throw Inconclusive("nvdisasm is not installed: pip install 'attn-check[delays]'");
  const MemoryFile input;
  const MemoryFile output;
  const MemoryFile warnings;
  std::ofstream(input.path(), std::ios::binary) << cubin;
  const auto ending =
      Process({.words = {disassembler, "-c", "-gi", "-ndf", input.path()},
               .descriptors = {{STDOUT_FILENO, output.get()}, {STDERR_FILENO, warnings.get()}}})
          .wait_for(kMostSeconds);
  if (!ending) throw Inconclusive("nvdisasm takes too long over the kernel's module");
  if (ending->shell_code() != 0)
    throw Inconclusive(fmt::format("{} ends with {}", disassembler, ending->describe()));
  std::ifstream text(output.path());
  return read_listing(text, kernel);
}

SiteLocation location_in(const Listing& listing, uint64_t offset, const std::vector<uint64_t>& sites) {
  const auto found = listing.find(offset);
  if (found == listing.end()) return {.obstacle = "nvdisasm does not list the instruction"};
  const auto& [text, lines] = found->second;
  if (lines.empty()) return {.instruction = text, .obstacle = "the kernel was compiled without -lineinfo"};
  return {text, lines, telling_line(listing, lines, sites)};
}

}  // namespace attn::delays
