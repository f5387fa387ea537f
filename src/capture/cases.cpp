#include "capture/cases.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "capture/quiet.hpp"
#include "core/error.hpp"
#include "core/text.hpp"
#include "io/case_file/writer.hpp"

namespace attn::capture {
namespace {

std::string what_is_kept(const Call& call, const Selection& selection) {
  if (selection.extent != Extent::sample) return "";
  return fmt::format("the call did not fit in --max-dump, so the case file holds just KV head {}{}",
                     selection.kv_head,
                     call.has_tables() ? "" : fmt::format(" of batch entry {}", selection.batch));
}

/// A mask or score function counts the batch entries and heads of the whole call.
Call as_saved(Call call, const HostCopy& copy) {
  if (call.functions != 0 && copy.selection.extent != Extent::whole) call.leave_out_functions(kMaskMod);
  return with_functions_checked(call);
}

PerRole<Origin> origins_of(const Call& call) {
  PerRole<Origin> origins;
  for (const Role role : kRoles) {
    if (!call.tensors[role] || call.storages[role] == 0) continue;
    const auto& all = call.storages.items;
    const auto first_in_storage = static_cast<int>(std::ranges::find(all, call.storages[role]) - all.begin());
    origins[role] = {std::string(name_of(role)), call.tensors[role].stride, call.offsets[role],
                     first_in_storage};
  }
  return origins;
}

/// Whether the kernel that the call names takes this problem. PyTorch's public call has fewer options than
/// its operators.
bool can_replay(const Call& call, const Problem& problem) {
  if (call.kernel.empty() || !call.unmodelled.empty()) return false;
  if (!call.kernel.text().starts_with("torch:") || problem.varlen()) return true;
  return !problem.windowed() && !problem.alibi && !problem.ragged() &&
         (!problem.alignment_matters() || problem.align == Align::top_left);
}

std::string replay_line(const Call& call, const Problem& problem, const std::string& file) {
  std::vector<std::string> words{"attn-check", "check", file};
  if (can_replay(call, problem)) {
    words.insert(words.end(),
                 {"--kernel", call.kernel.text(), "--device", call.device.is_cuda() ? "cuda" : "cpu"});
    if (!call.kernel.text().starts_with("torch:") && call.layout == Layout::bshd && !problem.varlen()) {
      words.insert(words.end(), {"--layout", "bshd"});
    }
  }
  return shell_line(words);
}

}  // namespace

std::filesystem::path save_call(const Settings& settings, const Call& made, const HostCopy& copy,
                                std::optional<int64_t> rank, const std::string& stem,
                                const std::string& why) {
  if (copy.selection.extent == Extent::nothing) {
    throw Inconclusive(
        fmt::format("not even one head of the call fitted in --max-dump {}", byte_size(settings.max_dump)));
  }
  const Call call = as_saved(made, copy);
  CaseContents contents{problem_of(call, copy.tensors), copy.tensors, origins_of(call)};
  for (const Role role : kIndexInputs) contents.tensors[role] = {};
  contents.tensors[kSeed] = contents.tensors[kSeedOffset] = {};
  if (contents.tensors[Role::lse] && !has_standard_lse(contents.problem)) {
    contents.extras["kernel_lse"] = std::exchange(contents.tensors[Role::lse], {});
  }
  contents.align_stated = call.stated(kAlign).has_value();
  if (can_replay(call, contents.problem)) contents.kernel = call.kernel.text();
  contents.note = why;
  if (copy.selection.extent == Extent::sample) contents.note += "; " + what_is_kept(call, copy.selection);
  if (!call.unmodelled.empty()) contents.note += "; the argument " + call.unmodelled.text() + " is left out";
  contents.environment = {{"operator", call.name.text()},
                          {"call", std::to_string(call.number)},
                          {"pass", name_of(call.pass())},
                          {"device", name_of(call.device)}};
  if (rank) contents.environment["rank"] = std::to_string(*rank);
  if (!call.place.module.empty()) contents.environment["module"] = call.place.module.text();
  if (call.place.step >= 0) contents.environment["step"] = std::to_string(call.place.step);
  if (call.place.replay > 0) contents.environment["replay"] = std::to_string(call.place.replay);
  if (!call.place.stack.empty()) contents.environment["stack"] = call.place.stack.text();

  const QuietWrites quiet;
  return write_new_case(
      settings.out,
      fmt::format("{}{}{}-{}", stem, rank ? fmt::format("-rank{}", *rank) : "",
                  call.number >= 0 ? fmt::format("-call{}", call.number) : "", name_of(call.pass())),
      contents);
}

Finding finding_about(const Call& call, std::optional<int64_t> rank, Code code, const std::string& message) {
  Finding finding{.code = code, .message = rank ? fmt::format("rank {}: {}", *rank, message) : message};
  finding.key = rank ? fmt::format("{} on rank {}", name_of(call.pass()), *rank) : name_of(call.pass());
  if (call.number >= 0) finding.call = call.number;
  finding.rank = rank;
  finding.where = call.place.where();
  finding.pass = call.pass();
  return finding;
}

void add_case(Finding& finding, const Settings& settings, const Call& made, const HostCopy& copy) {
  const Call call = as_saved(made, copy);
  std::string subject = fmt::format("{} on {}", call.name.text(), name_of(call.device));
  std::vector<Note> notes;
  try {
    Problem problem;
    if (copy.selection.extent != Extent::nothing) problem = problem_of(call, copy.tensors);
    if (copy.selection.extent == Extent::whole) subject += ": " + describe(problem);
    finding.case_file =
        save_call(settings, call, copy, finding.rank, std::string(name_of(finding.code)), finding.message);
    finding.replay = replay_line(call, problem, finding.case_file);
    if (copy.selection.extent == Extent::sample)
      notes.push_back({"sample", what_is_kept(call, copy.selection)});
    if (!call.unmodelled.empty()) notes.push_back({"left out", "the argument " + call.unmodelled.text()});
  } catch (const std::exception& error) {
    notes.push_back({"no case", error.what()});
  }
  finding.notes.push_back({"kernel", subject});
  finding.notes.insert(finding.notes.end(), notes.begin(), notes.end());
}

}  // namespace attn::capture
