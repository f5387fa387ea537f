#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "core/text.hpp"
#include "report/explain.hpp"
#include "report/formats.hpp"
#include "report/markup.hpp"
#include "report/pictures.hpp"
#include "report/wording.hpp"

namespace attn {
namespace {

constexpr size_t kMapLines = 32;
constexpr size_t kMapCells = 128;
constexpr size_t kMaskSide = 128;
constexpr size_t kMaskPixels = 3 * kMaskSide;
constexpr size_t kLargestCell = 24;

constexpr std::string_view kStyle = R"(
:root { color-scheme: light dark; --page: #fff; --ink: #1c2330; --faint: #5b6575; --line: #d9dee6;
  --tint: #f3f5f8; --red: #b3261e; --amber: #8a5a00; --green: #1a7340; --quiet: #e3e9f0; --seen: #7c93b0 }
@media (prefers-color-scheme: dark) { :root { --page: #14181f; --ink: #e3e7ee; --faint: #9aa5b5;
  --line: #333c4a; --tint: #1d232d; --red: #ff8a80; --amber: #f0bd5c; --green: #6fd49a; --quiet: #28313e } }
body { max-width: 64rem; margin: 2rem auto; padding: 0 1rem; background: var(--page); color: var(--ink);
  font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { font-size: 1.5rem; margin: 0 } h2 { font-size: 1.15rem; margin: 2rem 0 .5rem }
h3 { font-size: 1rem; margin: 0 0 .5rem; white-space: pre-wrap }
.fail, .error { --tone: var(--red) } .inconclusive, .warning { --tone: var(--amber) }
.pass { --tone: var(--green) } .accepted { --tone: var(--faint) }
b { color: var(--tone) } #verdict { font-size: 1.1rem; margin: .25rem 0 }
article { border: 1px solid var(--line); border-left: 4px solid var(--tone); border-radius: 4px;
  padding: .75rem 1rem; margin: 1rem 0 }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .15rem 1rem; margin: .5rem 0 }
dt, th, figcaption, summary, .key { color: var(--faint); font-weight: normal }
dd, li, details p { margin: 0; white-space: pre-wrap } summary { cursor: pointer; font-size: .85rem }
.commands dd { font: .85rem/1.7 ui-monospace, monospace; background: var(--tint); padding: 0 .4rem;
  user-select: all }
table { border-collapse: collapse; margin: .75rem 0; font-variant-numeric: tabular-nums }
th, td { border-bottom: 1px solid var(--line); padding: .2rem 0 .2rem 2rem; text-align: right }
th { overflow-wrap: normal }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
.tables { display: flex; flex-wrap: wrap; align-items: start; gap: 0 3rem } .tables > div { flex: 1 30rem }
figure { margin: 1rem 0; font-size: .85rem }
.map { display: grid; grid-template-columns: max-content 1fr; gap: 1px .6rem; margin: .4rem 0;
  line-height: 16px }
.cells, .axis { display: flex } .cells i { flex: 1 } .axis { justify-content: space-between }
.key { display: flex; flex-wrap: wrap; gap: 0 1rem }
.key i { display: inline-block; width: .8em; height: .8em; margin-right: .3em }
.pair { display: grid; grid-template-columns: repeat(2, minmax(0, max-content)); gap: 0 1.5rem; margin: .4rem 0 }
svg { max-width: 100%; shape-rendering: crispEdges }
path { stroke: var(--page); vector-effect: non-scaling-stroke }
.h0, .m0 { background: var(--quiet); fill: var(--quiet) } .h1 { background: #f6cf65 }
.h2 { background: #f08a3c } .h3 { background: #cf3b2b } .h4 { background: #821321 } .h5 { background: #7b4fd6 }
.m1 { background: var(--seen); fill: var(--seen) } .m2 { background: #e02d1b; fill: #e02d1b }
.m3 { background: #f5b301; fill: #f5b301 }
)";

using Row = std::vector<std::string>;

std::string element(std::string_view tag, const std::string& text) {
  return fmt::format("<{0}>{1}</{0}>", tag, escaped(text));
}

std::string definitions(const std::vector<Note>& notes, const char* style = "") {
  std::string html;
  for (const Note& note : notes) html += element("dt", note.label) + element("dd", note.text);
  return html.empty() ? "" : fmt::format("<dl class=\"{}\">{}</dl>\n", style, html);
}

std::string list(const std::vector<std::string>& items) {
  std::string html;
  for (const std::string& item : items) html += element("li", item);
  return html.empty() ? "" : "<ul>" + html + "</ul>\n";
}

/// The first row holds the headings.
std::string table(const std::vector<Row>& rows) {
  if (rows.size() < 2) return {};
  std::string html = "<table>";
  for (const Row& row : rows) {
    html += "<tr>";
    for (const std::string& cell : row) html += element(&row == rows.data() ? "th" : "td", cell);
    html += "</tr>\n";
  }
  return html + "</table>\n";
}

std::string section(const char* title, const std::string& html) {
  return html.empty() ? "" : fmt::format("<section>{}\n{}</section>\n", element("h2", title), html);
}

std::string colour_key(char family, const std::vector<std::string>& meanings) {
  std::string html = "<div class=\"key\">";
  for (size_t i = 0; i < meanings.size(); ++i) {
    html += fmt::format("<span><i class=\"{}{}\"></i>{}</span>", family, i, meanings[i]);
  }
  return html + "</div>";
}

int heat_of(float ratio) {
  constexpr std::array kSteps{1.0F, 3.0F, 10.0F, 100.0F};
  return std::isinf(ratio) ? 5 : static_cast<int>(std::ranges::lower_bound(kSteps, ratio) - kSteps.begin());
}

std::string draw(const HeatMap& whole) {
  const HeatMap map = fit(whole, kMapLines, kMapCells);
  if (map.labels.empty() || map.labels.size() * map.ratios[0].size() < 2) return {};
  std::string html = "<figure class=\"heat-map\"><figcaption>Largest error over allowance, by head and row";
  if (map.labels.size() < whole.labels.size()) {
    html += fmt::format(" (the worst {} of {})", map.labels.size(), whole.labels.size());
  }
  html += "</figcaption><div class=\"map\">\n";
  for (size_t line = 0; line < map.labels.size(); ++line) {
    html += element("span", map.labels[line]) + "<div class=\"cells\">";
    for (size_t cell = 0; cell < map.ratios[line].size(); ++cell) {
      const float ratio = map.ratios[line][cell];
      html += fmt::format(R"(<i class="h{}" title="{}: {}"></i>)", heat_of(ratio), rows_of(map, cell),
                          std::isinf(ratio) ? "not finite" : fmt::format("{:.3g}x", ratio));
    }
    html += "</div>\n";
  }
  html += fmt::format("<span></span><div class=\"axis\"><span>row 0</span><span>row {}</span></div></div>",
                      with_commas(map.rows - 1));
  return html + colour_key('h', {"within", "to 3x", "to 10x", "to 100x", "beyond", "not finite"}) +
         "</figure>\n";
}

/// One rectangle for each run of keys with the same fate.
std::string draw(const std::vector<std::string>& expected, const std::vector<std::string>& recovered) {
  const size_t keys = expected[0].size();
  const size_t rows = expected.size();
  const size_t cell = std::min(kLargestCell, kMaskPixels / std::max(keys, rows));
  std::string svg =
      fmt::format(R"(<svg viewBox="0 0 {} {}" width="{}" role="img">)", keys, rows, keys * cell);
  for (size_t row = 0; row < rows; ++row) {
    const auto sight = [&](size_t key) { return sight_of(expected[row][key], recovered[row][key]); };
    for (size_t begin = 0, end = 0; begin < keys; begin = end) {
      while (end < keys && sight(end) == sight(begin)) ++end;
      svg += fmt::format(R"(<rect class="m{}" x="{}" y="{}" width="{}" height="1"/>)",
                         static_cast<int>(sight(begin)), begin, row, end - begin);
    }
  }
  if (cell >= kLargestCell / 3) {
    std::string lines;
    for (size_t key = 1; key < keys; ++key) lines += fmt::format("M{} 0v{}", key, rows);
    for (size_t row = 1; row < rows; ++row) lines += fmt::format("M0 {}h{}", row, keys);
    svg += fmt::format(R"(<path d="{}"/>)", lines);
  }
  return svg + "</svg>\n";
}

std::string draw(const MaskPicture& whole) {
  const MaskPicture mask = crop(whole, kMaskSide, kMaskSide);
  if (mask.expected.empty()) return {};
  const std::string caption =
      fmt::format("Mask{}{}: {}, {} across", mask.label.empty() ? "" : " of ", mask.label,
                  range_of("row", mask.first_row, std::ssize(mask.expected)),
                  range_of("key", mask.first_key, std::ssize(mask.expected[0])));
  return fmt::format(
      "<figure class=\"mask\">{}<div class=\"pair\"><span>expected</span><span>recovered</span>{}{}</div>{}"
      "</figure>\n",
      element("figcaption", caption), draw(mask.expected, mask.expected), draw(mask.expected, mask.recovered),
      colour_key('m', {"hidden", "seen", "seen, but must be hidden", "hidden, but must be seen"}));
}

/// One line for each layer, coloured by the growth since its first step.
std::string draw(const std::vector<Peaks>& layers, size_t tensor) {
  constexpr std::array kGrowth{1.5F, 3.0F, 10.0F, 100.0F};
  std::set<int64_t> steps;
  for (const Peaks& layer : layers) steps.insert(layer.steps.begin(), layer.steps.end());
  if (steps.size() < 2) return {};
  std::string html = fmt::format(
      "<figure class=\"history\"><figcaption>Largest |{}|, by layer and step</figcaption><div "
      "class=\"map\">\n",
      name_of(static_cast<Role>(tensor)));
  for (const Peaks& layer : layers) {
    const std::vector<float>& peaks = layer.largest.at(tensor);
    html += element("span", layer.module) + "<div class=\"cells\">";
    for (const int64_t step : steps) {
      const size_t at = std::ranges::lower_bound(layer.steps, step) - layer.steps.begin();
      html += at >= std::min(peaks.size(), layer.steps.size())
                  ? "<i></i>"
                  : fmt::format(R"(<i class="h{}" title="step {}: {:.3g}"></i>)",
                                std::ranges::lower_bound(kGrowth, peaks[at] / peaks[0]) - kGrowth.begin(),
                                layer.steps[at], peaks[at]);
    }
    html += "</div>\n";
  }
  html += fmt::format("<span></span><div class=\"axis\"><span>step {}</span><span>step {}</span></div></div>",
                      with_commas(*steps.begin()), with_commas(*steps.rbegin()));
  return html + colour_key('h', {"to 1.5x the first", "to 3x", "to 10x", "to 100x", "beyond"}) +
         "</figure>\n";
}

std::string card(const Finding& finding) {
  std::string html =
      fmt::format("<article class=\"{0}\" id=\"{1}\"><h3><b>{0}[{2}]</b> {3}</h3>\n", standing_of(finding),
                  finding.id(), name_of(finding.code), escaped(finding.message));
  html += definitions(evidence_of(finding));
  if (finding.heat_map) html += draw(*finding.heat_map);
  if (finding.mask) html += draw(*finding.mask);
  for (size_t tensor = 0; tensor < 3; ++tensor) html += draw(finding.history, tensor);
  html += definitions(advice_of(finding), "commands");
  const Explanation about = explanation_of(finding.code);
  return html + fmt::format("<details><summary>What {} means</summary>{}</details></article>\n",
                            name_of(finding.code),
                            element("p", fmt::format("{} {}\nIts id in a baseline is {}.", about.meaning,
                                                     about.advice, finding.id())));
}

std::string summary(const std::vector<Finding>& findings) {
  std::string html;
  for (const Finding& finding : findings) {
    html +=
        fmt::format("<li class=\"{0}\"><a href=\"#{1}\"><b>{0}[{2}]</b></a> {3}</li>\n", standing_of(finding),
                    finding.id(), name_of(finding.code), escaped(summary_of(finding)));
  }
  return html.empty() ? "" : "<ol id=\"summary\">" + html + "</ol>\n";
}

Row row_of(const std::string& name, const Tally& tally) {
  return {name, with_commas(tally.judged), with_commas(tally.refused)};
}

std::string coverage_tables(const Report& report) {
  const Coverage& coverage = report.coverage;
  std::vector<Row> passes{{"Pass", "Judged", "Refused"}};
  if (coverage.forward != Tally{} || coverage.backward != Tally{}) {
    passes.push_back(row_of("forward", coverage.forward));
    passes.push_back(row_of("backward", coverage.backward));
  }
  std::vector<Row> probes{{report.command == "sanitize" ? "Tool" : "Probe", "Judged", "Refused"}};
  for (const auto& [name, tally] : coverage.probes) probes.push_back(row_of(name, tally));
  std::vector<Row> tensors{{report.command == "audit" ? "In ordinary cases" : "Tensor", "Error / typical",
                            "Error / worst case", "Allowance / norm", "Elements", "Unchecked"}};
  tensors.reserve(1 + coverage.tensors.size());
  for (const Figures& of : coverage.tensors) {
    tensors.push_back({of.tensor, multiple(of.typical), multiple(of.worst), percent(of.allowance),
                       with_commas(of.elements), with_commas(of.unchecked)});
  }
  std::vector<Row> refusals{{"Refused because", "Times"}};
  for (const auto& [reason, count] : coverage.refusals) refusals.push_back({reason, with_commas(count)});

  std::vector<Note> totals;
  totals.reserve(coverage.counts.size() + coverage.values.size());
  if (!coverage.largest.empty()) totals.push_back({"largest", largest_sizes(coverage)});
  for (const auto& [name, count] : coverage.counts) totals.push_back({name, with_commas(count)});
  for (const auto& [parameter, values] : coverage.values) {
    // Shorter first puts numbers in order.
    std::map<std::pair<size_t, std::string>, int64_t> ordered;
    for (const auto& [value, count] : values) ordered[{value.size(), value}] = count;
    std::string text;
    for (const auto& [value, count] : ordered) {
      text += fmt::format("{}{}\u00a0({})", text.empty() ? "" : ", ", value.second, with_commas(count));
    }
    totals.push_back({parameter, text});
  }
  std::string rest = table(passes) + table(tensors) + definitions(totals) + table(refusals);
  if (coverage.probes.empty()) return rest;
  return fmt::format("<div class=\"tables\">{}<div>{}</div></div>\n", table(probes), rest);
}

}  // namespace

std::string render_html(const Report& report) {
  std::string findings;
  for (const Finding& finding : report.findings) findings += card(finding);
  std::vector<std::string> fixed;
  fixed.reserve(report.fixed.size());
  for (const std::string& id : report.fixed) fixed.push_back(fixed_sentence(report, id));
  std::vector<Note> environment;
  environment.reserve(report.environment.size());
  for (const auto& [name, value] : report.environment) environment.push_back({name, value});

  const std::string body =
      summary(report.findings) + section("Why no pass can be claimed", list(report.inconclusive)) +
      section("Findings", findings) + section("Open questions", list(report.coverage.unanswered())) +
      section("Fixed", list(fixed)) + section("Results", definitions(report.results)) +
      section("Assumed", list(report.assumed)) + section("Coverage", coverage_tables(report)) +
      section("Environment", definitions(environment));
  return fmt::format(R"(<!DOCTYPE html>
{0}
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{1}: {2}</title>
<style>{3}</style>
</head>
<body>
<h1>{2}</h1>
<p id="verdict" class="{1}"><b>{1}</b>: {4}</p>
{5}</body>
</html>
)",
                     kReportMark, name_of(report.verdict()),
                     escaped(fmt::format("attn-check {} {}", report.command, report.subject)), kStyle,
                     escaped(verdict_details(report)), body);
}

}  // namespace attn
