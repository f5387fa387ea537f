#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "report/formats.hpp"
#include "report/markup.hpp"
#include "report/wording.hpp"
#include "trial/delays.hpp"

namespace attn {
namespace {

namespace fs = std::filesystem;

/// Of "PATH:LINE" or "PATH:LINE in FUNCTION". The path may hold colons and spaces too.
std::optional<SourceLine> parse_source_line(std::string_view text) {
  const size_t colon = text.rfind(':');
  if (colon == std::string_view::npos || colon == 0) return std::nullopt;
  int64_t line = 0;
  const char* end = text.data() + text.size();
  const std::string_view rest(std::from_chars(text.data() + colon + 1, end, line).ptr, end);
  if (line < 1 || !(rest.empty() || rest.starts_with(" in "))) return std::nullopt;
  return SourceLine{fs::path(text.substr(0, colon)).lexically_normal(), line};
}

/// Innermost first.
std::vector<SourceLine> source_lines_of(const Finding& finding) {
  std::vector<SourceLine> lines;
  const auto add = [&](const std::string& text) {
    if (const auto parsed = parse_source_line(text)) lines.push_back(*parsed);
  };
  for (const Note& note : finding.notes) {
    if (note.label == "source") add(note.text);
  }
  if (finding.where) std::for_each(finding.where->stack.rbegin(), finding.where->stack.rend(), add);
  return lines;
}

/// GitHub shows an annotation beside the code only if its file is in the repository, so a frame there goes
/// before one in a library.
std::optional<SourceLine> line_to_mark(const Finding& finding, const fs::path& workspace) {
  const std::vector<SourceLine> lines = source_lines_of(finding);
  for (const auto& [file, line] : lines) {
    const fs::path inside = fs::path(file).lexically_relative(workspace);
    if (!inside.empty() && *inside.begin() != ".." &&
        std::count(inside.begin(), inside.end(), "site-packages") == 0)
      return SourceLine{inside, line};
  }
  if (lines.empty()) return std::nullopt;
  return lines.front();
}

/// `printable` leaves no carriage return.
std::string percent_encoded(std::string_view text, std::string_view special) {
  std::string encoded;
  for (const char letter : printable(text)) {
    if (special.find(letter) == std::string_view::npos) {
      encoded += letter;
    } else {
      encoded += fmt::format("%{:02X}", static_cast<int>(letter));
    }
  }
  return encoded;
}

std::string as_message(std::string_view text) { return percent_encoded(text, "%\n"); }
std::string as_property(std::string_view text) { return percent_encoded(text, "%\n:,"); }

}  // namespace

std::string render_annotations(const Report& report, const fs::path& workspace) {
  std::string text;
  for (const Finding& finding : report.findings) {
    const auto source = line_to_mark(finding, workspace);
    if (finding.accepted || !source) continue;
    text += fmt::format("::{} file={},line={},title={}::{}\n",
                        report.strict || finding.is_error() ? "error" : "warning", as_property(source->file),
                        source->line,
                        as_property(fmt::format("attn-check {}: {}", report.command, name_of(finding.code))),
                        as_message(details_of(finding)));
  }
  return text;
}

}  // namespace attn
