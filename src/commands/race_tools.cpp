#include "commands/race_tools.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "runner/interrupt.hpp"
#include "sanitizer/session.hpp"

namespace attn {
namespace {

constexpr double kSecondsForEach = 20;
constexpr size_t kMostShown = 3;

void add_notes(std::vector<Note>& notes, const std::string& tool, const Report& report) {
  std::vector<std::string> lines;
  std::vector<Note> sources;
  for (const Finding& finding : report.findings) {
    if (finding.probe != tool || lines.size() == kMostShown) continue;
    lines.push_back(finding.message);
    std::ranges::copy_if(finding.notes, std::back_inserter(sources),
                         [](const Note& note) { return note.label == "source"; });
  }
  if (lines.empty()) lines = {report.inconclusive.empty() ? "reports nothing" : report.inconclusive[0]};
  notes.push_back({tool, fmt::format("{}", fmt::join(lines, "\n"))});
  if (!sources.empty()) notes.push_back(sources[0]);
}

}  // namespace

std::vector<Note> ask_race_tools(Session& session, Trial trial) {
  trial.probe = "reference";
  trial.reruns = {};
  trial.judged = false;
  std::vector<Note> notes{{"smallest", describe(trial.problem())}};
  try {
    sanitizer::Session tools({.timeout = kSecondsForEach, .require_launch = false});
    DumpRequest request = session.filing.request;
    request.folder = tools.folder();
    request.stem = "race";
    std::vector<std::string> words{"check", session.supervisor.dump(trial, request).case_file, "--out",
                                   tools.folder()};
    words.insert(words.end(), session.filing.replay_words.begin(), session.filing.replay_words.end());
    for (const char* tool : {"racecheck", "synccheck"}) {
      Report report;
      if (tools.run(tool, sanitizer::own_command(words, true), report).end ==
          sanitizer::Outcome::End::interrupted)
        throw Interrupted();
      add_notes(notes, tool, report);
    }
  } catch (const Interrupted&) {
    throw;
  } catch (const std::runtime_error& error) {
    notes.push_back({"racecheck", fmt::format("not run: {}", error.what())});
  }
  return notes;
}

}  // namespace attn
