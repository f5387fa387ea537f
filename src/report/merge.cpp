#include "report/merge.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "core/error.hpp"
#include "core/text.hpp"

namespace attn {
namespace {

constexpr size_t kMissingShown = 8;

void add(int64_t& sum, int64_t more) { sum += more; }

void add(Tally& sum, const Tally& more) {
  sum.judged += more.judged;
  sum.refused += more.refused;
}

template <class T>
void add(std::map<std::string, T>& sums, const std::map<std::string, T>& more) {
  for (const auto& [key, value] : more) add(sums[key], value);
}

void add(Coverage& sum, const Coverage& more) {
  add(sum.forward, more.forward);
  add(sum.backward, more.backward);
  add(sum.probes, more.probes);
  add(sum.refusals, more.refusals);
  add(sum.values, more.values);
  add(sum.counts, more.counts);
  sum.add(more.tensors);
  for (const auto& [axis, size] : more.largest) sum.largest[axis] = std::max(sum.largest[axis], size);
  for (const Question& question : more.plan) sum.ask(question);
  sum.planned_cases = std::max(sum.planned_cases, more.planned_cases);
  sum.planned_cases_run += more.planned_cases_run;
}

/// One run words and orders its findings by the first case that shows each.
int64_t first_case(const Finding& finding) { return finding.case_number.value_or(INT64_MAX); }

void add(std::vector<Finding>& all, const Finding& more) {
  // One cause may spoil one shard's case with NaN, and another's with a wrong mask.
  const auto same = std::ranges::find_if(all, [&](const Finding& known) {
    return known.id() == more.id() || (known.key.starts_with(kAnyTensor) && known.key == more.key &&
                                       known.is_error() && more.is_error());
  });
  if (same == all.end()) return all.push_back(more);
  const int64_t occurrences = same->occurrences + more.occurrences;
  const bool accepted = same->accepted && more.accepted;
  const auto rank = [](const Finding& f) { return std::tuple(!f.is_error(), f.reach, first_case(f)); };
  if (rank(more) < rank(*same)) *same = more;
  same->occurrences = occurrences;
  same->accepted = accepted;
}

/// What all parts of one run have in common.
/// The machines of one captured run have different command lines, such as in torchrun's --node-rank.
std::vector<Note> identity_of(const Report& report) {
  std::vector<Note> identity{
      {"command", report.command},
      {"subject", report.command == "capture" ? "" : report.subject},
      {"number of shards", report.shard ? std::to_string(report.shard->count) : "none"}};
  for (const char* key : {"seed", "options", "version"}) {
    const auto found = report.environment.find(key);
    identity.push_back({key, found == report.environment.end() ? "none" : found->second});
  }
  return identity;
}

/// Returns whether they are parts of one run.
bool compare_identities(Report& whole, const NamedReport& first, const NamedReport& other) {
  const std::vector<Note> wanted = identity_of(first.report);
  const std::vector<Note> found = identity_of(other.report);
  const auto [a, b] = std::ranges::mismatch(wanted, found, {}, &Note::text, &Note::text);
  if (a == wanted.end()) return true;
  whole.doubt(fmt::format("{} and {} are not parts of one run: the {} is {} in one and {} in the other",
                          first.name, other.name, a->label, a->text, b->text));
  return false;
}

void check_shards(Report& whole, const std::vector<NamedReport>& parts) {
  std::map<int64_t, std::string> present;
  for (const NamedReport& part : parts) {
    if (!compare_identities(whole, parts[0], part) || !part.report.shard) continue;
    const auto [index, count] = *part.report.shard;
    if (const auto [known, added] = present.emplace(index, part.name); !added) {
      throw InputError(fmt::format("{} and {} are both shard {}/{}", known->second, part.name, index, count));
    }
  }
  if (present.empty()) return;
  const int64_t count = parts[0].report.shard->count;
  const int64_t absent = count - std::ssize(present);
  std::vector<std::string> missing;
  for (int64_t index = 0; index < count && missing.size() < kMissingShown; ++index) {
    if (!present.contains(index)) missing.push_back(fmt::format("{}/{}", index, count));
  }
  if (absent > std::ssize(missing)) missing.push_back(with_commas(absent - std::ssize(missing)) + " more");
  if (absent > 0) {
    whole.doubt(absent == 1 ? "shard " + missing[0] + " is missing"
                            : "shards " + listed(missing) + " are missing");
  }
}

/// A finding is fixed only if every part says so.
std::vector<std::string> fixed_in_all(const std::vector<NamedReport>& parts) {
  std::vector<std::string> fixed = parts[0].report.fixed;
  for (const NamedReport& part : parts) {
    std::erase_if(fixed,
                  [&](const std::string& id) { return std::ranges::count(part.report.fixed, id) == 0; });
  }
  return fixed;
}

/// Names every card and host that took part.
std::map<std::string, std::string> joint_environment(const std::vector<NamedReport>& parts) {
  std::map<std::string, std::set<std::string>> values;
  for (const NamedReport& part : parts) {
    for (const auto& [key, value] : part.report.environment) values[key].insert(value);
  }
  std::map<std::string, std::string> environment;
  for (const auto& [key, all] : values) environment[key] = fmt::format("{}", fmt::join(all, "; "));
  return environment;
}

}  // namespace

void merge_into(Report& whole, const Report& part) {
  for (const Finding& finding : part.findings) add(whole.findings, finding);
  for (const std::string& sentence : part.assumed) whole.assume(sentence);
  for (const std::string& reason : part.inconclusive) whole.doubt(reason);
  for (const Note& note : part.results) {
    const auto same = [&](const Note& known) { return known.label == note.label && known.text == note.text; };
    if (std::ranges::none_of(whole.results, same)) whole.results.push_back(note);
  }
  add(whole.coverage, part.coverage);
  whole.environment.insert(part.environment.begin(), part.environment.end());
  if (part.program_exit && whole.program_exit.value_or(0) == 0) whole.program_exit = part.program_exit;
  whole.unproven.insert(part.unproven.begin(), part.unproven.end());
  whole.strict = whole.strict || part.strict;
}

Report merge_run(std::vector<NamedReport> parts) {
  if (parts.empty()) throw InputError("name the JSON reports to merge");
  // The result must not depend on the order in which a shell lists the files.
  std::ranges::stable_sort(parts, {},
                           [](const NamedReport& part) { return part.report.shard.value_or(Shard{}).index; });
  Report whole{.command = parts[0].report.command, .subject = parts[0].report.subject};
  whole.environment = joint_environment(parts);
  for (const NamedReport& part : parts) merge_into(whole, part.report);
  std::ranges::stable_sort(whole.findings, {}, first_case);
  check_shards(whole, parts);
  if (whole.inconclusive.empty() && whole.coverage.unanswered().empty()) whole.fixed = fixed_in_all(parts);
  // A part's summary may count what only that part did.
  if (parts.size() == 1) {
    whole.summary = parts[0].report.summary;
  } else if (whole.coverage.forward == Tally{} && whole.coverage.backward == Tally{}) {
    whole.summary = counted(std::ssize(parts), "report") + " merged";
  }
  return whole;
}

}  // namespace attn
