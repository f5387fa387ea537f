#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "core/text.hpp"
#include "report/formats.hpp"
#include "report/markup.hpp"
#include "report/pictures.hpp"
#include "report/wording.hpp"

namespace attn {
namespace {

constexpr size_t kMapLines = 4;
constexpr size_t kMapCells = 64;
constexpr size_t kMaskRows = 8;
constexpr size_t kMaskKeys = 32;
constexpr size_t kRefusalsShown = 5;
constexpr size_t kNarrowestLabel = 6;

constexpr const char* kRed = "1;31";
constexpr const char* kGreen = "1;32";
constexpr const char* kYellow = "1;33";
constexpr const char* kCyan = "36";

char mark_of(float ratio) {
  if (std::isinf(ratio)) return '!';
  if (ratio > 10) return 'X';
  return ratio > 1 ? 'x' : '.';
}

/// Nothing where one cell would say no more than the headline does.
std::string draw(const HeatMap& whole) {
  const HeatMap map = fit(whole, kMapLines, kMapCells);
  if (map.ratios.empty() || map.ratios.size() * map.ratios[0].size() < 2) return {};
  size_t width = 0;
  for (const std::string& label : map.labels) width = std::max(width, label.size());
  std::string lines;
  for (size_t line = 0; line < map.labels.size(); ++line) {
    lines += fmt::format("\n{:<{}}  ", map.labels[line], width);
    for (const float ratio : map.ratios[line]) lines += mark_of(ratio);
  }
  if (whole.labels.size() > map.labels.size()) {
    lines += fmt::format("\nand {} more, none worse", whole.labels.size() - map.labels.size());
  }
  // The key names only the marks that are there.
  std::string caption =
      fmt::format("{}, {} to a mark", counted(map.rows, "row"), with_commas(map.rows_per_cell));
  for (const std::string_view meaning : {"x beyond the allowance", "X over 10 times it", "! not finite"}) {
    const auto shows = [&](const std::vector<float>& line) {
      return std::ranges::count(line, meaning[0], mark_of) > 0;
    };
    if (std::ranges::any_of(map.ratios, shows)) caption += fmt::format("; {}", meaning);
  }
  return caption + lines;
}

std::string draw(const MaskPicture& whole) {
  const MaskPicture mask = crop(whole, kMaskRows, kMaskKeys);
  if (mask.expected.empty()) return {};
  const size_t keys = mask.expected[0].size();
  const size_t width = std::max(keys, std::string_view("expected").size());
  const size_t digits = std::to_string(mask.first_row + std::ssize(mask.expected) - 1).size();
  std::string text = fmt::format("{}{}{}; # seen, + extra, - missing\n    {:{}}  {:<{}}  recovered",
                                 mask.label, mask.label.empty() ? "" : ", ",
                                 range_of("key", mask.first_key, std::ssize(mask.expected[0])), "", digits,
                                 "expected", width);
  for (size_t row = 0; row < mask.expected.size(); ++row) {
    std::string expected;
    std::string recovered;
    for (size_t key = 0; key < keys; ++key) {
      expected += mask.expected[row][key] == '1' ? '#' : '.';
      recovered += ".#+-"[static_cast<int>(sight_of(mask.expected[row][key], mask.recovered[row][key]))];
    }
    text += fmt::format("\nrow {:>{}}  {:<{}}  {}", mask.first_row + static_cast<int64_t>(row), digits,
                        expected, width, recovered);
  }
  return text;
}

std::string describe(const Figures& figures) {
  std::string text =
      fmt::format("error up to {} of the typical allowance ({} of the norm), {} of the worst-case one",
                  multiple(figures.typical), percent(figures.allowance), multiple(figures.worst));
  if (figures.unchecked > 0) {
    text += fmt::format("; {} of {} unchecked", with_commas(figures.unchecked),
                        counted(figures.elements, "element"));
  }
  return text;
}

void add_refusals(std::vector<Note>& notes, const std::map<std::string, int64_t>& refusals) {
  std::vector<std::pair<int64_t, std::string>> commonest;
  commonest.reserve(refusals.size());
  for (const auto& [reason, count] : refusals) commonest.emplace_back(-count, reason);
  std::ranges::sort(commonest);
  for (size_t i = 0; i < std::min(commonest.size(), kRefusalsShown); ++i) {
    const auto& [negated, reason] = commonest[i];
    notes.push_back({"refused", fmt::format("{} ({})", reason, counted(-negated, "time"))});
  }
  if (commonest.size() > kRefusalsShown) {
    notes.push_back({"refused", fmt::format("for {}, which --json and --html list",
                                            counted(std::ssize(commonest) - kRefusalsShown, "more reason"))});
  }
}

std::vector<Note> what_ran(const Report& report) {
  std::vector<Note> notes = report.results;
  if (report.command != "audit") {
    for (const Figures& figures : report.coverage.tensors)
      notes.push_back({figures.tensor, describe(figures)});
  } else if (!report.coverage.tensors.empty() && std::ranges::none_of(report.findings, &Finding::is_error)) {
    // They are of its ordinary cases alone, and would seem to contradict an error in another.
    std::vector<std::string> shares;
    shares.reserve(report.coverage.tensors.size());
    for (const Figures& of : report.coverage.tensors)
      shares.push_back(of.tensor + " " + multiple(of.typical));
    notes.push_back({"errors", fmt::format("up to {} of the typical allowance", listed(shares))});
  }
  if (report.command == "audit" && !report.coverage.largest.empty())
    notes.push_back({"largest", largest_sizes(report.coverage)});
  std::vector<std::string> probes;
  probes.reserve(report.coverage.probes.size());
  for (const auto& [name, tally] : report.coverage.probes) {
    probes.push_back(fmt::format("{} {}", name, with_commas(tally.judged)));
  }
  if (!probes.empty() && report.command != "sanitize") {
    notes.push_back({"probes", fmt::format("{}", fmt::join(probes, ", "))});
  }
  add_refusals(notes, report.coverage.refusals);
  for (const std::string& sentence : report.assumed) notes.push_back({"assumed", sentence});
  for (const std::string& id : report.fixed) notes.push_back({"fixed", fixed_sentence(report, id)});
  for (const std::string& reason : report.inconclusive) notes.push_back({"unknown", reason});
  const std::vector<std::string> open = report.coverage.unanswered();
  if (report.verdict() == Verdict::inconclusive && !report.coverage.is_cut_short()) {
    for (const std::string& question : open) notes.push_back({"open", question});
  } else if (!open.empty() && (report.verdict() == Verdict::fail || report.shard)) {
    notes.push_back({"open", listed(open)});
  }
  return notes;
}

class Page {
 public:
  explicit Page(bool colour) : colour_(colour) {}
  const std::string& text() const { return text_; }

