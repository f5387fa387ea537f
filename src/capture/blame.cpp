#include "capture/blame.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "capture/cases.hpp"
#include "core/text.hpp"

namespace attn::capture {
namespace {

std::string kind_of(const Sight& sight) {
  return sight.infinities == 0 && sight.nans > 0 ? "NaN"
         : sight.nans > 0                        ? "NaN and Inf"
         : sight.is_bad()                        ? "Inf"
                                                 : "NaN or Inf";
}

std::string counts_in(const Evidence& evidence) {
  std::vector<std::string> parts;
  for (const Role role : kRoles) {
    const Sight& sight = evidence.sights[role];
    if (!sight.is_bad()) continue;
    parts.push_back(fmt::format("{}: {} NaN, {} Inf", name_of(role),
                                with_commas(static_cast<int64_t>(sight.nans)),
                                with_commas(static_cast<int64_t>(sight.infinities))));
  }
  return fmt::format("{}", fmt::join(parts, "; "));
}

std::string peaks_in(const Call& call, const Evidence& evidence) {
  std::vector<std::string> parts;
  for (const Role role : {Role::q, Role::k, Role::v, Role::dout}) {
    const float peak = evidence.sights[role].peak();
    if (call.tensors[role] && peak > 0) parts.push_back(fmt::format("|{}| {:.3g}", name_of(role), peak));
  }
  return listed(parts);
}

std::string cause_in_kernel(const Call& call, const Outcome& outcome, const Dims& index) {
  const Role role = outcome.evidence->role;
  if (call.tensors[Role::k].count() == 0 && !call.unmodelled.empty())
    return "q was finite, and this function's cache is not scanned: either that or the kernel made it";
  if (call.tensors[Role::block_table])
    return "the kernel made it: q was finite, and so were the slots of the cache that this row can see";
  if (is_gradient(role) && outcome.copy[role] && !live_rows(outcome.copy, role).hold(index)) {
    return "the kernel made it: that row belongs to no sequence, and was probably never written";
  }
  return "the kernel made it: all of the call's inputs were finite";
}

}  // namespace

Finding blame(const Call& call, std::optional<int64_t> rank, const Outcome& outcome) {
  const Evidence& evidence = *outcome.evidence;
  const Sight& sight = evidence.sights[evidence.role];
  const std::string_view tensor = name_of(evidence.role);
  const Dims index =
      sight.is_bad() ? unflatten(sight.first(), stored_size(call.tensors[evidence.role])) : Dims{};
  Finding finding;
  if (outcome.trouble == Trouble::changed) {
    finding = finding_about(
        call, rank, Code::input_modified,
        fmt::format("{} changed between the forward and the backward pass of call {}", tensor, call.number));
    finding.cause =
        "something wrote to its memory in between, so the gradients are not those of the forward pass";
  } else if (outcome.trouble == Trouble::bad_input || outcome.trouble == Trouble::scaled_input) {
    finding = finding_about(call, rank, Code::non_finite_input,
                            fmt::format("{} was given {} in {}", title_of(call), kind_of(sight), tensor));
    finding.cause =
        evidence.role == Role::dout
            ? "the incoming gradient was already bad: look at the loss and the layers after this call"
            : "the inputs were already bad: look upstream of this call";
  } else {
    finding = finding_about(call, rank, Code::non_finite_output,
                            fmt::format("{} made {} in {}", title_of(call), kind_of(sight), tensor));
    finding.cause = cause_in_kernel(call, outcome, index);
  }
  finding.tensor = tensor;
  if (sight.is_bad()) {
    finding.index = index;
    finding.notes = {{"first", fmt::format("{}[{}]", tensor, describe(index))},
                     {"counts", counts_in(evidence)}};
  }
  if (const std::string peaks = peaks_in(call, evidence); !peaks.empty())
    finding.notes.push_back({"largest", peaks});
  return finding;
}

Finding as_overflow(Finding finding) {
  finding.code = Code::scaled_overflow;
  finding.message += ", which looks like a gradient scaler's overflow";
  finding.cause =
      "a scaler raises its scale until gradients overflow, and then skips that step; watching went on";
  return finding;
}

Finding blame_fault(const Call& call, std::optional<int64_t> rank, const std::string& fault, bool pending) {
  const auto names = [&](const char* error) { return fault.find(error) != std::string::npos; };
  const Code code = names("MisalignedAddress") ? Code::misaligned
                    : names("IllegalAddress")  ? Code::out_of_bounds
                                               : Code::crash;
  Finding finding = finding_about(
      call, rank, code,
      fmt::format(fmt::runtime(pending ? "a GPU fault was pending before {}: {}" : "{} faulted: {}"),
                  title_of(call), fault));
  finding.key += pending ? ", pending" : "";
  finding.cause = pending ? "the fault came from earlier work: it was there before this call was launched"
                          : "the fault came from this call: the GPU was idle and sound before its launch";
  return finding;
}

Finding blame_flight(const Call& call, std::optional<int64_t> rank, Journal::Flight flight) {
  const bool threw = flight == Journal::Flight::threw;
  Finding finding =
      finding_about(call, rank, threw ? Code::launch_failed : Code::crash,
                    threw ? title_of(call) + " threw an exception, and no attention call followed it"
                          : "the process ended during " + title_of(call));
  finding.cause = threw ? "the program's own output has the exception"
                        : "this call crashed, or the process was killed while it ran or hung";
  return finding;
}

}  // namespace attn::capture
