#include "judge/other_results.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "judge/assess.hpp"

namespace attn {
namespace {

/// Beyond this squared error, over that of the right values, a tensor is something else altogether.
constexpr double kUnrelated = 0.25;

double distance(Device& device, const SavedCase& one) {
  if (one.problem.dropout > 0 && !one.tensors[Role::dropout_keep]) return 0;
  const Assessment assessment = Assessor(device).assess(one.problem, one.tensors, {false, true});
  const Comparison& c = assessment.comparison;
  return assessment.grade == Grade::within ? 0 : c.error_squares / std::max(c.expected_squares, 1e-300);
}

Role nearest_role(Device& device, const SavedCase& saved, const OtherResult& other) {
  std::vector<Role> roles;
  std::ranges::copy_if(kOutputs, std::back_inserter(roles),
                       [&](Role role) { return other.views[role].present; });
  std::pair best{kUnrelated, roles.at(0)};
  for (const Role role : roles.size() > 1 ? roles : std::vector<Role>{})
    best = std::min(best, {distance(device, with_result(saved, other, role)), role});
  return best.second;
}

std::optional<Role> input_copied_by(const SavedCase& saved, const TensorView& view) {
  const std::unique_ptr<Device> host = open_device({});
  for (const Role role : {Role::q, Role::k, Role::v, Role::dout}) {
    const TensorView& input = saved.tensors[role];
    if (input && input.size == view.size && input.dtype == view.dtype &&
        host->difference(input, view).hits.count == 0) {
      return role;
    }
  }
  return std::nullopt;
}

/// Whether a mismatch more likely means that the tensor is no result.
bool is_something_else(Device& device, const SavedCase& one, const OtherResult& other) {
  if (other.named_as_result) return false;
  // Backward passes keep other statistics of each row beside the LSE.
  return (other.named_otherwise || other.role == Role::lse) && distance(device, one) > kUnrelated;
}

void add_findings(Device& device, const SavedCase& one, const OtherResult& other, Report& part,
                  Report& report) {
  const std::string role(name_of(other.role.value()));
  const std::string advice = fmt::format("if it is no result, pass --map {}=none", other.name);
  for (Finding& finding : part.findings) {
    if (finding.tensor != role) continue;
    if (finding.code == Code::mismatch && !finding.fit && is_something_else(device, one, other)) {
      report.doubt(
          fmt::format("{} has the shape of {}, and is nothing like it; {}", other.name, role, advice));
      continue;
    }
    finding.message =
        finding.message.starts_with(role + " ")
            ? fmt::format("{}, taken for {},{}", other.name, role, finding.message.substr(role.size()))
            : fmt::format("{}: {}", other.name, finding.message);
    finding.tensor = other.name;
    finding.key += ", " + other.name;
    if (!finding.fit && !other.named_as_result) finding.notes.push_back({"next", advice});
    report.add(finding);
  }
}

}  // namespace

SavedCase with_result(const SavedCase& saved, const OtherResult& other, Role role) {
  SavedCase one = saved;
  for (const Role result : kOutputs) one.tensors[result] = {};
  const TensorView& view = one.tensors[role] = other.views[role];
  one.origins[role] = {other.name, view.stride};
  one.problem.backward = is_gradient(role) && one.tensors[Role::dout];
  // As under autocast, which rounds the inputs first.
  if (one.problem.dtype == DType::f32 && size_of(view.dtype) == 2 && role != Role::lse)
    one.problem.dtype = view.dtype;
  one.backward_inputs = {};
  one.other_results.clear();
  return one;
}

void judge_other_results(Device& device, SavedCase& saved, const StoredOptions& options, Report& report) {
  for (OtherResult& other : saved.other_results) {
    const Role role = nearest_role(device, saved, other);
    const auto input = other.named_as_result ? std::nullopt : input_copied_by(saved, other.views[role]);
    if (input && (other.named_otherwise || saved.tensors[role])) {
      report.assume(fmt::format("not used: {}, a copy of {}", other.name, name_of(*input)));
      continue;
    }
    other.role = role;
    SavedCase one = with_result(saved, other, role);
    Report part;
    judge_stored(device, one, options, part);
    report.assume(fmt::format("{} is judged as {}, whose shape it has", other.name, name_of(role)));
    for (const std::string& sentence : part.assumed) report.assume(sentence);
    for (const std::string& reason : part.inconclusive) {
      if (std::ranges::count(saved.doubts, reason) == 0)
        report.doubt(fmt::format("{}: {}", other.name, reason));
    }
    add_findings(device, one, other, part, report);
    for (Figures& figures : part.coverage.tensors) figures.tensor = other.name;
    report.coverage.add(part.coverage.tensors);
    report.coverage.forward.judged += part.coverage.forward.judged;
    report.coverage.backward.judged += part.coverage.backward.judged;
    if (part.summary.empty()) report.summary.clear();
    if (part.findings.empty() && !saved.tensors[Role::out]) saved.problem.align = one.problem.align;
  }
}

}  // namespace attn
