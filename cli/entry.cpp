#include <fmt/format.h>
#include <spdlog/cfg/env.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <vector>

#include "cli/commands.hpp"
#include "core/error.hpp"
#include "runner/host.h"
#include "runner/worker_pool.hpp"

namespace attn {
namespace {

std::vector<CommandEntry> commands() {
  return {
      // One line for each command, in the order of the help.
      {"check", "Scan saved tensors and judge their results; with --kernel, run it too", declare_check},
      {"diff", "Compare two saved sets, tensor by tensor", declare_diff},
      {"sweep", "Rerun a kernel under many seeds, and tell a race from harmless drift", declare_sweep},
      {"audit", "Search a kernel for faults, name them, and shrink each to a small case", declare_audit},
      {"capture", "Find the attention call that breaks a training run", declare_capture},
      {"sanitize", "Run compute-sanitizer, and fail on what it finds", declare_sanitize},
      {"merge", "Join the JSON reports of the shards of one run", declare_merge},
      {"kernels", "List the kernels that can be named, and the planted defects", declare_kernels},
      {"explain", "Say what a finding code means, and what usually causes it", declare_explain},
  };
}

}  // namespace
}  // namespace attn

extern "C" ATTN_EXPORT int attn_check_main(int argc, const char* const* argv) {
  spdlog::set_default_logger(spdlog::stderr_logger_mt("attn-check"));
  spdlog::set_pattern("attn-check: %v");
  spdlog::cfg::load_env_levels();
  if (argc == 2 && argv[1] == std::string_view(attn::kHostCommand)) {
    const AttnHostHooks hooks{.fork = fork};
    return attn_check_host(&hooks);
  }
  try {
    return attn::run_command_line(argc, argv, attn::commands());
  } catch (const attn::InputError& error) {
    spdlog::error("{}", error.what());
    return 2;
  } catch (const std::exception& error) {
    spdlog::error("inconclusive: {}", error.what());
    return 3;
  }
}
