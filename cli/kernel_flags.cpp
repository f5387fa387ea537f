#include "cli/kernel_flags.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <csignal>
#include <future>
#include <random>

#include "cli/tracing.hpp"
#include "commands/calling.hpp"
#include "core/error.hpp"
#include "core/text.hpp"
#include "plugin/loader.hpp"
#include "probes/probe.hpp"
#include "report/merge.hpp"
#include "report/progress.hpp"
#include "runner/interrupt.hpp"

namespace attn {
namespace {

using Text = const std::string&;
using Words = std::vector<std::string>;

uint64_t parse_seed(Text text) {
  if (text == "random") return std::random_device()();
  uint64_t seed = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), seed);
  if (error != std::errc{} || *end != '\0') {
    throw InputError(fmt::format("'{}' is neither a whole number below 2^64 nor 'random'", text));
  }
  return seed;
}

Shard parse_shard(Text text) {
  constexpr int64_t kMostShards = 1'000'000;
  const Words parts = split(text, '/');
  const Shard shard =
      parts.size() == 2 ? Shard{parse_integer(parts[0], 0), parse_integer(parts[1], 1)} : Shard{1, 0};
  if (shard.index >= shard.count || shard.count > kMostShards) {
    throw InputError(
        fmt::format("'{}' is not of the form I/N, with I from 0 to N - 1 and N at most 1,000,000", text));
  }
  return shard;
}

Words parse_devices(Text text, bool several) {
  Words devices = split(text, ',');
  if (!several && (text == "all" || devices.size() != 1))
    throw InputError("only audit and sweep use several devices");
  if (text == "all") return devices;
  for (std::string& device : devices) device = name_of(parse_device(device));
  return devices;
}

Words expand(const Words& devices) {
  if (devices.empty()) return {""};
  if (devices[0] != "all") return devices;
  Words all;
  for (int index = 0; index < cuda_device_count(); ++index) all.push_back(fmt::format("cuda:{}", index));
  if (all.empty()) throw Inconclusive("--device all: there is no GPU");
  return all;
}

}  // namespace

void KernelFlags::declare(Arguments& arguments, bool splits) {
  arguments.group("Kernel");
  arguments.option("--kernel", "K", options.kernel,
                   "cpu, cuda, hopper, ring, torch:NAME, lib.so, file.py:function or py:module:function");
  const auto require = [this](Text text) {
    for (const std::string& item : split(text, ',')) {
      Abilities unused;
      add_requirement(unused, item);
      options.requirements.push_back(item);
    }
  };
  arguments.option("--requires", "LIMIT,..", require, requirement_names());
  arguments.option("--axes", "Q[,KV[,OUT]]", options.axes,
                   "The axes of a Python function's tensors, as letters of bhsd (default: found by trying)");
  arguments.option("--framework", "torch|jax|cupy|numpy", options.framework,
                   "Whose arrays a Python function takes (default: from its annotations and imports)");
  arguments.option("--call", "q,k,v,..", options.call,
                   "The positional parameters of a function with no signature");
  arguments.option(
      "--arg", "NAME=VALUE", [this](Text text) { options.args.push_back(text); },
      "A constant for a Python function; may be repeated");
  arguments.option("--task", "FILE", options.task,
                   "The KernelBench file or FlashInfer Trace definition that the kernel is a solution of");
  arguments.option("--workloads", "FILE", workloads, "The JSONL file with that definition's shapes");
  arguments.option("--python", "PATH", python, "The interpreter (default: the active one)");

  arguments.group("Running");
  arguments.option(
      "--device", splits ? "cpu|cuda[:N],..|all" : "cpu|cuda[:N]",
      [this, splits](Text text) { devices = parse_devices(text, splits); },
      "Default: a GPU, if there is one and the kernel runs on it");
  arguments.option("--seed", "N|random", [this](Text text) { seed = parse_seed(text); }, "Default: 0");
  const auto set_timeout = [this](Text text) {
    timeout = parse_seconds(text);
    if (timeout == 0) throw InputError("it must be above 0");
  };
  arguments.option("--timeout", "TIME", set_timeout,
                   "After which a pass hangs (default: 10s, and more for a large problem)");
  if (splits) {
    arguments.option(
        "--shard", "I/N", [this](Text text) { shard = parse_shard(text); },
        "Run every Nth case, from the Ith; `merge` joins the reports");
  }
  arguments.option(
      "--top-k", "N",
      [&](Text text) { options.requirements.push_back(fmt::format("top-k={}", parse_integer(text, 1))); },
      "The lanes in each query's list of indices, for a Python kernel that takes such lists");
  arguments.flag("--exact", options.exact, "Judge every element in fp64, with no screen before it");
  arguments.flag(
      "--delays", [this](bool on) { options.no_delays = !on; },
      "Hold up warps on a GPU, to bring out latent races (default: on)");
  arguments.switch_on("--no-refusals", no_refusals, "Fail if the kernel refuses an ordinary case");

  arguments.group("Case files");
  arguments.option("--out", "DIR", out, "Default: attn-check-out");
  arguments.flag("--dump", dump, "Write the tensors on a pass too");
  arguments.option(
      "--max-dump", "SIZE", [this](Text text) { max_dump = parse_bytes(text); },
      "Above it a file keeps the recipe or a sample (default: 1GiB)");
}

