#include "commands/check.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <memory>

#include "cli/commands.hpp"
#include "cli/input_flags.hpp"
#include "cli/kernel_flags.hpp"
#include "cli/output.hpp"
#include "commands/calling.hpp"
#include "commands/saved.hpp"
#include "core/error.hpp"
#include "core/text.hpp"
#include "report/merge.hpp"

namespace attn {
namespace {

struct CheckFlags {
  Source source;
  Pins pins;
  ProbeChoice probes;
  KernelFlags kernel;
  OutputFlags output;
};

/// Calls with one fault share its finding, which names the first few.
void add_call(Report& whole, Report part, const SavedCall& call, int64_t number) {
  constexpr int64_t kMostNamed = 8;
  for (Finding& finding : part.findings) {
    if (call.label.empty()) continue;
    finding.call = finding.case_number = number;
    finding.notes.insert(finding.notes.begin(), {"in", call.label});
    const auto known = std::ranges::find(whole.findings, finding.id(), &Finding::id);
    if (known != whole.findings.end() && known->occurrences < kMostNamed)
      known->notes[0].text += ", " + call.label;
  }
  for (Note& line : part.results) line.text += call.label.empty() ? "" : " (" + call.label + ")";
  merge_into(whole, part);
  if (whole.summary.empty()) whole.summary = part.summary;
  if (whole.coverage.forward != Tally{} || whole.coverage.backward != Tally{}) whole.summary.clear();
}

/// `session` is null without a kernel.
void check_calls(const CheckFlags& flags, std::vector<SavedCall>& calls, Session* session, Report& report) {
  const auto device = open_judging_device(flags.kernel.devices.empty() ? "" : flags.kernel.devices[0]);
  report.environment.emplace("device", device->description());
  Filing filing = flags.kernel.filing({});
  filing.request.environment = report.environment;
  const StoredOptions options{.exact = flags.kernel.options.exact, .others = calls};
  for (int64_t number = 0; number < std::ssize(calls); ++number) {
    Report part{.strict = report.strict};
    Source source = flags.source;
    source.call = number;
    if (session == nullptr) {
      check_stored(*device, calls[number], options, filing, part);
    } else {
      Session own{session->supervisor,    part,
                  session->filing,        session->no_refusals,
                  session->progress,      &flags.output.accepted,
                  session->only_shortcuts};
      check_saved(*device, calls[number], options, source, own, flags.probes);
    }
    add_call(report, std::move(part), calls[number], number);
  }
}

void run_check(CheckFlags& flags, Report& report) {
  flags.kernel.share_names(flags.source);
  const KernelFlags& kernel = flags.kernel;
  const bool has_kernel = !kernel.options.kernel.empty();
  const std::vector<std::string>& files = flags.source.files;
  const std::optional<Layout> layout = flags.source.options.layout;
  if (!has_kernel && files.empty()) throw InputError("name the saved tensors, or a kernel with --kernel");
  if (!has_kernel && !flags.probes.only.empty())
    throw InputError("--probe needs a kernel to run: pass --kernel");
  Pins unused;  // Files have sizes of their own.
  flags.kernel.follow_task(files.empty() ? flags.pins : unused, report);
  if (files.empty()) {
    return kernel.run(layout, &flags.pins, report, [&](Session& session, Shard /*shard*/) {
      session.baseline = &flags.output.accepted;
      check(session, trial_for_flags(session, flags.pins, kernel.seed), flags.probes, false);
    });
  }
  reject_sizes(flags.pins);
  flags.source.options.flags = flags.pins.flags();
  report.subject = shell_line(files);
  std::vector<SavedCall> calls = read_and_scan(flags.source, report);
  if (calls.empty()) return;
  if (calls.size() > 1) report.coverage.counts["calls"] = std::ssize(calls);
  if (!has_kernel) return check_calls(flags, calls, nullptr, report);
  if (!calls[0].readings.empty()) flags.kernel.options.expect(calls[0].readings[0].problem);
  const std::optional<Pins> pins = calls[0].readings.empty() ? std::nullopt : pins_like(calls[0].readings[0]);
  kernel.run(layout, pins ? &*pins : nullptr, report,
             [&](Session& session, Shard /*shard*/) { check_calls(flags, calls, &session, report); });
}

}  // namespace

Action declare_check(Arguments& arguments) {
  const auto flags = std::make_shared<CheckFlags>();
  arguments.words("files", flags->source.files,
                  "Files or folders of saved tensors; without them, inputs are generated");
  flags->kernel.declare(arguments, false);
  declare_problem(arguments, flags->pins, false, flags->kernel.python);
  declare_files(arguments, flags->source.options);
  declare_probes(arguments, flags->probes);
  flags->output.declare(arguments);
  return
      [flags] { return flags->output.publish("check", [&](Report& report) { run_check(*flags, report); }); };
}

}  // namespace attn
