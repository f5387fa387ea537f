#include "commands/scripts.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <shared_mutex>

#include "core/stopwatch.hpp"
#include "io/atomic_file.hpp"
#include "io/memory_file.hpp"
#include "io/process.hpp"
#include "runner/interrupt.hpp"

namespace attn {
namespace {

/// Time to import and compile, and for the reruns of a race.
constexpr double kMostSeconds = 120;

/// Runs a script as `python SCRIPT` would. It first imports torch, which takes longer than most scripts and
/// needs no device, and then waits until its input is closed.
constexpr const char* kLauncher = R"(
import sys
del sys.argv[0]
sys.path[0] = sys.argv[0].rpartition("/")[0]
import runpy, torch
print(flush=True)
sys.stdin.read()
runpy.run_path(sys.argv[0], run_name="__main__")
)";

/// A script has no pages to leave unmapped, so it allocates all that its strides span.
bool needs_the_device(const Script& script, int64_t free_memory) {
  constexpr int64_t kShare = 4;
  int64_t bytes = 0;
  for (const TensorView& view : views_of(script.trial).items) bytes += view ? view.span_bytes() : 0;
  return script.goal.code == Code::race || script.goal.code == Code::hang || bytes > free_memory / kShare;
}

/// What the script's output and its ending say against it.
std::optional<std::string> obstacle_in(const MemoryFile& output, const Ending& ending,
                                       const ScriptGoal& goal) {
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
  const bool is_ended = goal.code == Code::hang ? timed_out : goal.code == Code::crash || ending.signal != 0;
  if (called && is_ended && ending.shell_code() != 0 && ending.signal != SIGKILL) return std::nullopt;
  if (ending.shell_code() == 0)
    return "the fault is too slight for a script, or shows only under attn-check's control of the call";
  return fmt::format("it ends with {}: {}", ending.describe(), last.substr(0, 200));
}

std::optional<std::string> run(const Script& script, const Session& session, std::shared_mutex& device) {
  const MemoryFile output;
  auto [gate, input] = Channel::make_pair();
  Process process({.words = {python_interpreter(session.filing.python), "-c", kLauncher,
                             std::filesystem::absolute(script.path)},
                   .descriptors = {{0, input.descriptor()}, {1, output.get()}, {2, output.get()}},
                   .own_group = true});
  std::optional<Ending> ending;
  const auto waits_for = [&](const auto& is_ready) {
    for (const Stopwatch watch; !is_ready() && !(ending = process.wait_for(0.05));) {
      if (is_interrupted() || watch.seconds() > kMostSeconds + script.goal.timeout) return false;
    }
    return true;
  };
  if (waits_for([&] { return std::filesystem::file_size(output.path()) > 0; })) {
    std::unique_lock alone(device, std::defer_lock);
    std::shared_lock together(device, std::defer_lock);
    needs_the_device(script, session.supervisor.free_memory()) ? alone.lock() : together.lock();
    std::optional<Sharing::Hazard> hazard;
    if (script.goal.loud) hazard.emplace(session.supervisor.pool().sharing());
    gate = Channel();
    waits_for([] { return false; });
  }
  if (ending) return obstacle_in(output, *ending, script.goal);
  return is_interrupted() ? Script{}.obstacle : "it took too long to be tried";
}

void try_script(Script& script, const Session& session, std::shared_mutex& device) {
  if (is_interrupted()) return;
  try {
    write_text_file(script.path, script.source, IfExists::fail);
    script.obstacle = run(script, session, device);
  } catch (const InputError& error) {
    script.obstacle = error.what();
    return;
  } catch (const Interrupted&) {
    script.obstacle = Script{}.obstacle;
  }
  if (script.obstacle) std::filesystem::remove(script.path);
}

}  // namespace

void try_scripts(Session& session, Crew& crew, const std::vector<Script*>& scripts) {
  if (scripts.empty() || is_interrupted()) return;
  session.supervisor.discard_workers();  // The workers may hold much of the device's memory.
  std::shared_mutex device;
  std::vector<Crew::Work> works;
  works.reserve(scripts.size());
  for (Script* script : scripts)
    works.emplace_back(
        [script, &session, &device](Runner& /*unused*/) { try_script(*script, session, device); });
  try {
    crew.run_all(works, [&](size_t done) {
      session.progress(1, fmt::format("trying script {} of {}", done + 1, scripts.size()));
    });
  } catch (const Interrupted& stop) {
    session.report.doubt(stop.what());
  }
}

void hand_over(const Script& script, Finding& finding) {
  if (script.obstacle) return finding.notes.push_back({"no script", *script.obstacle});
  finding.script = script.path;
}

}  // namespace attn
