#include "judge/stored.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/error.hpp"
#include "core/text.hpp"
#include "judge/cache.hpp"
#include "judge/evidence.hpp"
#include "judge/independence.hpp"
#include "judge/mean.hpp"
#include "judge/other_results.hpp"
#include "judge/scan.hpp"

namespace attn {
namespace {

/// The device that can read the saved views where they lie.
class Reader {
 public:
  Reader(Device& device, const StoredOptions& options)
      : host_(options.on_device || !device.id().is_cuda() ? nullptr : open_device({})),
        device_(host_ ? *host_ : device) {}
  Device& operator*() const { return device_; }

 private:
  std::unique_ptr<Device> host_;
  Device& device_;
};

bool has_results(const Tensors& tensors) {
  return std::ranges::any_of(kOutputs, [&](Role role) { return tensors[role].present; });
}

bool has_cache_after(const SavedCase& saved) {
  return std::ranges::any_of(saved.caches_after.items, &TensorView::present);
}

void judge_caches(Device& device, const SavedCase& saved, Report& report) {
  for (const Role role : {Role::k, Role::v}) {
    if (!saved.caches_after[role]) continue;
    report.coverage.ask({fmt::format("{} after the call", name_of(role)), Answer::judged});
    if (const auto finding = judge_saved_cache(device, saved, role)) report.add(*finding);
  }
}

/// Without the backward pass when no gradient was stored.
Problem problem_to_judge(const SavedCase& saved) {
  Problem problem = saved.problem;
  const Tensors& tensors = saved.tensors;
  problem.backward = problem.backward && tensors[Role::dout] && has_gradients(tensors);
  return problem;
}

std::vector<Finding> scan_roles(Device& device, const SavedCase& saved, const Tensors& tensors,
                                std::span<const Role> roles) {
  std::vector<Finding> findings;
  for (const Role role : roles) {
    if (auto finding = scan_tensor(device, saved.problem, role, tensors[role])) findings.push_back(*finding);
  }
  return findings;
}

Assessment assess_for_layout(Device& device, const Problem& problem, const Tensors& tensors,
                             const StoredOptions& options) {
  return Assessor(device).assess(
      problem, tensors, {.on_device = options.on_device, .sampled = result_elements(problem) > 1 << 22});
}

/// What tells layouts apart: the output, or else the gradients. Nothing if neither can be judged.
std::optional<std::pair<Problem, Tensors>> telling_results(const SavedCase& saved) {
  Problem problem = problem_to_judge(saved);
  Tensors tensors = saved.tensors;
  problem.backward = problem.backward && !tensors[Role::out];
  if (tensors[Role::out] || problem.backward) tensors[Role::lse] = {};
  for (const Role role : kGradients) {
    if (!problem.backward) tensors[role] = {};
  }
  if (!has_results(tensors) || (problem.dropout > 0 && !tensors[Role::dropout_keep])) return std::nullopt;
  return std::pair(problem, tensors);
}

/// Whether most rows come near the reference, causal or not. A faulty kernel often gets most rows about
/// right, and a wrong layout none.
bool mostly_fits(Device& device, const SavedCase& saved, const StoredOptions& options) {
  auto results = telling_results(saved);
  if (!results) return false;
  auto& [problem, tensors] = *results;
  for (int attempt = 0; attempt < 2; ++attempt, problem.causal = !problem.causal) {
    const std::vector<float> rows =
        assess_for_layout(device, problem, tensors, options).comparison.row_ratios;
    const auto near = std::ranges::count_if(rows, [](float ratio) { return ratio < 8; });
    if (rows.empty() || 2 * near > std::ssize(rows)) return true;
  }
  return false;
}

/// A wrong scale or window moves every row, but only in the right layout does it explain the result.
bool fits_with_a_cause(Device& device, const SavedCase& saved, const StoredOptions& options) {
  const auto results = telling_results(saved);
  if (!results) return false;
  const auto& [problem, tensors] = *results;
  const Assessment assessment = assess_for_layout(device, problem, tensors, options);
  if (assessment.grade == Grade::within) return true;
  Observation observation;
  explain(device, assessment, problem, tensors, options.on_device, observation);
  return observation.diagnosed() && observation.finding->fit != Cause::swapped_layout;
}

using FitTest = bool (*)(Device&, const SavedCase&, const StoredOptions&);

/// The position of the only reading that passes the test.
std::optional<size_t> only_fit(Device& device, const SavedCall& call, const StoredOptions& options,
                               FitTest fits) {
  std::vector<size_t> found;
  for (size_t i = 0; i < call.readings.size(); ++i) {
    const SavedCase& saved = call.readings[i];
    const auto other_fits = [&](const OtherResult& other) {
      return other.views[Role::out] && fits(device, with_result(saved, other, Role::out), options);
    };
    if (fits(device, saved, options) || std::ranges::any_of(saved.other_results, other_fits))
      found.push_back(i);
  }
  return found.size() == 1 ? std::optional(found[0]) : std::nullopt;
}

/// The reading that another call of the same shapes settles on.
std::optional<size_t> fit_of_others(Device& device, const SavedCall& call, const StoredOptions& options) {
  int tries = 8;
  for (const SavedCall& other : options.others) {
    const bool alike = other.readings.size() == call.readings.size() &&
                       has_results(other.readings[0].tensors) &&
                       other.readings[0].tensors[Role::q].size == call.readings[0].tensors[Role::q].size;
    if (&other == &call || !alike || --tries < 0) continue;
    if (const auto found = only_fit(device, other, options, mostly_fits)) return found;
  }
  return std::nullopt;
}

[[noreturn]] void ask_for_layout(const SavedCall& call) {
  std::vector<std::string> choices;
  for (const SavedCase& reading : call.readings) {
    const Problem& problem = reading.problem;
    choices.push_back(fmt::format("--layout {} for {} of {}", name_of(reading.layout),
                                  counted(problem.heads, "head"), counted(problem.q_len, "row")));
  }
  const std::string obstacle = call.objection.empty()
                                   ? "the shapes allow more than one layout, and no stored result settles it"
                                   : call.objection + "; if the other layout is meant";
  throw InputError(fmt::format("{}: {}: pass {}", call.source, obstacle, fmt::join(choices, ", or ")));
}

void compare_passes(Device& device, const SavedCase& saved, Report& report) {
  for (const Role role : kValueInputs) {
    const TensorView& forward = saved.tensors[role];
    const TensorView& backward = saved.backward_inputs[role];
    if (!forward || !backward) continue;
    Finding finding{
        .code = Code::inputs_differ,
        .message = fmt::format("{} has another shape or dtype in the backward dump", name_of(role)),
        .tensor = std::string(name_of(role)),
        .cause = "it changed between the passes, or the dumps are of different calls"};
    if (forward.size == backward.size && forward.dtype == backward.dtype) {
      const Difference difference = device.difference(forward, backward);
      if (difference.hits.count == 0) continue;
      finding.message = fmt::format("{} differs between the forward and backward dumps in {}", name_of(role),
                                    describe_rows(difference.hits.rows, forward.size));
      finding.index = difference.hits.first;
      finding.notes = {{"first", fmt::format("{}[{}], of {}", name_of(role), describe(difference.hits.first),
                                             counted(difference.hits.count, "element"))}};
    }
    report.add(finding);
  }
}

/// Returns whether the inputs are finite.
bool scan_inputs(Device& device, const SavedCase& saved, Report& report) {
  std::vector<Finding> findings = scan_roles(device, saved, saved.tensors, kValueInputs);
  for (Finding& finding : scan_roles(device, saved, saved.backward_inputs, kValueInputs)) {
    finding.message += ", in the backward dump";
    finding.pass = Pass::backward;
    findings.push_back(finding);
  }
  for (Finding& finding : findings) {
    finding.cause = "the data was bad before the kernel saw it";
    report.add(finding);
  }
  return findings.empty();
}

Assessment assess_either_alignment(Assessor& assessor, SavedCase& saved, const AssessOptions& options,
                                   Report& report) {
  Assessment assessment = assessor.assess(problem_to_judge(saved), saved.tensors, options);
  if (saved.align_stated || !saved.problem.alignment_matters()) return assessment;
  const auto wrong_share = [](const Assessment& a) {
    const std::vector<float>& rows = a.comparison.row_ratios;
    return static_cast<double>(std::ranges::count_if(rows, [](float ratio) { return ratio > 1; })) /
           static_cast<double>(rows.size() + 1);
  };
  if (assessment.grade != Grade::within) {
    Problem other = problem_to_judge(saved);
    other.align = other.align == Align::top_left ? Align::bottom_right : Align::top_left;
    Assessment second = assessor.assess(other, saved.tensors, options);
    if (std::pair(second.grade, wrong_share(second)) < std::pair(assessment.grade, wrong_share(assessment))) {
      assessment = std::move(second);
      saved.problem.align = other.align;
    }
  }
  report.assume(fmt::format("the diagonal is aligned {}, which fits the result best; --align states it",
                            saved.problem.align == Align::top_left ? "top-left" : "bottom-right"));
  return assessment;
}

void judge_results(Device& device, SavedCase& saved, const StoredOptions& options, Report& report) {
  Assessor assessor(device);
  const Assessment assessment = assess_either_alignment(assessor, saved,
                                                        {.on_device = options.on_device,
                                                         .sampled = options.sampled,
                                                         .sample_seed = options.sample_seed,
                                                         .screened = !options.exact},
                                                        report);
  const Problem problem = problem_to_judge(saved);
  report.coverage.forward.judged += saved.tensors[Role::out] || saved.tensors[Role::lse] ? 1 : 0;
  report.coverage.backward.judged += problem.backward ? 1 : 0;
  report.coverage.tensors = assessment.figures;
  for (const Figures& of : assessment.figures)
    report.coverage.ask(
        {"the stored " + of.tensor, 2 * of.unchecked > of.elements ? Answer::open : Answer::judged});
  if (result_elements(problem) == 0) report.assume("the results have no elements");
  if (assessment.blunt())
    report.doubt("rounding alone could explain most of a result, so it could not be checked");
  const bool may_be_rounding =
      assessment.grade == Grade::beyond_typical &&
      (assessment.marginal() || !looks_independent(device, assessment, saved.tensors, options.on_device));
  const bool is_mean = (assessment.grade == Grade::within || may_be_rounding) && !options.kernel_follows &&
                       passes_as_mean(device, problem, saved.tensors, options.on_device);
  if (is_mean && !options.mean_will_do) report.doubt(kMeanDoubt);
  if (assessment.grade == Grade::within) {
    if (auto shrinkage = find_shrinkage(device, assessment, problem, saved.tensors, options.on_device))
      report.add(*shrinkage);
    return;
  }

  Observation observation;
  // Where Q and K hardly matter, some other scale or mask fits by chance.
  if (is_mean) {
    observation.finding = finding_for(assessment, problem);
  } else {
    explain(device, assessment, problem, saved.tensors, options.on_device, observation);
  }
  if (saved.layout == Layout::bshd) advise_from_bshd(observation);
  Finding& finding = observation.finding.value();
  finding.advise(observation.flags);
  if (may_be_rounding && !observation.diagnosed()) {
    finding.code = Code::suspect;
    finding.message =
        fmt::format("{} is beyond the typical rounding error, but within the worst case", finding.tensor);
    finding.notes.push_back({"next", "pass --kernel, so that a rerun can decide"});
  }
  if (finding.code == Code::mismatch && !saved.unknown_options.empty()) {
    return report.doubt(
        fmt::format("{}{}, but the files also hold {}, which may change the right result; if the kernel did "
                    "not use that, "
                    "pass --map {}=none",
                    finding.message, finding.cause.empty() ? "" : " (" + finding.cause + ")",
                    listed(saved.unknown_options), fmt::join(saved.unknown_options, "=none,")));
  }
  report.add(finding);
}

}  // namespace

std::unique_ptr<Device> open_judging_device(const std::string& name) {
  return open_device(parse_device(name.empty() ? (cuda_device_count() > 0 ? "cuda" : "cpu") : name));
}

SavedCase& choose_reading(Device& device, SavedCall& call, const StoredOptions& options, Report& report) {
  std::vector<SavedCase>& readings = call.readings;
  if (readings.size() == 1 && call.objection.empty()) return readings[0];
  const auto chosen = [&](size_t position, std::string_view reason) -> SavedCase& {
    if (readings.size() > 1)
      report.assume(fmt::format("the layout is {}, {}", name_of(readings[position].layout), reason));
    return readings[position];
  };
  if (const auto found = only_fit(device, call, options, mostly_fits))
    return chosen(*found, "the only one that the stored result fits");
  if (const auto found = fit_of_others(device, call, options))
    return chosen(*found, "as in another call of the same shapes");

  SavedCase& likelier =
      *std::ranges::min_element(readings, {}, [](const SavedCase& saved) { return saved.problem.heads; });
  const Reader reader(device, options);
  const auto is_finite = [&](std::span<const Role> roles) {
    return scan_roles(*reader, likelier, likelier.tensors, roles).empty();
  };
  const bool only_scanned = !has_results(likelier.tensors) && likelier.other_results.empty() &&
                            !has_cache_after(likelier) && !options.needs_layout && call.objection.empty();
  if (only_scanned || !is_finite(kValueInputs) || !is_finite(kOutputs)) {
    report.assume(fmt::format("positions are named as if the layout were {}; --layout states it",
                              name_of(likelier.layout)));
    return likelier;
  }
  if (const auto found = only_fit(device, call, options, fits_with_a_cause))
    return chosen(*found, "the only one in which a known cause explains the stored result");
  ask_for_layout(call);
}

void judge_stored(Device& device, SavedCase& saved, const StoredOptions& options, Report& report) {
  for (const std::string& sentence : saved.assumed) report.assume(sentence);
  for (const std::string& reason : saved.doubts) report.doubt(reason);
  const Reader reader(device, options);
  const bool finite = scan_inputs(*reader, saved, report);
  report.coverage.ask({"NaN or Inf in the inputs", Answer::judged});
  compare_passes(*reader, saved, report);
  const Problem problem = problem_to_judge(saved);
  const bool maskless = problem.dropout > 0 && !saved.tensors[Role::dropout_keep];
  const bool judgeable =
      finite && !maskless && (saved.tensors[Role::out] || saved.tensors[Role::lse] || problem.backward);
  if (judgeable) judge_results(device, saved, options, report);

  // The comparison names only the first bad result, and may have looked at a sample.
  const bool all_seen = judgeable && !options.sampled && problem.backward == has_gradients(saved.tensors) &&
                        report.findings.empty();
  for (const Finding& finding :
       all_seen ? std::vector<Finding>{} : scan_roles(*reader, saved, saved.tensors, kOutputs)) {
    const auto named = [&](const Finding& other) {
      return other.code == finding.code && other.tensor == finding.tensor;
    };
    if (!finite) {
      report.results.push_back({"also", finding.message + ", as bad inputs would make it"});
    } else if (std::ranges::none_of(report.findings, named)) {
      report.add(finding);
    }
  }
  if (!finite) {
    report.summary = "inputs not finite; no kernel result checked";
  } else if (!has_results(saved.tensors)) {
    report.summary = has_cache_after(saved) ? "inputs finite; no kernel result checked but the cache"
                                            : "inputs finite; no kernel result checked";
  } else if (maskless && options.kernel_follows) {
    report.assume("the stored results were only scanned, since their dropout mask is unknown");
  } else if (maskless) {
    report.doubt(
        "results with dropout cannot be judged without their mask, and were only scanned; --kernel reads it "
        "out");
  } else if (has_gradients(saved.tensors) && !saved.tensors[Role::dout]) {
    report.doubt("gradients cannot be judged without dout, and were only scanned");
  }
  if (finite) judge_caches(*reader, saved, report);
  if (finite) judge_other_results(device, saved, options, report);
  for (const OtherResult& other : saved.other_results) {
    if (!finite) report.assume("not used: " + other.name);
  }
}

}  // namespace attn