Filing KernelFlags::filing(std::optional<Layout> layout) const {
  Words words{"--kernel", options.kernel};
  const auto add = [&](const char* flag, Text value) {
    if (!value.empty()) words.insert(words.end(), {flag, value});
  };
  if (layout && needs_python(options.kernel)) add("--layout", std::string(name_of(*layout)));
  add("--task", options.task);
  if (!task) add("--axes", options.axes);
  add("--framework", options.framework);
  for (const auto& [ours, theirs] : options.names) {
    if (needs_python(options.kernel)) add("--map", fmt::format("{}={}", ours, theirs));
  }
  add("--call", options.call);
  for (const std::string& arg : options.args) add("--arg", arg);
  for (const std::string& item : options.requirements) {
    if (!task || std::ranges::count(task->requirements, item) == 0) add("--requires", item);
  }
  add("--python", python);
  if (!devices.empty() && devices[0] == "cpu") add("--device", "cpu");
  if (timeout) add("--timeout", fmt::format("{}", *timeout));
  return {.request = {.folder = out, .most_bytes = max_dump, .kernel = options.kernel},
          .on_pass = dump,
          .replay_words = words,
          .python = python};
}

void KernelFlags::share_names(Source& source) {
  options.names = source.options.names;
  options.shares_names = !source.files.empty();
  source.options.shares_names = needs_python(options.kernel);
}

void KernelFlags::follow_task(Pins& pins, Report& report) {
  if (options.task.empty()) {
    if (!workloads.empty()) throw InputError("--workloads needs the definition, as --task");
    return;
  }
  if (options.kernel.empty()) throw InputError("name the task's solution with --kernel");
  if (!needs_python(options.kernel) || options.kernel.starts_with("torch:"))
    throw InputError("a task's solution is a Python file, a function in one, or a solution's JSON file");
  catch_interrupts();
  KernelOptions placed = options;
  placed.device = expand(devices)[0];
  task = examine_task(described_task(options.task, workloads, python), placed, python);
  report.environment["task"] = options.task;
  report.assume(fmt::format("the task's own reference was seen to compute attention on the axes {}: {}",
                            task->axes, describe(task->sample.problem)));
  if (task->workloads.empty()) report.assume("no workload of the task is run; --workloads names them");
  impose(*task, pins, options);
  impose(*task, pins, placed);
  if (report.command == "audit") list_launches(*task, placed, python, report);
}

void KernelFlags::run(std::optional<Layout> layout, const Pins* pins, Report& report,
                      const std::function<void(Session&, Shard)>& work) const {
  if (options.kernel.empty())
    throw InputError("name the kernel with --kernel; `attn-check kernels` lists the shipped ones");
  if (report.subject.empty()) report.subject = options.kernel;
  report.shard = shard;
  report.environment["seed"] = std::to_string(seed);
  report.environment["version"] = ATTN_CHECK_VERSION;
  catch_interrupts();
  std::signal(SIGPIPE, SIG_IGN);  // A log that nobody reads any more must not end the run.
  const Words names = expand(devices);
  const Shard own = shard.value_or(Shard{});
  const auto run_on = [&](int64_t index, Report& part) {
    KernelOptions placed = options;
    placed.device = names[index];
    if (layout) placed.layout = name_of(*layout);
    for (const Pins& each : pins != nullptr ? pins->one_value_each() : std::vector<Pins>{}) {
      Problem pinned;
      each.apply_to(pinned, 0);
      placed.expect(pinned);
    }
    const Stopwatch clock;
    Supervisor supervisor(placed, python, timeout);
    Progress progress(report.command);
    const auto show = [&](double fraction, Text text) {
      if (index == 0) progress.update(fraction, text);
    };
    Session session{supervisor, part, filing(layout), no_refusals, show};
    session.clock = clock;
    if (task) session.only_shortcuts = task->shortcuts;
    if (pins != nullptr && !task) find_way_of_calling(session, *pins);
    describe_kernel(session);
    work(session, {own.index + index * own.count, own.count * std::ssize(names)});
  };
  if (names.size() == 1) return run_on(0, report);

  std::vector<Report> parts(names.size(), report);
  std::vector<std::future<void>> runs;
  runs.reserve(names.size());
  for (int64_t i = 0; i < std::ssize(names); ++i)
    runs.push_back(std::async(std::launch::async, run_on, i, std::ref(parts[i])));
  for (size_t i = 0; i < names.size(); ++i) {
    try {
      runs[i].get();
    } catch (const Inconclusive& stop) {
      parts[i].doubt(fmt::format("{}: {}", names[i], stop.what()));
    }
  }
  for (const Report& part : parts) merge_into(report, part);
  report.environment["devices"] = listed(names);
}

void declare_probes(Arguments& arguments, ProbeChoice& choice) {
  const auto adding_to = [](Words& names) {
    return [&names](Text text) {
      for (const std::string& name : split(text, ',')) names.emplace_back(probe_named(name).name);
    };
  };
  Words names;
  for (const Probe& probe : all_probes()) names.emplace_back(probe.name);
  arguments.group("Probes");
  arguments.option("--probe", "P,..", adding_to(choice.only), "Run just these, of " + listed(names));
  arguments.option("--skip", "P,..", adding_to(choice.skipped), "Leave these out");
}

std::string shaping_flags(const Words& typed) {
  constexpr std::array kLeftOut{"--device", "--shard",    "--seed",   "--out",  "--json",         "--junit",
                                "--html",   "--baseline", "--python", "--jobs", "--for-sanitizer"};
  Words kept;
  for (size_t i = 2; i < typed.size(); ++i) {
    const std::string flag = typed[i].substr(0, typed[i].find('='));
    if (std::ranges::count(kLeftOut, flag) == 0) {
      kept.push_back(typed[i]);
    } else if (flag == typed[i]) {
      ++i;
    }
  }
  return shell_line(kept);
}

}  // namespace attn
