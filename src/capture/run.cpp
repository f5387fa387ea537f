#include "capture/run.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "capture/blame.hpp"
#include "capture/inspector.hpp"
#include "core/environment.hpp"
#include "core/error.hpp"
#include "core/text.hpp"
#include "io/interpret/fields.hpp"
#include "io/process.hpp"
#include "report/merge.hpp"

namespace attn::capture {
namespace {

namespace fs = std::filesystem;

constexpr const char* kPackageLink = "package";

struct Account {
  int64_t first_error_turn;
  int64_t rank;
  int64_t unread;
  Report report;
};

std::string joined(const std::string& first, char separator, const std::string& second) {
  return first.empty() || second.empty() ? first + second : first + separator + second;
}

Account read_account(const Settings& settings, const fs::path& path, bool program_failed) {
  Journal journal(path, Journal::Open::existing);
  const Journal::Facts& facts = journal.facts();
  Account account{facts.first_error_turn, facts.rank, facts.unread, journal.load()};
  account.report.coverage.forward.judged = facts.read[0];
  account.report.coverage.backward.judged = facts.read[1];
  // A program may catch an exception and carry on; activation checkpointing does so all the time.
  if (facts.flight == Journal::Flight::running ||
      (facts.flight == Journal::Flight::threw && program_failed)) {
    Finding finding =
        blame_flight(facts.call, facts.rank < 0 ? std::nullopt : std::optional(facts.rank), facts.flight);
    add_case(finding, settings, facts.call, inputs_in(journal));
    account.report.add(finding);
    account.first_error_turn = std::min(account.first_error_turn, facts.call.turn);
  }
  return account;
}

/// Ranks share their gradients and activations, and with them their NaNs.
void point_to_first_rank(std::vector<Account>& accounts) {
  if (accounts.empty() || accounts[0].rank < 0) return;
  for (Account& account : accounts) {
    for (Finding& finding : account.report.findings) {
      if (finding.code != Code::non_finite_input || account.first_error_turn <= accounts[0].first_error_turn)
        continue;
      finding.notes.push_back({"earlier", fmt::format("rank {} went wrong first, and may have passed this on",
                                                      accounts[0].rank)});
    }
  }
}

void state_limits(const Settings& settings, int64_t unread, Report& report) {
  Coverage& coverage = report.coverage;
  const auto values_of = [&](const char* group) {
    const auto found = coverage.values.find(group);
    return found == coverage.values.end() ? std::map<std::string, int64_t>{} : found->second;
  };
  int64_t& unwatched = coverage.counts["unwatched"] = unread;
  for (const auto& [why, count] : values_of(kUnwatched)) {
    unwatched += count;
    report.doubt(fmt::format("{} not watched: {}", counted(count, "call"), why));
  }
  for (const auto& [what, count] : values_of(kUnseen)) report.doubt("attention ran unseen: " + what);
  for (const auto& [what, count] : values_of(kBlindSpots)) {
    report.assume(fmt::format("blind spot{}: {}",
                              count > 1 ? fmt::format(" ({} times)", with_commas(count)) : "", what));
  }
  if (unread > 0) {
    report.doubt(
        fmt::format("a process ended before the scans of its last {} were read", counted(unread, "call")));
  }
  const bool saw_any = coverage.forward.judged + coverage.backward.judged > 0;
  const auto require = [&](const std::string& topic, bool done, const std::string& obstacle) {
    coverage.ask({topic, done ? Answer::judged : Answer::open});
    if (!done) report.doubt(obstacle);
  };
  require("an attention call", saw_any || !report.findings.empty(),
          unwatched > 0
              ? "no attention call could be watched"
              : "no attention call was seen; --watch MODULE:FUNCTION wraps a kernel that is not PyTorch's");
  if (saw_any && settings.verify > 0)
    require("--verify", coverage.counts["verified"] > 0, "no call could be verified");
  if (saw_any && !settings.calls.empty()) {
    require("--calls", coverage.counts["dumped"] > 0,
            fmt::format("no call from number {} on was dumped", settings.calls.begin));
  }
}

void summarise(const Settings& settings, Report& report) {
  auto& counts = report.coverage.counts;
  counts["calls"] = report.coverage.forward.judged;
  report.summary =
      fmt::format("{} forward and {} backward calls scanned", with_commas(report.coverage.forward.judged),
                  with_commas(report.coverage.backward.judged));
  if (settings.verify > 0) report.summary += fmt::format(", {} verified", with_commas(counts["verified"]));
  if (counts["unwatched"] > 0)
    report.summary += fmt::format(", {} not watched", with_commas(counts["unwatched"]));
  if (const auto modules = report.coverage.values.find(kVerifiedModules);
      modules != report.coverage.values.end()) {
    const auto names = modules->second | std::views::keys;
    report.results.push_back(
        {"verified", fmt::format("in {}: {}", counted(std::ssize(modules->second), "module"),
                                 first_few({names.begin(), names.end()}))});
  }
  if (!settings.calls.empty() && counts["dumped"] > 0) {
    report.results.push_back(
        {"dumped", fmt::format("{} in {}", counted(counts["dumped"], "case file"), settings.out.string())});
  }
}

}  // namespace

std::map<std::string, std::string> prepare_run(Settings& settings) {
  // The program may change its working folder.
  settings.out = fs::absolute(settings.out).lexically_normal();
  fs::path existing = settings.out;
  std::error_code ignored;
  while (!fs::exists(existing, ignored) && existing.has_relative_path()) existing = existing.parent_path();
  if (!fs::is_directory(existing) || access(existing.c_str(), W_OK) != 0) {
    throw InputError(fmt::format("cannot write case files to {}: {} is not a writable folder",
                                 settings.out.string(), existing.string()));
  }
  std::string folder = fs::absolute(fs::temp_directory_path()) / "attn-check-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr)
    throw Inconclusive(fmt::format("cannot make {}: {}", folder, strerror(errno)));
  settings.journals = folder;

  // These lists have no way to quote a separator.
  fs::path package = package_folder();
  if (package.string().find_first_of(" :") != std::string::npos) {
    fs::create_directory_symlink(package, settings.journals / kPackageLink);
    package = settings.journals / kPackageLink;
  }
  auto environment = settings.to_environment();
  environment["PYTHONPATH"] = joined(package / "startup", ':', variable("PYTHONPATH"));
  environment["LD_PRELOAD"] = joined(variable("LD_PRELOAD"), ':', package / "libattn_check_preload.so");
  // AddressSanitizer would refuse to start after any preloaded library, though ours replaces no function.
  environment["ASAN_OPTIONS"] = joined("verify_asan_link_order=0", ':', variable("ASAN_OPTIONS"));
  return environment;
}

void gather_run(const Settings& settings, bool program_failed, Report& report) {
  std::vector<Account> accounts;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(settings.journals, error)) {
    if (entry.path().filename() == kPackageLink) continue;
    try {
      accounts.push_back(read_account(settings, entry.path(), program_failed));
    } catch (const std::exception& failure) {
      report.doubt(failure.what());
    }
  }
  if (error) report.doubt(fmt::format("cannot read {}: {}", settings.journals.string(), error.message()));
  fs::remove_all(settings.journals, error);

  std::ranges::sort(accounts, {},
                    [](const Account& account) { return std::pair(account.first_error_turn, account.rank); });
  point_to_first_rank(accounts);
  int64_t unread = 0;
  for (const Account& account : accounts) {
    merge_into(report, account.report);
    unread += account.unread;
    const Coverage& coverage = account.report.coverage;
    if (coverage.forward.judged + coverage.backward.judged > 0) ++report.coverage.counts["processes"];
  }
  std::ranges::stable_partition(report.findings,
                                [](const Finding& finding) { return is_error(finding.code); });
  state_limits(settings, unread, report);
  summarise(settings, report);
}

}  // namespace attn::capture
