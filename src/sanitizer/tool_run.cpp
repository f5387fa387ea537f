#include "sanitizer/tool_run.hpp"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <fstream>

#include "io/process.hpp"
#include "sanitizer/faults.hpp"

namespace attn::sanitizer {
namespace {

namespace fs = std::filesystem;

constexpr double kSecondsToSave = 20;
constexpr std::array kStopSignals{SIGINT, SIGTERM, SIGHUP};

// The sanitizer's exit code hides the program's, and it saves its records only after the program has ended.
// So the program gets a process group that can be ended alone, and a shell that keeps its exit code.
constexpr const char* kShell =
    R"(folder=$1; shift; echo $$ > "$folder/group"; "$@" < /dev/null; echo $? > "$folder/status")";

volatile std::sig_atomic_t stop_asked = 0;

class StopSignals {
 public:
  StopSignals() {
    stop_asked = 0;
    for (size_t i = 0; i < kStopSignals.size(); ++i) {
      before_[i] = std::signal(kStopSignals[i], [](int /*number*/) { stop_asked = 1; });
      if (before_[i] == SIG_IGN) std::signal(kStopSignals[i], SIG_IGN);
    }
  }
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals() {
    for (size_t i = 0; i < kStopSignals.size(); ++i) std::signal(kStopSignals[i], before_[i]);
  }

 private:
  std::array<void (*)(int), kStopSignals.size()> before_{};
};

/// The sanitizer expands % in file names.
std::string literal(const fs::path& path) {
  std::string text;
  for (const char letter : path.string()) text.append(letter == '%' ? 2 : 1, letter);
  return text;
}

Command command_for(const std::string& tool, const std::vector<std::string>& program, const Options& options,
                    const fs::path& folder) {
  Command command{.words = {options.sanitizer, "--xml"},
                  .descriptors = {{STDOUT_FILENO, STDERR_FILENO}},
                  .own_group = true};
  const auto add = [&](const char* flag, const std::string& value) {
    command.words.insert(command.words.end(), {flag, value});
  };
  add("--tool", tool);
  add("--save", literal(folder / "report.xml"));
  add("--log-file", literal(folder / "log"));
  add("--target-processes", "all");
  add("--launch-timeout", "0");            // Importing a framework can take minutes.
  add("--max-connections", "128");         // Each sanitizer running on the machine takes a port.
  add("--report-api-errors", "explicit");  // Not those of the calls that the runtime makes for itself.
  add("--print-limit", std::to_string(options.max_records));
  if (tool == "memcheck") {
    add("--padding", std::to_string(kPadding));
    add("--destroy-on-device-error", "kernel");  // Later launches are checked too.
    if (options.leak_check) add("--leak-check", "full");
  }
  if (takes_filter(tool)) {
    for (const std::string& part : options.filter.include) add("--kernel-name", "kns=" + part);
    for (const std::string& part : options.filter.exclude) add("--kernel-name-exclude", "kns=" + part);
  }
  command.words.insert(command.words.end(), {"setsid", "--wait", "sh", "-c", kShell, "sh", folder});
  command.words.insert(command.words.end(), program.begin(), program.end());

  if (options.cache_off) command.environment[kNoCache] = "1";
  if (options.require_launch) {
    // By a link, since LD_PRELOAD cannot hold the spaces that the package's path may have.
    const fs::path witness = folder / "libattn_witness.so";
    fs::create_symlink(package_folder() / witness.filename(), witness);
    const char* theirs = std::getenv("LD_PRELOAD");
    command.environment["LD_PRELOAD"] =
        (theirs == nullptr ? "" : theirs + std::string(":")) + witness.string();
    command.environment["ATTN_CHECK_LAUNCHES"] = folder / "launches";
    command.environment["ATTN_CHECK_MARKS"] = folder;
    command.environment["ATTN_CHECK_LAUNCH_NAMES"] = options.filter.empty() ? "" : "1";
  }
  return command;
}

std::optional<int> number_in(const fs::path& path) {
  int number = 0;
  return std::ifstream(path) >> number ? std::optional(number) : std::nullopt;
}

Outcome::End wait_for_end(Process& process, double timeout) {
  const auto start = std::chrono::steady_clock::now();
  while (!process.wait_for(0.05)) {
    if (stop_asked != 0) return Outcome::End::interrupted;
    if (std::chrono::steady_clock::now() - start > std::chrono::duration<double>(timeout)) {
      return Outcome::End::timed_out;
    }
  }
  return Outcome::End::finished;
}

std::string last_line_of(const fs::path& log) {
  std::ifstream file(log);
  std::string last;
  for (std::string line; std::getline(file, line);) {
    if (const size_t start = line.find_first_not_of("= "); start != line.npos) last = line.substr(start);
  }
  return last;
}

}  // namespace

bool KernelFilter::admits(const std::string& name) const {
  const auto in_name = [&](const std::string& part) { return name.find(part) != name.npos; };
  return (include.empty() || std::ranges::any_of(include, in_name)) && std::ranges::none_of(exclude, in_name);
}

Outcome run_tool(const std::string& tool, const std::vector<std::string>& program, const Options& options,
                 const fs::path& folder) {
  const StopSignals signals;
  Process process(command_for(tool, program, options, folder));
  Outcome outcome{.end = wait_for_end(process, options.timeout),
                  .program_exit = number_in(folder / "status")};
  if (outcome.end != Outcome::End::finished || !outcome.program_exit) {
    if (const int group = number_in(folder / "group").value_or(0); group > 1) kill(-group, SIGKILL);
  }
  const std::optional<Ending> ending = process.wait_for(kSecondsToSave);

  if (ending && fs::exists(folder / "report.xml")) outcome.xml = folder / "report.xml";
  outcome.last_words = last_line_of(folder / "log");
  if (outcome.last_words.empty() && ending) outcome.last_words = "it ended with " + ending->describe();
  outcome.recorded_graph = fs::exists(folder / "captured");
  if (fs::exists(folder / "library-tma")) outcome.tma = TmaUse::in_libraries;
  if (fs::exists(folder / "own-tma")) outcome.tma = TmaUse::own;
  std::ifstream launches(folder / "launches");
  for (std::string name; std::getline(launches, name);) outcome.kernels.insert(name);
  return outcome;
}

}  // namespace attn::sanitizer