  void headline(const std::string& lead, const char* style, const std::string& rest) {
    text_ += paint(lead, style) + ": ";
    hang(rest, 2);
  }

  void table(const std::vector<Note>& notes, size_t indent) {
    size_t width = kNarrowestLabel;
    for (const Note& note : notes) width = std::max(width, note.label.size());
    for (const Note& note : notes) {
      text_ += std::string(indent, ' ') + paint(printable(note.label), kCyan);
      text_ += std::string(width + 1 - note.label.size(), ' ');
      hang(note.text, indent + width + 1);
    }
  }

  void gap() { text_ += '\n'; }

 private:
  std::string paint(const std::string& text, const char* style) const {
    return colour_ ? fmt::format("\033[{}m{}\033[0m", style, text) : text;
  }

  /// Later lines are indented, so that a kernel's message cannot pass for a line of ours.
  void hang(const std::string& text, size_t indent) {
    for (const char letter : printable(text.substr(0, text.find_last_not_of('\n') + 1))) {
      text_ += letter;
      if (letter == '\n') text_.append(indent, ' ');
    }
    text_ += '\n';
  }

  bool colour_;
  std::string text_;
};

void print_headline(Page& page, const Finding& finding, const std::string& text) {
  const char* style = finding.is_error() ? kRed : kYellow;
  page.headline(fmt::format("{}[{}]", standing_of(finding), name_of(finding.code)),
                finding.accepted ? kCyan : style, text);
}

void print(Page& page, const Finding& finding) {
  print_headline(page, finding, finding.message);
  std::vector<Note> notes = evidence_of(finding);
  if (finding.heat_map) notes.push_back({"map", draw(*finding.heat_map)});
  if (finding.mask) notes.push_back({"mask", draw(*finding.mask)});
  std::erase_if(notes, [](const Note& note) { return note.text.empty(); });
  for (const Note& note : advice_of(finding)) notes.push_back(note);
  page.table(notes, 2);
  page.gap();
}

}  // namespace

std::string render_terminal(const Report& report, bool colour) {
  Page page(colour);
  // A lone finding's headline is its own summary.
  if (report.findings.size() > 1 || (!report.findings.empty() && report.findings[0].accepted)) {
    for (const Finding& finding : report.findings) print_headline(page, finding, summary_of(finding));
    page.gap();
  }
  for (const Finding& finding : report.findings) {
    if (!finding.accepted) print(page, finding);
  }
  page.table(what_ran(report), 0);
  const Verdict verdict = report.verdict();
  const char* style = verdict == Verdict::fail ? kRed : kYellow;
  page.headline(std::string(name_of(verdict)), verdict == Verdict::pass ? kGreen : style,
                verdict_details(report));
  return page.text();
}

}  // namespace attn
