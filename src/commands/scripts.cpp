#include "commands/scripts.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <fstream>

#include "core/stopwatch.hpp"
#include "io/atomic_file.hpp"
#include "io/process.hpp"
#include "runner/interrupt.hpp"

namespace attn {
namespace {

/// Time to import and compile, and for the reruns of a race.
constexpr double kMostSeconds = 120;

/// Imports its later arguments. Once its input is closed, it runs the script that the file in its first one
/// names, as `python SCRIPT` would.
constexpr const char* kLauncher = R"(
import sys
sys.path[:] = filter(None, sys.path)
import importlib, os, runpy
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
for name in "torch", *sys.argv[2:]:
    importlib.import_module(name)
print(flush=True)
sys.stdin.read()
with open(sys.argv[1], "rb") as order:
    sys.argv[:] = [os.fsdecode(order.read())]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
)";

/// A fault beside other work can bring the driver down. And a script has no pages to leave unmapped, so it
/// allocates all that its strides span.
bool needs_the_device(const Script& script, int64_t free_memory) {
  constexpr int64_t kShare = 4;
  int64_t bytes = 0;
  for (const TensorView& view : views_of(script.trial).items) bytes += view ? view.span_bytes() : 0;
  return script.is_fatal || script.goal.code == Code::race || bytes > free_memory / kShare;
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

}  // namespace

Rehearsal::Interpreter::Interpreter(const Session& session) {
  Channel input;
  std::tie(gate, input) = Channel::make_pair();
  std::vector<std::string> words{python_interpreter(session.filing.python), "-c", kLauncher, order.path()};
  std::ranges::copy(session.supervisor.pool().imports(), std::back_inserter(words));
  process.emplace(Command{.words = words,
                          .descriptors = {{0, input.descriptor()}, {1, output.get()}, {2, output.get()}},
                          .own_group = true});
}

std::optional<std::string> Rehearsal::Interpreter::run(const Script& script, const Session& session,
                                                       std::shared_mutex& device) {
  std::ofstream(order.path()) << std::filesystem::absolute(script.path).string();
  std::optional<Ending> ending;
  const auto waits_for = [&](const auto& is_ready) {
    for (const Stopwatch watch; !is_ready() && !(ending = process->wait_for(0.05));) {
      if (is_interrupted() || watch.seconds() > kMostSeconds + script.goal.timeout) return false;
    }
    return true;
  };
  if (waits_for([&] { return std::filesystem::file_size(output.path()) > 0; })) {
    std::unique_lock alone(device, std::defer_lock);
    std::shared_lock together(device, std::defer_lock);
    needs_the_device(script, session.supervisor.free_memory()) ? alone.lock() : together.lock();
    gate = Channel();
    waits_for([] { return false; });
  }
  if (ending) return obstacle_in(output, *ending, script.goal);
  return is_interrupted() ? Script{}.obstacle : "it took too long to be tried";
}

void Rehearsal::try_script(Script& script, std::optional<Interpreter>& interpreter) {
  if (is_interrupted()) return;
  try {
    write_text_file(script.path, script.source, IfExists::fail);
    if (!interpreter) interpreter.emplace(session_);
    script.obstacle = interpreter->run(script, session_, device_);
  } catch (const InputError& error) {
    script.obstacle = error.what();
    return;
  } catch (const Interrupted&) {
    script.obstacle = Script{}.obstacle;
  }
  interpreter.reset();
  if (script.obstacle) std::filesystem::remove(script.path);
}

void Rehearsal::expect(int64_t scripts) {
  if (!session_.supervisor.hosts_python()) return;
  while (std::ssize(interpreters_) < std::min(scripts, crew_.size())) interpreters_.emplace_back(session_);
}

void Rehearsal::run(const std::vector<Script*>& scripts) {
  if (scripts.empty() || is_interrupted()) return;
  session_.supervisor.discard_workers();  // The workers may hold much of the device's memory.
  interpreters_.resize(scripts.size());
  std::vector<Crew::Work> works;
  works.reserve(scripts.size());
  for (size_t i = 0; i < scripts.size(); ++i)
    works.emplace_back([&, i](Runner& /*unused*/) { try_script(*scripts[i], interpreters_[i]); });
  try {
    session_.supervisor.pool().settle();
    crew_.run_all(works, [&](size_t done) {
      session_.progress(1, fmt::format("trying script {} of {}", done + 1, scripts.size()));
    });
  } catch (const Interrupted& stop) {
    session_.report.doubt(stop.what());
  }
}

void hand_over(const Script& script, Finding& finding) {
  if (script.obstacle) return finding.notes.push_back({"no script", *script.obstacle});
  finding.script = script.path;
}

}  // namespace attn
