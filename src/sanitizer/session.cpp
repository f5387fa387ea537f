#include "sanitizer/session.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "core/error.hpp"
#include "core/text.hpp"
#include "device/driver.hpp"
#include "io/process.hpp"
#include "sanitizer/false_reports.hpp"
#include "sanitizer/faults.hpp"
#include "sanitizer/installation.hpp"

namespace attn::sanitizer {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kSanitizersOwnLimit = 100;

/// Returns the number of records.
int64_t add_records(const fs::path& xml, const std::function<bool(const Record&)>& counts,
                    const std::function<void(Finding&)>& complete, AddressBook addresses, Report& report) {
  Faults faults(std::move(addresses));
  int64_t records = 0;
  read_records(xml, [&](const Record& record) {
    ++records;
    if (counts(record)) faults.add(record);
  });
  for (Finding& finding : faults.findings()) {
    complete(finding);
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
  require_gpu();  // Without one the sanitizer reports no error.
  version_ = usable_version(options_.sanitizer);
  options_.cache_off = std::getenv(kNoCache) == nullptr;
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
  const fs::path folder = folder_ / (options_.cache_off ? tool : tool + "-cached");
  fs::create_directory(folder);
  Outcome outcome = run_tool(tool, program, options_, folder);
  report.environment["sanitizer"] = options_.sanitizer;
  report.environment["sanitizer_version"] = version_;
  // Without its cache PyTorch allocates while it records a graph, which CUDA forbids. The failed calls are
  // then our doing, but what the kernels did until then stands.
  const bool spoilt = options_.cache_off && outcome.recorded_graph && outcome.program_exit.value_or(0) != 0;
  const auto counts = [&](const Record& record) {
    if (record.device_stack.empty()) return !spoilt || !record.racers.empty();
    return takes_filter(tool) || options_.filter.admits(record.device_stack.back().function);
  };
  const auto complete = [&](Finding& finding) {
    finding.probe = tool;
    doubt_if_listed_as_false(finding, version_, outcome);
  };
  std::string gap = gap_in(outcome, options_);
  try {
    if (!outcome.xml.empty() &&
        add_records(outcome.xml, counts, complete, AddressBook(trial_log), report) >= options_.max_records) {
      gap = fmt::format("it stopped at {}, so other faults may be hidden (--max-records)",
                        counted(options_.max_records, "record"));
    }
  } catch (const InputError& error) {
    gap = error.what();
  }
  if (spoilt) {
    fmt::print(stderr,
               "attn-check: the program records a CUDA graph; running {} again with PyTorch's cache on\n",
               tool);
    report.assume(
        "no access goes astray inside the blocks of PyTorch's cache, which a program that records a CUDA "
        "graph needs");
    options_.cache_off = false;
    return run(tool, program, report, trial_log);
  }
  if (!gap.empty()) report.doubt(fmt::format("{}: {}", tool, gap));
  report.coverage.ask({tool, gap.empty() ? Answer::judged : Answer::open});
  report.coverage.probes[tool].judged += gap.empty() ? 1 : 0;
  return outcome;
}

std::vector<std::string> own_command(const std::vector<std::string>& arguments, bool is_silent) {
  std::vector<std::string> words{"sh", "-c",
                                 is_silent ? R"(exec "$@" > /dev/null 2>&1)" : R"(exec "$@" > /dev/null)",
                                 "sh", own_program()};
  words.insert(words.end(), arguments.begin(), arguments.end());
  return words;
}

void add_saved_report(const fs::path& xml, Report& report) {
  if (add_records(
          xml, [](const Record&) { return true; }, [](Finding&) {}, {}, report) == kSanitizersOwnLimit) {
    report.assume(
        fmt::format("{} is complete, though {} records is where the sanitizer stops without "
                    "--print-limit 0",
                    xml.string(), kSanitizersOwnLimit));
  }
  report.coverage.ask({"the records in " + xml.string(), Answer::judged});
  report.assume("the programs ran to their end and launched kernels, which a saved report does not show");
}

}  // namespace attn::sanitizer
