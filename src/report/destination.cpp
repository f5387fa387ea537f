#include "report/destination.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <cstring>
#include <fstream>

#include "core/error.hpp"
#include "io/atomic_file.hpp"
#include "report/formats.hpp"

namespace attn {
namespace {

namespace fs = std::filesystem;

bool is_our_report(const fs::path& path) {
  std::string head(128, '\0');
  std::ifstream(path).read(head.data(), std::ssize(head));
  if (head.starts_with('<')) return head.find(kReportMark) != std::string::npos;
  try {
    read_findings(path);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace

void check_destination(const fs::path& path) {
  const auto refuse = [&](const std::string& cause) {
    throw InputError(fmt::format("{}: {}", path.string(), cause));
  };
  std::error_code ignored;
  const fs::file_status status = fs::status(path, ignored);
  if (fs::is_other(status)) return;
  if (fs::is_directory(status)) refuse("is a folder; name a file for the report");
  const fs::path folder = path.has_parent_path() ? path.parent_path() : ".";
  if (access((fs::exists(status) ? path : folder / "").c_str(), W_OK) != 0) {
    refuse(fmt::format("cannot be written: {}",
                       errno == ENOENT ? "its folder does not exist" : strerror(errno)));
  }
  if (fs::exists(status) && !fs::is_empty(path, ignored) && !is_our_report(path)) {
    refuse("exists and is not a report of attn-check, so it is not overwritten");
  }
}

void write_report(const fs::path& path, std::string_view text) {
  check_destination(path);
  write_text_file(path, text, IfExists::replace);
}

}  // namespace attn
