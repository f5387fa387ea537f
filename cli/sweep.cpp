#include "commands/sweep.hpp"

#include <fmt/format.h>

#include <memory>

#include "cli/commands.hpp"
#include "cli/input_flags.hpp"
#include "cli/kernel_flags.hpp"
#include "cli/output.hpp"
#include "commands/calling.hpp"
#include "commands/check.hpp"
#include "commands/saved.hpp"
#include "core/error.hpp"

namespace attn {
namespace {

struct SweepFlags {
  std::vector<std::string> typed;
  Source source;
  Pins pins;
  SweepOptions options;
  KernelFlags kernel;
  OutputFlags output;
};

/// Nothing if the inputs are not finite.
std::optional<SavedCase> read_inputs(Source& source, Report& report) {
  std::vector<SavedCall> calls = read_calls({source.files.begin(), source.files.end()}, source.options);
  if (calls.size() != 1)
    throw InputError(fmt::format("the files hold {} calls, and sweep takes one", calls.size()));
  const auto device = open_device({});
  const SavedCase& saved = choose_reading(*device, calls[0], {.needs_layout = true}, report);
  source.reading = &saved - calls[0].readings.data();
  return has_usable_inputs(*device, saved, report) ? std::optional(saved) : std::nullopt;
}

void run_sweep(SweepFlags& flags, Report& report) {
  flags.kernel.share_names(flags.source);
  flags.options.seed = flags.kernel.seed;
  Pins unused;  // Files have sizes of their own.
  flags.kernel.follow_task(flags.source.files.empty() ? flags.pins : unused, report);
  flags.source.options.flags = flags.pins.flags();
  report.environment["options"] = shaping_flags(flags.typed);
  std::optional<SavedCase> saved;
  if (!flags.source.files.empty()) {
    reject_sizes(flags.pins);
    saved = read_inputs(flags.source, report);
    if (!saved) return;
    flags.kernel.options.expect(saved->problem);
  }
  const std::optional<Pins> pins = saved ? pins_like(*saved) : flags.pins;
  flags.kernel.run(flags.source.options.layout, pins ? &*pins : nullptr, report,
                   [&](Session& session, Shard shard) {
                     SweepOptions share = flags.options;
                     share.shard = shard;
                     sweep(session,
                           saved ? trial_for_saved(session, *saved, flags.source)
                                 : trial_for_flags(session, flags.pins, share.seed),
                           share);
                   });
}

}  // namespace

Action declare_sweep(Arguments& arguments) {
  const auto flags = std::make_shared<SweepFlags>();
  SweepOptions& options = flags->options;
  flags->typed = arguments.typed();
  arguments.words("files", flags->source.files, "Saved inputs; without them, each seed generates its own");
  arguments.option(
      "--seeds", "N", [&](const std::string& text) { options.seeds = parse_integer(text, 1); },
      "Default: 10");
  arguments.option(
      "--repeats", "N", [&](const std::string& text) { options.repeats = parse_integer(text, 1); },
      "Reruns for each seed (default: 20 to 2000, as fit into half a second)");
  arguments.flag("--disturb", options.disturb,
                 "Vary load, cache, addresses and poison between reruns (default: on)");
  flags->kernel.declare(arguments, true);
  declare_problem(arguments, flags->pins, false, flags->kernel.python);
  declare_files(arguments, flags->source.options);
  flags->output.declare(arguments);
  return
      [flags] { return flags->output.publish("sweep", [&](Report& report) { run_sweep(*flags, report); }); };
}

}  // namespace attn
