#pragma once

#include "cli/arguments.hpp"
#include "commands/audit.hpp"
#include "commands/task.hpp"

namespace attn {

/// Which kernel, where it runs, and where its case files go.
struct KernelFlags {
  KernelOptions options;
  std::vector<std::string> devices;
  std::string python;
  std::optional<double> timeout;
  uint64_t seed = 0;
  std::optional<Shard> shard;
  std::string out = "attn-check-out";
  int64_t max_dump = int64_t{1} << 30;
  bool dump = false;
  bool no_refusals = false;
  std::string workloads;
  std::optional<Task> task;

  /// A command that `splits` its work also takes --shard and several devices.
  void declare(Arguments& arguments, bool splits);
  /// The kernel takes those entries of the files' --map that name its parameters.
  void share_names(Source& source);
  /// Reads --task, if there is one, and adds its limits to the pins and to these flags.
  void follow_task(Pins& pins, Report& report);
  Filing filing(std::optional<Layout> layout) const;

  /// Loads the kernel on each device, and runs `work` there with that device's share of the cases.
  /// A Python function is first tried within `pins`, unless they are null.
  void run(std::optional<Layout> layout, const Pins* pins, Report& report,
           const std::function<void(Session&, Shard)>& work) const;
};

/// --probe and --skip.
void declare_probes(Arguments& arguments, ProbeChoice& choice);

/// What the shards of one run have in common: the flags as typed, but for those of devices, shards and paths.
std::string shaping_flags(const std::vector<std::string>& typed);

}  // namespace attn
