#include "sanitizer/session.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <sstream>

#include "core/error.hpp"
#include "core/text.hpp"
#include "sanitizer/faults.hpp"

namespace attn::sanitizer {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kSanitizersOwnLimit = 100;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::string find_sanitizer(const std::string& stated) {
  if (!stated.empty()) {
    if (const auto found = find_program(stated)) return *found;
    throw Inconclusive(fmt::format("the sanitizer {} does not exist or is not executable", stated));
  }
  if (const auto found = find_program("compute-sanitizer")) return *found;
  for (const std::string& toolkit : {variable("CUDA_HOME"), std::string("/usr/local/cuda")}) {
    if (const auto found = find_program(toolkit + "/bin/compute-sanitizer")) return *found;
  }
  throw Inconclusive(
      "compute-sanitizer is not in PATH, $CUDA_HOME or /usr/local/cuda: install the CUDA toolkit, or pass "
      "--sanitizer");
}

/// Without a GPU the sanitizer reports no error. The driver is asked directly, since any GPU will do here
/// and any build of ours.
void require_gpu() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  if (driver == nullptr) throw Inconclusive("no usable GPU: no NVIDIA driver is installed");
  const auto initialise = reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit"));
  const auto count_devices = reinterpret_cast<int (*)(int*)>(dlsym(driver, "cuDeviceGetCount"));
  int count = 0;
  if (initialise == nullptr || count_devices == nullptr || initialise(0) != 0 || count_devices(&count) != 0 ||
      count == 0) {
    throw Inconclusive("no usable GPU: the NVIDIA driver finds none");
  }
}

/// Returns the number of records.
int64_t add_records(const fs::path& xml, const std::string& tool, const KernelFilter& filter,
                    AddressBook addresses, Report& report) {
  Faults faults(std::move(addresses));
  int64_t records = 0;
  read_records(xml, [&](const Record& record) {
    ++records;
    if (record.device_stack.empty() || filter.admits(record.device_stack.back().function)) faults.add(record);
  });
  for (Finding& finding : faults.findings()) {
    finding.probe = tool;
    report.add(std::move(finding));
  }
  for (const std::string& doubt : faults.doubts()) report.doubt(doubt);
  report.coverage.counts["records"] += records;
  return records;
}

/// Why the run may have missed a fault, or nothing.
std::string gap_in(const Outcome& outcome, const Options& options) {
  if (outcome.end == Outcome::End::interrupted) return "interrupted";
  if (outcome.end == Outcome::End::timed_out) {
    return fmt::format("the program was still running after {:g} s (--timeout)", options.timeout);
  }
  if (options.require_launch && outcome.program_exit && outcome.kernels.empty()) {
    return "the program launched no kernel";
  }
  if (outcome.xml.empty()) return "compute-sanitizer wrote no report: " + outcome.last_words;
  if (!outcome.program_exit) return "the program did not run to its end: " + outcome.last_words;
  if (!options.require_launch) return {};
  // A kernel whose name is not known cannot vouch for a filter that asks for some.
  const auto admitted = [&](const std::string& name) { return options.filter.admits(name); };
  if (std::ranges::any_of(outcome.kernels, admitted)) return {};
  return fmt::format("the filters leave none of the {} launched, such as {:.120}",
                     counted(std::ssize(outcome.kernels), "kernel"), *outcome.kernels.rbegin());
}

}  // namespace

Session::Session(Options options) : options_(std::move(options)) {
  options_.sanitizer = find_sanitizer(options_.sanitizer);
  require_gpu();
  std::string pattern = fs::absolute(fs::temp_directory_path()) / "attn-check-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) {
    throw Inconclusive(fmt::format("cannot make the folder {}: {}", pattern, std::strerror(errno)));
  }
  folder_ = pattern;
}

Session::~Session() {
  std::error_code ignored;
  fs::remove_all(folder_, ignored);
}

Outcome Session::run(const std::string& tool, const std::vector<std::string>& program, Report& report,
                     const fs::path& trial_log) {
  fs::create_directory(folder_ / tool);
  Outcome outcome = run_tool(tool, program, options_, folder_ / tool);
  report.environment["sanitizer"] = options_.sanitizer;
  std::string gap = gap_in(outcome, options_);
  try {
    const KernelFilter left_to_us = takes_filter(tool) ? KernelFilter{} : options_.filter;
    if (!outcome.xml.empty() &&
        add_records(outcome.xml, tool, left_to_us, AddressBook(trial_log), report) >= options_.max_records) {
      gap = fmt::format("it stopped at {}, so other faults may be hidden (--max-records)",
                        counted(options_.max_records, "record"));
    }
  } catch (const InputError& error) {
    gap = error.what();
  }
  if (!gap.empty()) report.doubt(fmt::format("{}: {}", tool, gap));
  report.coverage.ask({tool, gap.empty() ? Answer::judged : Answer::open});
  report.coverage.probes[tool].judged += gap.empty() ? 1 : 0;
  return outcome;
}

void add_saved_report(const fs::path& xml, Report& report) {
  if (add_records(xml, "", {}, {}, report) == kSanitizersOwnLimit) {
    report.assume(
        fmt::format("{} is complete, though {} records is where the sanitizer stops without "
                    "--print-limit 0",
                    xml.string(), kSanitizersOwnLimit));
  }
  report.coverage.ask({"the records in " + xml.string(), Answer::judged});
  report.assume("the programs ran to their end and launched kernels, which a saved report does not show");
}

std::optional<fs::path> find_program(const std::string& word) {
  std::istringstream folders(word.find('/') == word.npos ? variable("PATH") : ".");
  for (std::string folder; std::getline(folders, folder, ':');) {
    const fs::path path = fs::path(folder) / word;
    std::error_code ignored;
    if (fs::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0) return fs::absolute(path);
  }
  return std::nullopt;
}

}  // namespace attn::sanitizer
