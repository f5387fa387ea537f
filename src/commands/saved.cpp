#include "commands/saved.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "commands/check.hpp"
#include "core/error.hpp"
#include "core/text.hpp"
#include "io/case_file/writer.hpp"
#include "judge/other_results.hpp"
#include "judge/scan.hpp"

namespace attn {
namespace {

constexpr const char* kTooLarge = "the tensors are above --max-dump, so they are not copied";

bool is_recorded(const SavedCase& saved) { return !saved.trial.empty() || !saved.kernel.empty(); }

bool has_bad_inputs(const Report& report) {
  return std::ranges::count(report.findings, Code::non_finite_input, &Finding::code) > 0;
}

/// Returns the path, or nothing if the tensors are above --max-dump.
std::optional<std::string> write_copy(const SavedCase& saved, const DumpRequest& request,
                                      std::string_view stem, const std::string& note) {
  int64_t bytes = 0;
  for (const TensorView& view : saved.tensors.items)
    bytes += view ? view.without_broadcast().count() * size_of(view.dtype) : 0;
  if (bytes > request.most_bytes) return std::nullopt;
  return write_new_case(request.folder, std::string(stem),
                        {.problem = saved.problem,
                         .tensors = saved.tensors,
                         .origins = saved.origins,
                         .note = note,
                         .environment = request.environment,
                         .align_stated = saved.align_stated});
}

void file_failures(const SavedCase& saved, const Filing& filing, const std::vector<Finding*>& failures) {
  Finding& first = *failures[0];
  try {
    const auto path = write_copy(saved, filing.request, name_of(first.code), first.message);
    if (!path) return first.notes.push_back({"file", kTooLarge});
    for (Finding* finding : failures) {
      finding->case_file = *path;
      finding->replay = shell_line({"attn-check", "check", *path});
    }
  } catch (const InputError& error) {
    first.notes.push_back({"file", fmt::format("no case file: {}", error.what())});
  }
}

void file_stored(const SavedCase& saved, const Filing& filing, bool on_pass, Report& report) {
  // A case file has one copy of each input, so it cannot show what the backward dump alone holds, or
  // what became of a cache.
  std::vector<Finding*> failures;
  for (Finding& finding : report.findings) {
    const bool in_backward_dump =
        finding.code == Code::non_finite_input && finding.pass == Pass::backward && finding.tensor != "dout";
    if (is_error(finding.code) && !in_backward_dump && finding.code != Code::input_modified)
      failures.push_back(&finding);
  }
  if (failures.empty()) {
    if (on_pass)
      report.results.push_back(
          {"dump", write_copy(saved, filing.request, "pass", "written on request").value_or(kTooLarge)});
    return;
  }
  // The results that have their own names share a file, and each other one has its own.
  std::map<const OtherResult*, std::vector<Finding*>> groups;
  for (Finding* finding : failures) {
    const auto other = std::ranges::find(saved.other_results, finding->tensor, &OtherResult::name);
    groups[other == saved.other_results.end() || !other->role ? nullptr : &*other].push_back(finding);
  }
  for (const auto& [other, findings] : groups)
    file_failures(other == nullptr ? saved : with_result(saved, *other, other->role.value()), filing,
                  findings);
}

/// A stored excess is the inputs' doing if the kernel shows the same one, and passes the replay.
void settle_suspects(const std::vector<Figures>& stored, const Observation& own, Report& report) {
  const auto typical = [](const std::vector<Figures>& all, const std::string& tensor) {
    const auto found = std::ranges::find(all, tensor, &Figures::tensor);
    return found == all.end() ? 0 : found->typical;
  };
  std::erase_if(report.findings, [&](const Finding& finding) {
    return finding.code == Code::suspect && own.passed() &&
           typical(own.figures, finding.tensor) >= 0.75 * typical(stored, finding.tensor);
  });
  for (Finding& finding : report.findings) {
    if (finding.code == Code::suspect)
      std::erase_if(finding.notes, [](const Note& note) { return note.label == "next"; });
  }
}

}  // namespace

bool has_usable_inputs(Device& device, const SavedCase& saved, Report& report) {
  // A probe may have planted the NaN.
  if (!saved.trial.empty()) return true;
  SavedCase inputs = saved;
  for (const Role role : kOutputs) inputs.tensors[role] = {};
  inputs.other_results.clear();
  inputs.caches_after = {};
  std::vector<std::string> results;
  for (const Role role : kOutputs) {
    if (saved.tensors[role] && !is_recorded(saved)) results.emplace_back(name_of(role));
  }
  for (const OtherResult& other : saved.other_results) results.push_back(other.name);
  if (!results.empty()) report.assume("only the inputs are used, and not the stored " + listed(results));
  judge_stored(device, inputs, {}, report);
  if (!has_bad_inputs(report)) report.summary.clear();
  return !has_bad_inputs(report);
}

void check_stored(Device& device, SavedCall& call, const StoredOptions& options, const Filing& filing,
                  Report& report) {
  SavedCase& saved = choose_reading(device, call, options, report);
  const std::string advice =
      fmt::format("pass {} to repeat the call",
                  saved.trial.empty() ? "--kernel" : shell_line({"--kernel", saved.kernel}));
  if (saved.recipe_only) return report.doubt("the case file holds a recipe and no tensors; " + advice);
  judge_stored(device, saved, options, report);
  if (!is_recorded(saved)) return file_stored(saved, filing, filing.on_pass, report);
  if (report.verdict() == Verdict::fail) return;
  if (saved.tensors[Role::out]) return report.assume("only the stored results are judged; " + advice);
  report.doubt("the recorded call left no result; " + advice);
}

void check_saved(Device& device, SavedCall& call, StoredOptions options, Source source, Session& session,
                 const ProbeChoice& probes) {
  Report& report = session.report;
  options.needs_layout = options.kernel_follows = true;
  SavedCase& saved = choose_reading(device, call, options, report);
  source.reading = &saved - call.readings.data();
  if (is_recorded(saved)) {
    if (!has_usable_inputs(device, saved, report)) return;
    if (source.files.size() == 1 && call.label.empty() && source.options.flags == ProblemFlags{})
      session.filing.replayed = source.files[0];
    check(session, trial_for_saved(session, saved, source), probes, !saved.trial.empty());
    return;
  }
  judge_stored(device, saved, options, report);
  file_stored(saved, session.filing, false, report);
  if (has_bad_inputs(report)) return;
  report.summary.clear();
  for (Finding& finding : report.findings) {
    if (finding.code == Code::inputs_differ) continue;
    finding.message = "the stored " + finding.message;
    finding.key += ", stored";
  }
  const std::vector<Figures> stored = report.coverage.tensors;
  settle_suspects(stored, check(session, trial_for_saved(session, saved, source), probes, false), report);
}

std::vector<SavedCall> read_and_scan(const Source& source, Report& report) {
  const std::vector<std::filesystem::path> paths(source.files.begin(), source.files.end());
  const std::unique_ptr<Device> host = open_device({});
  std::vector<SavedCall> calls;
  try {
    calls = read_calls(paths, source.options);
  } catch (const IncompleteCall& error) {
    for (const NamedTensor& tensor : read_tensors(paths, source.options)) {
      if (const auto finding = scan_named(*host, tensor)) report.add(*finding);
    }
    if (report.findings.empty())
      throw InputError(fmt::format("{}. A scan found no NaN or Inf", error.what()));
    report.doubt(error.what());
    report.summary = "the tensors were only scanned";
    return {};
  }
  std::set<std::string> results;  // These are scanned with their calls.
  for (const SavedCall& call : calls) {
    for (const OtherResult& other : call.readings[0].other_results) results.insert(other.name);
  }
  for (const NamedTensor& tensor : read_unused_tensors(paths, source.options)) {
    if (results.contains(tensor.name)) continue;
    if (auto finding = scan_named(*host, tensor)) {
      finding->code = Code::suspect;
      finding->notes.push_back({"next", "it is not known as a part of the call; --map says what it is"});
      report.add(*finding);
    }
  }
  return calls;
}

}  // namespace attn
