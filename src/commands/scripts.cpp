#include "commands/scripts.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <csignal>
#include <fstream>

#include "core/stopwatch.hpp"
#include "io/atomic_file.hpp"
#include "io/descriptor.hpp"
#include "runner/interrupt.hpp"
#include "runner/process.hpp"

namespace attn {
namespace {

/// Time to import and compile, and for the reruns of a race.
constexpr double kMostSeconds = 120;

std::optional<std::string> run(const std::filesystem::path& path, const ScriptGoal& goal,
                               const std::string& python) {
  const Descriptor output(memfd_create("script", MFD_CLOEXEC));
  const Descriptor nothing(open("/dev/null", O_RDONLY | O_CLOEXEC));
  Process process({.words = {python_interpreter(python), std::filesystem::absolute(path)},
                   .descriptors = {{0, nothing.get()}, {1, output.get()}, {2, output.get()}},
                   .own_group = true});
  const Stopwatch watch;
  std::optional<Ending> ending;
  while (!(ending = process.wait_for(0.1))) {
    if (is_interrupted()) return "the run was interrupted before it could be tried";
    if (watch.seconds() > kMostSeconds + goal.timeout) return "it took too long to be tried";
  }
  bool called = false;
  bool timed_out = false;
  std::string last;
  std::ifstream lines(fmt::format("/proc/self/fd/{}", output.get()));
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

}  // namespace

std::optional<std::string> try_script(const std::filesystem::path& path, const std::string& source,
                                      const ScriptGoal& goal, const std::string& python) {
  write_text_file(path, source, IfExists::fail);
  std::optional<std::string> obstacle = run(path, goal, python);
  if (obstacle) std::filesystem::remove(path);
  return obstacle;
}

}  // namespace attn
