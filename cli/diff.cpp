#include <memory>

#include "cli/commands.hpp"
#include "cli/input_flags.hpp"
#include "cli/output.hpp"
#include "core/error.hpp"
#include "core/text.hpp"
#include "judge/difference.hpp"
#include "judge/stored.hpp"

namespace attn {
namespace {

struct DiffFlags {
  std::vector<std::string> paths;
  std::string device;
  std::string python;
  Pins pins;
  ReadOptions options;
  OutputFlags output;
};

void run_diff(DiffFlags& flags, Report& report) {
  if (flags.paths.size() != 2) throw InputError("diff takes two files or folders");
  reject_sizes(flags.pins);
  flags.options.flags = flags.pins.flags();
  report.subject = shell_line(flags.paths);
  diff_sets(*open_judging_device(flags.device), {flags.paths[0], flags.paths[1]}, flags.options, report);
}

}  // namespace

Action declare_diff(Arguments& arguments) {
  const auto flags = std::make_shared<DiffFlags>();
  arguments.words("sets", flags->paths, "Two files or folders of saved tensors");
  arguments.option("--device", "cpu|cuda[:N]", flags->device,
                   "For the reference (default: a GPU, if there is one)");
  arguments.option("--python", "PATH", flags->python,
                   "Traces mask and score functions (default: the active one)");
  declare_problem(arguments, flags->pins, false, flags->python);
  declare_files(arguments, flags->options);
  flags->output.declare(arguments);
  return [flags] { return flags->output.publish("diff", [&](Report& report) { run_diff(*flags, report); }); };
}

}  // namespace attn
