#include <fmt/format.h>

#include <set>

#include "core/text.hpp"
#include "report/formats.hpp"
#include "report/markup.hpp"
#include "report/wording.hpp"

namespace attn {
namespace {

std::string details_of(const Finding& finding) {
  std::string text = finding.message;
  for (const auto& notes : {evidence_of(finding), advice_of(finding)}) {
    for (const Note& note : notes) text += fmt::format("\n{}: {}", note.label, note.text);
  }
  return text;
}

class Suite {
 public:
  explicit Suite(const Report& report) : report_(report) {}

  /// `outcome` is "failure", "error" or "skipped", or "system-out" for a pass.
  void add(const std::string& name, const std::string& outcome, const std::string& message,
           const std::string& text) {
    ++tests_;
    ++outcomes_[outcome];
    const std::string attributes =
        outcome == "system-out" ? "" : fmt::format(" message=\"{}\"", escaped(message));
    cases_ += fmt::format(
        "    <testcase classname=\"attn-check.{0}\" name=\"{1}\">\n      <{2}{3}>{4}</{2}>\n    "
        "</testcase>\n",
        escaped(report_.command), escaped(name), outcome, attributes, escaped(text));
  }

  std::string document() {
    std::string properties;
    for (const auto& [name, value] : report_.environment) {
      properties +=
          fmt::format("      <property name=\"{}\" value=\"{}\"/>\n", escaped(name), escaped(value));
    }
    const std::string counts = fmt::format(R"(tests="{}" failures="{}" errors="{}")", tests_,
                                           outcomes_["failure"], outcomes_["error"]);
    return fmt::format(R"(<?xml version="1.0" encoding="UTF-8"?>
{0}
<testsuites name="attn-check" {1}>
  <testsuite name="{2}" {1} skipped="{3}">
    <properties>
{4}    </properties>
{5}    <system-out>{6}</system-out>
  </testsuite>
</testsuites>
)",
                       kReportMark, counts, escaped(report_.command + " " + report_.subject),
                       outcomes_["skipped"], properties, cases_, escaped(render_terminal(report_, false)));
  }

 private:
  const Report& report_;
  int tests_ = 0;
  std::map<std::string, int> outcomes_;
  std::string cases_;
};

}  // namespace

std::string render_junit(const Report& report) {
  Suite suite(report);
  std::set<std::string> probes_with_findings;
  for (const Finding& finding : report.findings) {
    const char* outcome = report.strict || finding.is_error() ? "failure" : "system-out";
    suite.add(finding.id(), finding.accepted ? "skipped" : outcome,
              (finding.accepted ? "accepted by the baseline: " : "") + finding.message, details_of(finding));
    probes_with_findings.insert(finding.probe);
  }
  for (size_t i = 0; i < report.inconclusive.size(); ++i) {
    suite.add(fmt::format("inconclusive-{}", i + 1), "error", report.inconclusive[i], report.inconclusive[i]);
  }
  const std::vector<std::string> open = report.coverage.unanswered();
  const bool decisive = report.verdict() == Verdict::inconclusive && report.inconclusive.empty();
  for (size_t i = 0; i < open.size(); ++i)
    suite.add(fmt::format("unanswered-{}", i + 1), decisive ? "error" : "skipped", open[i], open[i]);
  for (const auto& [probe, tally] : report.coverage.probes) {
    if (probes_with_findings.contains(probe)) continue;
    suite.add(probe, tally.judged > 0 ? "system-out" : "skipped", "nothing was judged",
              fmt::format("{} judged, {} refused", with_commas(tally.judged), with_commas(tally.refused)));
  }
  // Many CI systems take a file with no test for a broken one.
  if (report.verdict() == Verdict::pass) suite.add("verdict", "system-out", "", verdict_details(report));
  return suite.document();
}

}  // namespace attn
