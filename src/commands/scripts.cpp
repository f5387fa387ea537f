#include "commands/scripts.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <fstream>

#include "core/stopwatch.hpp"
#include "io/atomic_file.hpp"
#include "io/memory_file.hpp"
#include "io/process.hpp"
#include "runner/interrupt.hpp"

namespace attn {
namespace {

/// Time to import and compile, and for the reruns of a race.
constexpr double kMostSeconds = 120;

std::optional<std::string> run(const std::filesystem::path& path, const ScriptGoal& goal,
                               const std::string& python) {
  const MemoryFile output;
  const MemoryFile nothing;
  Process process({.words = {python_interpreter(python), std::filesystem::absolute(path)},
                   .descriptors = {{0, nothing.get()}, {1, output.get()}, {2, output.get()}},
                   .own_group = true});
  const Stopwatch watch;
  std::optional<Ending> ending;
  while (!(ending = process.wait_for(0.1))) {
    if (is_interrupted()) return Script{}.obstacle;
    if (watch.seconds() > kMostSeconds + goal.timeout) return "it took too long to be tried";
  }
  bool called = false;
  bool timed_out = false;
  std::string last;
  std::ifstream lines(output.path());
  for (std::string line; std::getline(lines, line); last = line.empty() ? last : line) {
    if (line.starts_with(kScriptSees)) return std::nullopt;
    called = called || line == kScriptCalls;
    timed_out = timed_out || line.starts_with("Timeout (");  // From Python's faulthandler.
  }
  // A kernel that ends the process leaves no last words. SIGKILL is the system's, when memory runs out.
  const bool is_ended = goal.code == Code::hang ? timed_out : goal.code == Code::crash || ending->signal != 0;
  if (called && is_ended && ending->shell_code() != 0 && ending->signal != SIGKILL) return std::nullopt;
  if (ending->shell_code() == 0) return "the fault does not show without attn-check's control of the call";
  return fmt::format("it ends with {}: {}", ending->describe(), last.substr(0, 200));
}

void try_script(Script& script, const Session& session) {
  if (is_interrupted()) return;
  std::optional<Sharing::Hazard> hazard;
  if (script.goal.loud) hazard.emplace(session.supervisor.pool().sharing());
  try {
    write_text_file(script.path, script.source, IfExists::fail);
    script.obstacle = run(script.path, script.goal, session.filing.python);
    if (script.obstacle) std::filesystem::remove(script.path);
  } catch (const InputError& error) {
    script.obstacle = error.what();
  }
}

/// A script has no pages to leave unmapped, so it allocates all that its strides span.
bool needs_the_device(const Script& script, int64_t free_memory) {
  constexpr int64_t kShare = 4;
  int64_t bytes = 0;
  for (const TensorView& view : views_of(script.trial).items) bytes += view ? view.span_bytes() : 0;
  return script.goal.code == Code::race || script.goal.code == Code::hang || bytes > free_memory / kShare;
}

}  // namespace

void try_scripts(Session& session, Crew& crew, const std::vector<Script*>& scripts) {
  if (scripts.empty() || is_interrupted()) return;
  Supervisor& supervisor = session.supervisor;
  supervisor.discard_workers();  // The workers may hold much of the device's memory.
  std::vector<Crew::Work> together;
  std::vector<Script*> apart;
  for (Script* script : scripts) {
    if (needs_the_device(*script, supervisor.free_memory())) {
      apart.push_back(script);
    } else {
      together.emplace_back([script, &session](Runner& /*unused*/) { try_script(*script, session); });
    }
  }
  const auto show = [&](size_t done) {
    session.progress(1, fmt::format("trying script {} of {}", done + 1, scripts.size()));
  };
  try {
    crew.run_all(together, show);
    for (size_t i = 0; i < apart.size(); ++i) {
      show(together.size() + i);
      try_script(*apart[i], session);
    }
  } catch (const Interrupted& stop) {
    session.report.doubt(stop.what());
  }
}

void hand_over(const Script& script, Finding& finding) {
  if (script.obstacle) return finding.notes.push_back({"no script", *script.obstacle});
  finding.script = script.path;
}

}  // namespace attn
