#include <fcntl.h>
#include <fmt/format.h>
#include <spdlog/cfg/env.h>
#include <spdlog/pattern_formatter.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <vector>

#include "cli/commands.hpp"
#include "core/error.hpp"
#include "report/markup.hpp"
#include "runner/host.h"
#include "runner/worker_pool.hpp"

namespace attn {
namespace {

/// The text of a log line, which may quote a kernel, with its control characters spelled out.
class PrintableText final : public spdlog::custom_flag_formatter {
 public:
  void format(const spdlog::details::log_msg& message, const std::tm& /*time*/,
              spdlog::memory_buf_t& line) override {
    const std::string text = printable({message.payload.data(), message.payload.size()});
    line.append(text.data(), text.data() + text.size());
  }
  std::unique_ptr<custom_flag_formatter> clone() const override { return std::make_unique<PrintableText>(); }
};

/// A socket or a file that got the number of a closed standard stream would receive what is printed.
void reserve_standard_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
}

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
  attn::reserve_standard_streams();
  spdlog::set_default_logger(spdlog::stderr_logger_mt("attn-check"));
  auto formatter = std::make_unique<spdlog::pattern_formatter>();
  formatter->add_flag<attn::PrintableText>('*').set_pattern("attn-check: %*");
  spdlog::set_formatter(std::move(formatter));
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
