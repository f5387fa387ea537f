#include "report/holds.hpp"

#include <cxxabi.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <bit>
#include <filesystem>
#include <memory>

#include "core/text.hpp"

namespace attn {
namespace {

/// "0", "2", "4 to 7"
std::vector<std::string> ranges_in(uint32_t bits) {
  std::vector<std::string> ranges;
  for (uint64_t rest = bits; rest != 0;) {
    const int first = std::countr_zero(rest);
    const int count = std::countr_one(rest >> first);
    const int taken = count > 2 ? count : 1;
    ranges.push_back(taken > 1 ? fmt::format("{} to {}", first, first + taken - 1) : std::to_string(first));
    rest = rest >> (first + taken) << (first + taken);
  }
  return ranges;
}

/// Without its parameters, and the template arguments that can fill a page.
std::string plain_name(const std::string& mangled) {
  const std::unique_ptr<char, void (*)(void*)> full(
      mangled.starts_with("_Z") ? abi::__cxa_demangle(mangled.c_str(), nullptr, nullptr, nullptr) : nullptr,
      std::free);
  std::string name = full ? full.get() : mangled;
  if (name.starts_with("void ")) name.erase(0, 5);
  constexpr std::string_view kAnonymous = "(anonymous namespace)::";
  if (const size_t at = name.find(kAnonymous); at != std::string::npos) name.erase(at, kAnonymous.size());
  return name.substr(0, name.find_first_of("<("));
}

std::string short_form(const SourceLine& source) {
  return fmt::format("{}:{}", std::filesystem::path(source.file).filename().string(), source.line);
}

std::string offset_form(const HoldSite& site) {
  return fmt::format("{}+{:#x}", plain_name(site.kernel), site.offset);
}

std::optional<const char*> words_for_blocks(uint32_t blocks) {
  if (blocks == kAllBlocks) return "";
  if (blocks == kEvenBlocks) return " of the even blocks";
  if (blocks == ~kEvenBlocks) return " of the odd blocks";
  return std::nullopt;
}

/// "warp 2 is held after the barrier at forward.cuh:78"
std::string clause_for(const Hold& hold, const SiteLocation& location) {
  const bool is_one = std::has_single_bit(hold.warps);
  const std::string who = fmt::format("{} {}{}", is_one ? "warp" : "warps", listed(ranges_in(hold.warps)),
                                      words_for_blocks(hold.blocks).value_or(" of some blocks"));
  const std::string where =
      location.lines.empty() ? offset_form(hold.site) : short_form(location.lines[location.telling]);
  const char* how = words_of(hold.site.point).phrase;
  if (hold.site.point == HoldPoint::landing)
    return fmt::format("the cp.async of {} at {} lands {}", who, where, how);
  return fmt::format("{} {} held {} at {}", who, is_one ? "is" : "are", how, where);
}

std::string details_of(const Hold& hold, const SiteLocation& location) {
  std::string text = "at " + offset_form(hold.site);
  if (hold.site.point != HoldPoint::landing) text = fmt::format("for {} µs {}", hold.microseconds, text);
  if (!location.instruction.empty()) text += ": " + location.instruction;
  if (!words_for_blocks(hold.blocks))
    text += fmt::format("\nin blocks {} of every 32", listed(ranges_in(hold.blocks)));
  std::vector<std::string> chain;
  chain.reserve(location.lines.size());
  for (const SourceLine& source : location.lines) chain.push_back(short_form(source));
  if (chain.size() > 1) text += fmt::format("\n{}", fmt::join(chain, ", inlined at "));
  return text;
}

}  // namespace

void word_holds(Finding& finding, const Observation& observation) {
  const std::vector<Hold> holds = observation.holds();
  std::vector<std::string> clauses;
  std::vector<Note> notes;
  for (size_t i = 0; i < holds.size(); ++i) {
    const SiteLocation location =
        i < observation.locations.size() ? observation.locations[i] : SiteLocation{};
    clauses.push_back(clause_for(holds[i], location));
    notes.push_back({"held", details_of(holds[i], location)});
    if (!location.lines.empty()) {
      const SourceLine& source = location.lines[location.telling];
      notes.push_back({"source", fmt::format("{}:{}", source.file, source.line)});
    } else if (!location.obstacle.empty()) {
      notes.push_back({"source", "not known, since " + location.obstacle});
    }
  }
  const int64_t runs = observation.reruns.runs - 1;
  const std::string effect =
      observation.fatal ? finding.message + ","
                        : fmt::format("{} is wrong in {} of {}", finding.tensor,
                                      std::min(observation.reruns.wrong, runs), counted(runs, "run"));
  finding.message = fmt::format("{} when {}", effect, listed(clauses));
  std::erase_if(finding.notes, [](const Note& note) { return note.label == "rate"; });
  finding.notes.insert(finding.notes.begin(), notes.begin(), notes.end());
}

}  // namespace attn
