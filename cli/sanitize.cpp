#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "attention/option.hpp"
#include "cli/commands.hpp"
#include "cli/output.hpp"
#include "core/error.hpp"
#include "core/text.hpp"
#include "io/process.hpp"
#include "report/formats.hpp"
#include "report/merge.hpp"
#include "sanitizer/session.hpp"

namespace attn {
namespace {

using sanitizer::Outcome;
using sanitizer::Session;
using Words = std::vector<std::string>;

/// The flags of `audit` that say how to call a kernel, and on what, beside the options.
constexpr std::array kAuditOptions{
    "--cases", "--seed",      "--device", "--out",       "--shape", "--kv-len", "--kv-heads", "--head-dim",
    "--v-dim", "--dtype",     "--layout", "--requires",  "--call",  "--arg",    "--python",   "--axes",
    "--map",   "--framework", "--heads",  "--page-size", "--top-k", "--task",   "--workloads"};

struct SanitizeFlags {
  Words program;
  Words from;
  std::string kernel;
  Words tools;
  sanitizer::Options options;
  Words for_audit;
  OutputFlags output;
};

void add_tools(Words& tools, const std::string& text) {
  for (const std::string& tool : split(text, ',')) {
    if (std::ranges::count(sanitizer::kTools, tool) == 0) {
      throw InputError(fmt::format("'{}' is not one of {}", tool, fmt::join(sanitizer::kTools, ", ")));
    }
    if (std::ranges::count(tools, tool) == 0) tools.push_back(tool);
  }
}

auto adding_name_to(Words& parts) {
  return [&parts](const std::string& part) {
    if (part.empty() || part.find_first_of(",=:<> ") != std::string::npos) {
      throw InputError(
          fmt::format("'{}' cannot be part of a mangled name; give one identifier, such as flash_fwd", part));
    }
    parts.push_back(part);
  };
}

void complete(SanitizeFlags& flags) {
  if (int{!flags.program.empty()} + int{!flags.from.empty()} + int{!flags.kernel.empty()} != 1) {
    throw InputError("sanitize takes one of --kernel K, --from REPORT.xml... and -- PROGRAM ARGS...");
  }
  if (flags.kernel.empty() && !flags.for_audit.empty()) {
    throw InputError(fmt::format("{} applies only with --kernel", flags.for_audit[0]));
  }
  if (!flags.from.empty() && (!flags.tools.empty() || !flags.options.filter.empty())) {
    throw InputError("--tool and the kernel filters apply to a run, not to saved reports (--from)");
  }
  if (!flags.program.empty() && !find_program(flags.program[0])) {
    throw InputError(fmt::format("cannot run {}: it does not exist or is not executable", flags.program[0]));
  }
  if (flags.tools.empty()) flags.tools.assign(sanitizer::kTools.begin(), sanitizer::kTools.end());
}

std::string replay_line(const SanitizeFlags& flags, const std::string& tool) {
  Words words{"attn-check", "sanitize", "--tool", tool};
  const auto add = [&](const Words& more) { words.insert(words.end(), more.begin(), more.end()); };
  for (const std::string& part : flags.options.filter.include) add({"--kernel-name", part});
  for (const std::string& part : flags.options.filter.exclude) add({"--kernel-name-exclude", part});
  if (flags.options.leak_check) add({"--leak-check"});
  add(flags.kernel.empty() ? Words{"--"} : Words{"--kernel", flags.kernel});
  add(flags.kernel.empty() ? flags.program : flags.for_audit);
  return shell_line(words);
}

/// Runs `run_one` for each tool, until the user interrupts.
void for_each_tool(const SanitizeFlags& flags, Report& report,
                   const std::function<Outcome(const std::string&)>& run_one) {
  Words ran;
  for (const std::string& tool : flags.tools) {
    fmt::print(stderr, "attn-check: running {}\n", tool);
    const Outcome outcome = run_one(tool);
    ran.push_back(tool);
    for (Finding& finding : report.findings) {
      if (finding.replay.empty()) finding.replay = replay_line(flags, tool);
    }
    if (outcome.end == Outcome::End::interrupted) break;
  }
  report.summary =
      fmt::format("{} from {}", counted(report.coverage.counts["records"], "record"), listed(ran));
}

void sanitize_program(const SanitizeFlags& flags, Report& report) {
  report.subject = shell_line(flags.program);
  Session session(flags.options);
  for_each_tool(flags, report, [&](const std::string& tool) {
    Outcome outcome = session.run(tool, flags.program, report);
    if (report.program_exit.value_or(0) == 0) report.program_exit = outcome.program_exit;
    if (outcome.program_exit.value_or(0) != 0) {
      const std::string code = std::to_string(*outcome.program_exit);
      report.add({.code = Code::program_failed,
                  .message = "the program ended with exit code " + code,
                  .key = code,
                  .probe = tool});
    }
    return outcome;
  });
}

Words audit_command(const SanitizeFlags& flags, const std::string& json, const std::string& log) {
  Words words{"audit", "--kernel", flags.kernel, "--timeout", "300", "--json", json, "--for-sanitizer", log};
  for (const auto& [flag, value] : {std::pair{"--cases", "12"}, {"--device", "cuda"}}) {
    if (std::ranges::count(flags.for_audit, flag) == 0) words.insert(words.end(), {flag, value});
  }
  words.insert(words.end(), flags.for_audit.begin(), flags.for_audit.end());
  return sanitizer::own_command(words, false);
}

void sanitize_kernel(const SanitizeFlags& flags, Report& report) {
  report.subject = flags.kernel;
  Session session(flags.options);
  std::vector<Finding> of_results;
  for_each_tool(flags, report, [&](const std::string& tool) {
    const std::filesystem::path json = session.folder() / (tool + ".json");
    const std::filesystem::path log = session.folder() / (tool + ".trials");
    Outcome outcome = session.run(tool, audit_command(flags, json, log), report, log);
    if (outcome.program_exit == 2)
      throw InputError(fmt::format("{} cannot be run, as said above", flags.kernel));
    if (std::filesystem::exists(json)) {
      Report audit = read_report(json);
      of_results.insert(of_results.end(), audit.findings.begin(), audit.findings.end());
      audit.findings.clear();
      audit.coverage.probes.clear();
      merge_into(report, audit);
    } else if (outcome.end == Outcome::End::finished) {
      report.doubt(tool + ": the cases did not run to their end");
    }
    return outcome;
  });
  report.results.push_back({"tools", std::exchange(report.summary, {})});
  // Beside a fault that the sanitizer has placed, a wrong result is only its consequence.
  if (std::ranges::any_of(report.findings, is_error, &Finding::code)) return;
  for (Finding& finding : of_results) report.add(std::move(finding));
}

void sanitize_saved(const SanitizeFlags& flags, Report& report) {
  report.subject = shell_line(flags.from);
  for (const std::string& path : flags.from) sanitizer::add_saved_report(path, report);
  report.summary = fmt::format("{} in {}", counted(report.coverage.counts["records"], "record"),
                               counted(std::ssize(flags.from), "saved report"));
}

void declare_run(Arguments& arguments, SanitizeFlags& flags) {
  sanitizer::Options& options = flags.options;
  arguments.group("Sanitizer");
  arguments.option(
      "--tool", "T,..", [&](const std::string& text) { add_tools(flags.tools, text); },
      "memcheck, racecheck, initcheck, synccheck (default: all, one run each)");
  arguments.option("--kernel-name", "TEXT", adding_name_to(options.filter.include),
                   "Check only kernels whose mangled name holds TEXT; may be repeated");
  arguments.option("--kernel-name-exclude", "TEXT", adding_name_to(options.filter.exclude),
                   "Do not check kernels whose mangled name holds TEXT; may be repeated");
  arguments.flag("--leak-check", options.leak_check, "Warn of device memory that is never freed");
  arguments.option(
      "--timeout", "TIME", [&](const std::string& text) { options.timeout = parse_seconds(text); },
      "For each tool's run (default: 30m)");
  arguments.option(
      "--max-records", "N", [&](const std::string& text) { options.max_records = parse_integer(text, 1); },
      "Where each tool stops reporting (default: 10000)");
  arguments.flag("--require-launch", options.require_launch,
                 "Preload a library that sees whether any kernel was launched (default: on)");
  arguments.option("--sanitizer", "PATH", options.sanitizer, "The compute-sanitizer to use");

  arguments.group("With --kernel");
  Words names(kAuditOptions.begin(), kAuditOptions.end());
  for (const Option* option : kOptions) {
    if (option->form() > Option::Form::on_off) names.push_back(option->flag());
    if (option->form() != Option::Form::on_off) continue;
    const auto pass_on = [&flags, name = option->flag()](bool on) {
      flags.for_audit.push_back(on ? name : "--no-" + name.substr(2));
    };
    arguments.flag(option->flag(), pass_on, "As in audit");
  }
  for (const std::string& name : names) {
    const auto pass_on = [&flags, name](const std::string& text) {
      flags.for_audit.insert(flags.for_audit.end(), {name, text});
    };
    arguments.option(name, "VALUE", pass_on, name == names[0] ? "As in audit (default: 12)" : "As in audit");
  }
}

}  // namespace

Action declare_sanitize(Arguments& arguments) {
  const auto flags = std::make_shared<SanitizeFlags>();
  arguments.words("program", flags->program, "After --: the program to run, and its arguments");
  arguments.option("--kernel", "K", flags->kernel, "Run small cases of this kernel instead");
  arguments.words("--from", flags->from, "Read reports of `compute-sanitizer --xml --save` instead");
  declare_run(arguments, *flags);
  flags->output.declare(arguments);
  return [flags] {
    complete(*flags);
    return flags->output.publish("sanitize", [&](Report& report) {
      if (!flags->from.empty()) return sanitize_saved(*flags, report);
      flags->kernel.empty() ? sanitize_program(*flags, report) : sanitize_kernel(*flags, report);
    });
  };
}

}  // namespace attn
