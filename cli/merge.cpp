#include "report/merge.hpp"

#include <fmt/format.h>

#include <memory>
#include <set>

#include "cli/commands.hpp"
#include "cli/output.hpp"
#include "core/error.hpp"
#include "report/formats.hpp"

namespace attn {
namespace {

struct MergeFlags {
  std::vector<std::string> paths;
  OutputFlags output;
};

std::vector<NamedReport> read_all(const std::vector<std::string>& paths) {
  std::vector<NamedReport> parts;
  std::set<std::filesystem::path> seen;
  for (const std::string& path : paths) {
    parts.push_back({path, read_report(path)});
    if (std::filesystem::is_regular_file(path) && !seen.insert(std::filesystem::canonical(path)).second) {
      throw InputError(fmt::format("{}: is named twice", path));
    }
  }
  return parts;
}

}  // namespace

Action declare_merge(Arguments& arguments) {
  const auto flags = std::make_shared<MergeFlags>();
  arguments.words("reports", flags->paths, "The JSON reports of the shards of one run");
  flags->output.declare(arguments);
  return [flags] {
    return flags->output.publish("merge",
                                 [&](Report& report) { report = merge_run(read_all(flags->paths)); });
  };
}

}  // namespace attn
