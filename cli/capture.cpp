#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>

#include "capture/process_report.hpp"
#include "capture/run.hpp"
#include "cli/commands.hpp"
#include "cli/output.hpp"
#include "core/error.hpp"
#include "core/text.hpp"
#include "io/process.hpp"

namespace attn {
namespace {

struct CaptureFlags {
  capture::Settings settings;
  std::vector<std::string> watched;
  std::string layout;
  std::optional<bool> causal;
  std::optional<double> scale;
  std::vector<std::string> program;
  OutputFlags output;
};

/// "A:B", with either end left open, or "A" for one call.
capture::CallRange parse_calls(const std::string& text) {
  const size_t colon = text.find(':');
  if (colon == std::string::npos) {
    const int64_t only = std::min(parse_integer(text, 0), INT64_MAX - 1);
    return {only, only + 1};
  }
  const capture::CallRange range{
      colon == 0 ? 0 : parse_integer(text.substr(0, colon), 0),
      colon + 1 == text.size() ? INT64_MAX : parse_integer(text.substr(colon + 1), 0)};
  if (range.empty())
    throw InputError(fmt::format("'{}' holds no call: A:B runs from A up to, but not including, B", text));
  return range;
}

std::string parse_watched(const std::string& text) {
  const size_t colon = text.rfind(':');
  if (colon == std::string::npos || colon == 0 || colon + 1 == text.size() ||
      text.find('\n') != std::string::npos) {
    throw InputError(fmt::format("'{}' is not of the form MODULE:FUNCTION", text));
  }
  return text;
}

std::atomic<pid_t> program_id = 0;
std::atomic<int> early_signal = 0;

void pass_on(int number, siginfo_t* info, void* /*context*/) {
  const int saved = errno;
  if (program_id == 0) early_signal = number;
  // The terminal signals the whole group, so the program has had its own Ctrl-C.
  if (program_id > 0 && info->si_code != SI_KERNEL) kill(program_id, number);
  errno = saved;
}

Ending run_program(const Command& command) {
  for (const int number : {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2}) {
    struct sigaction action{};
    sigaction(number, nullptr, &action);
    if (action.sa_handler == SIG_IGN) continue;  // As under nohup; the program inherits that.
    action.sa_sigaction = pass_on;
    action.sa_flags = SA_SIGINFO | SA_RESTART;
    sigaction(number, &action, nullptr);
  }
  Process program(command);
  program_id = program.id();
  if (early_signal != 0) program.signal(early_signal);
  const Ending ending = program.wait();
  program_id = -1;
  return ending;
}

Finding failure_of(const CaptureFlags& flags, const Ending& ending, const Report& report) {
  Finding finding{.code = Code::program_failed, .message = "the program ended with " + ending.describe()};
  const auto command = [&](std::vector<std::string> words) {
    words.insert(words.end(), flags.program.begin(), flags.program.end());
    return shell_line(words);
  };
  if (std::ranges::none_of(report.findings, [](const Finding& found) { return is_error(found.code); })) {
    if (flags.settings.sync) finding.cause = "no attention call that was watched faulted or was under way";
    if (!flags.settings.sync)
      finding.notes.push_back({"which call", command({"attn-check", "capture", "--sync", "--"})});
  }
  finding.notes.push_back({"next", command({"attn-check", "sanitize", "--"})});
  return finding;
}

void run_capture(CaptureFlags& flags, Report& report) {
  if (flags.program.empty())
    throw InputError("name the program to watch: attn-check capture -- python train.py");
  if (flags.watched.empty() && (!flags.layout.empty() || flags.causal || flags.scale)) {
    throw InputError(
        "--layout, --causal and --scale describe the functions of --watch; PyTorch's operators state their "
        "own");
  }
  report.subject = shell_line(flags.program);
  Command command{flags.program, capture::prepare_run(flags.settings)};
  command.outlives_us = true;
  command.environment["ATTN_CHECK_CAPTURE_WATCH"] = fmt::format("{}", fmt::join(flags.watched, "\n"));
  command.environment["ATTN_CHECK_CAPTURE_LAYOUT"] = flags.layout;
  command.environment["ATTN_CHECK_CAPTURE_CAUSAL"] =
      flags.causal ? std::to_string(*flags.causal ? 1 : 0) : "";
  command.environment["ATTN_CHECK_CAPTURE_SCALE"] = flags.scale ? fmt::format("{}", *flags.scale) : "";
  if (flags.output.json == "-" || flags.output.junit == "-" || flags.output.html == "-") {
    command.descriptors[STDOUT_FILENO] = STDERR_FILENO;
  }
  Ending ending;
  try {
    ending = run_program(command);
  } catch (const std::exception&) {
    std::filesystem::remove_all(flags.settings.journals);
    throw;
  }
  capture::gather_run(flags.settings, ending.shell_code() != 0, report);
  report.program_exit = ending.shell_code();
  for (const std::string& name : flags.watched) {
    if (report.coverage.values[capture::kOperators].contains(name)) continue;
    report.doubt(fmt::format(
        "no call of {} was seen; --watch needs the module's name as the program imports it", name));
  }
  if (ending.shell_code() != 0) report.add(failure_of(flags, ending, report));
}

}  // namespace

Action declare_capture(Arguments& arguments) {
  const auto flags = std::make_shared<CaptureFlags>();
  capture::Settings& settings = flags->settings;
  arguments.words("program", flags->program, "The program and its arguments, after --");
  arguments.flag("--sync", settings.sync,
                 "Save each call's inputs and wait on both sides of it, to find a crash");
  arguments.option(
      "--calls", "A:B", [&](const std::string& text) { settings.calls = parse_calls(text); },
      "Dump the calls from A up to, but not including, B");
  arguments.option(
      "--verify", "N", [&](const std::string& text) { settings.verify = parse_integer(text, 1); },
      "Judge every Nth call against the reference, on sampled rows");
  arguments.group("Other kernels");
  arguments.option(
      "--watch", "MODULE:FUNCTION",
      [&all = flags->watched](const std::string& text) { all.push_back(parse_watched(text)); },
      "Watch this Python function too; may be repeated");
  arguments.option(
      "--layout", "bhsd|bshd|thd",
      [&layout = flags->layout](const std::string& typed) {
        const std::string text = lower_case(typed);
        if (text != "bhsd" && text != "bshd" && text != "thd") {
          throw InputError(fmt::format("'{}' is not bhsd, bshd or thd", text));
        }
        layout = text;
      },
      "The order of a watched function's axes (default: bhsd)");
  arguments.flag("--causal", flags->causal, "A watched function without such a parameter is causal");
  arguments.option(
      "--scale", "X", [&scale = flags->scale](const std::string& text) { scale = parse_number(text); },
      "A watched function without such a parameter has this scale");
  arguments.group("Case files");
  arguments.option(
      "--out", "DIR", [&](const std::string& text) { settings.out = text.empty() ? "." : text; },
      "Where they go (default: attn-check-out)");
  arguments.option(
      "--max-dump", "SIZE", [&](const std::string& text) { settings.max_dump = parse_bytes(text); },
      "Host memory for copies of calls, for each device; a larger call keeps one head (default: 1GiB)");
  flags->output.declare(arguments);
  return [flags] {
    return flags->output.publish("capture", [&](Report& report) { run_capture(*flags, report); });
  };
}

}  // namespace attn
