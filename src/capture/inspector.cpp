#include "capture/inspector.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numbers>

#include "capture/blame.hpp"
#include "core/error.hpp"
#include "judge/stored.hpp"
#include "report/merge.hpp"
#include "screen/screen.hpp"

namespace attn::capture {
namespace {

constexpr const char* kUnverified = "unverified";
constexpr int64_t kRoomToScreen = int64_t{1} << 30;

/// One call in each run of `period`. Its place in the run moves by the golden ratio, which keeps step with no
/// number of layers.
bool is_due(int64_t number, int64_t period) {
  const int64_t run = number / period;
  const double place = std::fmod(static_cast<double>(run) * std::numbers::phi, 1);
  return number % period == static_cast<int64_t>(place * static_cast<double>(period));
}

/// Without the buffers that it is to fill.
Call inputs_of(Call call) {
  for (const Role role : kOutputs) {
    if (!call.reads(role)) call.tensors[role] = {};
  }
  return call;
}

void download_tensor(Device& device, const TensorView& host, const TensorView& from) {
  const TensorView source = from.without_broadcast();
  if (source.count() == 0) return;
  if (!device.id().is_cuda()) return device.copy(host.without_broadcast(), source);
  const Tensor dense = source.is_dense() ? Tensor{{}, source} : device.make_tensor(source.dtype, source.size);
  if (!source.is_dense()) device.copy(dense.view, source);
  device.download(host.data, dense.view.data, dense.view.span_bytes());
}

}  // namespace

HostCopy inputs_in(Journal& journal) {
  const Extract extract = extract_of(journal.facts().call);
  const Selection selection{journal.facts().extent, 0, 0};
  return {extract.packed(selection, journal.payload(extract.bytes(selection.extent))), selection};
}

Device& Inspector::device_for(const Call& call) {
  std::unique_ptr<Device>& device = devices_[{call.device.is_cuda() ? call.device.index : -1, call.stream}];
  if (!device) device = open_device(call.device, call.stream);
  return *device;
}

HostCopy Inspector::download(const Call& call, const std::function<std::byte*(int64_t)>& room) {
  const Extract extract = extract_of(call);
  const Selection selection{extract.within(settings_.max_dump), 0, 0};
  const HostCopy copy{extract.packed(selection, room(extract.bytes(selection.extent))), selection};
  for (const Role role : kRoles) {
    if (copy.tensors[role])
      download_tensor(device_for(call), copy.tensors[role], extract.part(role, selection));
  }
  return copy;
}

HostCopy Inspector::download(const Call& call, Buffer& memory) {
  return download(call, [&](int64_t bytes) {
    memory.reset(new std::byte[bytes], std::default_delete<std::byte[]>());
    return memory.get();
  });
}

void Inspector::before(const Call& call) {
  const std::lock_guard lock(mutex_);
  Journal::Facts& facts = process_report_.journal().facts();
  facts.flight = Journal::Flight::none;
  try {
    device_for(call).synchronize();
  } catch (const DeviceFault& fault) {
    process_report_.report(blame_fault(call, process_report_.rank(), fault.what(), true), call, nullptr);
    throw;
  }
  facts.call = inputs_of(call);
  // Another process may write its case file.
  if (call.functions != 0) facts.call.leave_out_functions(kMaskMod);
  facts.extent = Extent::nothing;
  try {
    facts.extent = download(facts.call, [&](int64_t bytes) {
                     return process_report_.journal().payload(bytes);
                   }).selection.extent;
  } catch (const Inconclusive& error) {
    process_report_.doubt(fmt::format("inputs could not be saved before a launch: {}", error.what()));
  }
  facts.flight = Journal::Flight::running;
}

void Inspector::after(const Call& call, bool threw) {
  const std::lock_guard lock(mutex_);
  Journal::Facts& facts = process_report_.journal().facts();
  // Another thread's call may have taken the journal's one place meanwhile.
  const bool is_saved = facts.flight == Journal::Flight::running && facts.call.turn == call.turn;
  try {
    device_for(call).synchronize();
  } catch (const DeviceFault& fault) {
    const HostCopy inputs = is_saved ? inputs_in(process_report_.journal()) : HostCopy{};
    process_report_.report(blame_fault(call, process_report_.rank(), fault.what(), false), call,
                           is_saved ? &inputs : nullptr);
    facts.flight = Journal::Flight::none;
    throw;
  }
  if (is_saved) facts.flight = threw ? Journal::Flight::threw : Journal::Flight::none;
}

void Inspector::wait(const Call& call) {
  const std::lock_guard lock(mutex_);
  device_for(call).synchronize();
}

void Inspector::land() {
  Journal::Flight running = Journal::Flight::running;
  std::atomic_ref(process_report_.journal().facts().flight)
      .compare_exchange_strong(running, Journal::Flight::threw);
}

void Inspector::examine(const Call& call) {
  const bool dumps = settings_.calls.holds(call.number);
  const bool verifies = settings_.verify > 0 && call.number >= 0 && is_due(call.number, settings_.verify);
  if (!dumps && !verifies) return;
  if (call.is_recorded) {
    return process_report_.edit([](Report& report) {
      report.assume("calls in CUDA graphs are scanned, but not verified or dumped");
    });
  }
  const std::lock_guard lock(mutex_);
  if (dumps) dump(call);
  if (verifies) verify(with_functions_checked(call));
}

void Inspector::dump(const Call& call) {
  try {
    Buffer memory;
    save_call(settings_, call, download(call, memory), process_report_.rank(), "dump",
              "asked for with --calls");
    process_report_.count("dumped");
  } catch (const DeviceFault&) {
    throw;
  } catch (const std::exception& error) {
    process_report_.doubt(fmt::format("{} could not be dumped: {}", title_of(call), error.what()));
  }
}

std::string Inspector::judge(const Call& call, Report& verdict) {
  if (call.has_dropout()) return "the mask of their dropout is not known";
  if (!call.unmodelled.empty()) return fmt::format("the argument {} is not modelled", call.unmodelled.text());
  if (!call.backward && !call.tensors[Role::out]) return "their result could not be read";
  Device& device = device_for(call);
  SavedCase saved{.tensors = call.tensors, .align_stated = call.stated(kAlign).has_value()};
  Tensors with_tables = call.tensors;
  std::vector<Tensor> tables;
  for (const Role role : kIndexInputs) {
    if (!call.tensors[role]) continue;
    with_tables[role] = tables.emplace_back(device.to_host(std::exchange(saved.tensors[role], {}))).view;
  }
  saved.problem = problem_of(call, with_tables);
  for (const Role role : kRoles)
    saved.origins[role] = {std::string(name_of(role)), call.tensors[role].stride};
  if (call.backward) saved.tensors[Role::out] = {};  // It was judged with the forward call.
  if (call.backward || !has_standard_lse(saved.problem)) saved.tensors[Role::lse] = {};
  try {
    validate(saved.problem);
    // The screen judges all of a call for the price of a sample, if the program leaves it room.
    const bool is_screened = is_worth_screening(saved.problem) && can_screen(device, saved.problem) &&
                             device.free_memory() > kRoomToScreen;
    judge_stored(device, saved,
                 {.on_device = true,
                  .sampled = !is_screened,
                  .sample_seed = static_cast<uint64_t>(call.turn),
                  .mean_will_do = true},
                 verdict);
  } catch (const InputError& error) {
    return error.what();
  } catch (const Inconclusive& error) {
    return error.what();
  }
  // The scans report these, and know which call was the first.
  if (std::erase_if(verdict.findings,
                    [](const Finding& found) { return found.code <= Code::non_finite_output; }) > 0) {
    return "they hold NaN or Inf";
  }
  if (!call.doubted.empty() && std::ranges::any_of(verdict.findings, &Finding::is_error)) {
    const std::string why = fmt::format("{} is set and not understood", call.doubted.text());
    process_report_.doubt(fmt::format("the results of {} are not attention as we read its arguments, but {}",
                                      call.name.text(), why));
    return why;
  }
  return verdict.findings.empty() && !verdict.inconclusive.empty() ? verdict.inconclusive.front() : "";
}

void Inspector::verify(const Call& call) {
  Report verdict;
  if (const std::string obstacle = judge(call, verdict); !obstacle.empty()) {
    process_report_.count(kUnverified);
    return process_report_.edit([&](Report& report) {
      if (report.assumed.size() < 16) report.assume("some calls were not verified: " + obstacle);
    });
  }
  process_report_.count("verified");
  if (!call.place.module.empty()) process_report_.count(kVerifiedModules, call.place.module.text());
  process_report_.edit(
      [&](Report& report) { merge_into(report, {.coverage = {.tensors = verdict.coverage.tensors}}); });
  for (Finding& finding : verdict.findings) {
    const Finding about =
        finding_about(call, process_report_.rank(), finding.code, title_of(call) + ": " + finding.message);
    finding.message = about.message;
    finding.key = about.key;
    finding.call = about.call;
    finding.rank = about.rank;
    finding.pass = about.pass;
    finding.where = about.where;
    Buffer memory;
    const bool is_new = std::ranges::count(reported_, finding.id()) == 0;
    if (is_new) reported_.push_back(finding.id());
    const HostCopy copy = is_new ? download(call, memory) : HostCopy{};
    process_report_.report(finding, call, &copy);
  }
}

}  // namespace attn::capture
