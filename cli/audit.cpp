#include <memory>

#include "cli/commands.hpp"
#include "cli/input_flags.hpp"
#include "cli/kernel_flags.hpp"
#include "cli/output.hpp"
#include "core/error.hpp"

namespace attn {
namespace {

struct AuditFlags {
  AuditOptions options;
  std::optional<Layout> layout;
  KernelFlags kernel;
  OutputFlags output;
};

int64_t parse_jobs(const std::string& text) {
  constexpr int64_t kMostJobs = 64;
  const int64_t jobs = parse_integer(text, 1);
  if (jobs > kMostJobs) throw InputError("it must be at most " + std::to_string(kMostJobs));
  return jobs;
}

void run_audit(AuditFlags& flags, Report& report) {
  AuditOptions& options = flags.options;
  if (options.budget && options.cases) throw InputError("--budget and --cases exclude each other");
  if (flags.kernel.shard && !options.cases)
    throw InputError("--shard needs --cases, so that all shards split the same cases");
  options.seed = flags.kernel.seed;
  report.environment["options"] = shaping_flags(options.command);
  flags.kernel.follow_task(options.pins, report);
  if (flags.kernel.task) options.workloads = flags.kernel.task->workloads;
  flags.kernel.run(flags.layout, &options.pins, report, [&](Session& session, Shard shard) {
    AuditOptions share = options;
    share.shard = shard;
    share.devices = shard.count / flags.kernel.shard.value_or(Shard{}).count;
    session.baseline = &flags.output.accepted;
    flags.kernel.options.sanitizer_log.empty() ? audit(session, share) : exercise(session, share);
  });
}

}  // namespace

Action declare_audit(Arguments& arguments) {
  const auto flags = std::make_shared<AuditFlags>();
  AuditOptions& options = flags->options;
  options.command = arguments.typed();
  const auto set_budget = [flags](const std::string& text) { flags->options.budget = parse_seconds(text); };
  arguments.option("--budget", "TIME", set_budget,
                   "Stop after so long (default: finish the plan, then search until 60s)");
  arguments.option(
      "--cases", "N", [&](const std::string& text) { options.cases = parse_integer(text, 1); },
      "Run so many cases instead; with one --seed they are always the same");
  arguments.option(
      "--jobs", "N", [&](const std::string& text) { options.jobs = parse_jobs(text); },
      "Workers that compile and judge side by side (default: from the cores and the memory)");
  arguments.flag("--fail-fast", options.fail_fast, "Stop at the first error, and shrink it");
  declare_layout(arguments, flags->layout);
  declare_map(arguments, flags->kernel.options.names);
  flags->kernel.declare(arguments, true);
  declare_probes(arguments, options.probes);
  declare_problem(arguments, options.pins, true, flags->kernel.python);
  flags->output.declare(arguments);
  arguments.group("");  // Hidden: `sanitize` passes it.
  arguments.option("--for-sanitizer", "LOG", flags->kernel.options.sanitizer_log, "");
  return
      [flags] { return flags->output.publish("audit", [&](Report& report) { run_audit(*flags, report); }); };
}

}  // namespace attn
