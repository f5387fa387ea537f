#include "judge/difference.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/error.hpp"
#include "core/text.hpp"
#include "judge/evidence.hpp"
#include "judge/mean.hpp"
#include "judge/other_results.hpp"
#include "judge/scan.hpp"
#include "judge/stored.hpp"

namespace attn {
namespace {

using Set = std::vector<NamedTensor>;
using Pair = std::array<const NamedTensor*, 2>;

/// By name; then by a role that is left once on each side; then a lone tensor with a lone tensor.
std::vector<Pair> pair_up(const std::array<Set, 2>& sets, const std::array<std::filesystem::path, 2>& paths,
                          Report& report) {
  std::array<std::vector<const NamedTensor*>, 2> left;
  for (const int side : {0, 1}) {
    for (const NamedTensor& tensor : sets[side]) left[side].push_back(&tensor);
  }
  std::vector<Pair> pairs;
  const auto pair_by = [&](const std::function<std::string(const NamedTensor&)>& key_of) {
    std::map<std::string, std::array<std::vector<const NamedTensor*>, 2>> groups;
    for (const int side : {0, 1}) {
      for (const NamedTensor* tensor : std::exchange(left[side], {}))
        groups[key_of(*tensor)][side].push_back(tensor);
    }
    for (const auto& [key, group] : groups) {
      if (!key.empty() && group[0].size() == 1 && group[1].size() == 1) {
        pairs.push_back({group[0][0], group[1][0]});
        continue;
      }
      for (const int side : {0, 1})
        left[side].insert(left[side].end(), group[side].begin(), group[side].end());
    }
  };
  pair_by([](const NamedTensor& tensor) { return tensor.name; });
  pair_by([](const NamedTensor& tensor) { return tensor.role ? std::string(name_of(*tensor.role)) : ""; });
  if (sets[0].size() == 1 && sets[1].size() == 1)
    pair_by([](const NamedTensor& /*tensor*/) { return "lone"; });
  for (const int side : {0, 1}) {
    std::vector<std::string> names;
    for (const NamedTensor* tensor : left[side]) names.push_back(tensor->name);
    if (!names.empty())
      report.assume(fmt::format("only in {}, so not compared: {}", paths[side].string(), listed(names)));
  }
  std::ranges::sort(pairs);
  return pairs;
}

/// Of different dtypes, the values are compared in one that holds both.
Difference difference_of(Device& host, const TensorView& a, const TensorView& b) {
  if (a.dtype == b.dtype) return host.difference(a, b);
  const bool holds_other = size_of(a.dtype) >= 4 && size_of(b.dtype) < size_of(a.dtype);
  const DType wide =
      holds_other ? a.dtype : (size_of(a.dtype) == 2 && size_of(b.dtype) < 8 ? DType::f32 : DType::f64);
  std::array<Tensor, 2> copies{Tensor{.view = a}, Tensor{.view = b}};
  for (Tensor& copy : copies) {
    if (copy.view.dtype == wide) continue;
    const Tensor widened = host.make_tensor(wide, a.size);
    host.copy(widened.view, copy.view);
    copy = widened;
  }
  return host.difference(copies[0].view, copies[1].view);
}

/// `b` with its axes as `a` has them, where one side is bhsd and the other bshd.
TensorView lined_up(const NamedTensor& a, const NamedTensor& b, Report& report) {
  TensorView turned = b.view;
  std::swap(turned.size[kHead], turned.size[kRow]);
  std::swap(turned.stride[kHead], turned.stride[kRow]);
  if (a.view.size == b.view.size || a.view.size != turned.size) return b.view;
  report.assume("the sides have heads and rows in opposite orders; positions are those of the first");
  return turned;
}

/// The finding's index is into `a.view`, and absent if the shapes differ.
std::optional<Finding> compare(Device& host, const NamedTensor& a, const NamedTensor& b, Report& report) {
  Finding finding{.tensor = a.role ? std::string(name_of(*a.role)) : a.name, .key = a.name};
  const TensorView other = lined_up(a, b, report);
  if (a.view.size != other.size) {
    finding.message = fmt::format("{} has the shape ({}) on one side and ({}) on the other", a.name,
                                  fmt::join(a.shape, ", "), fmt::join(b.shape, ", "));
    return finding;
  }
  const Difference difference = difference_of(host, a.view, other);
  if (difference.hits.count == 0) return std::nullopt;
  const auto number = [](double value) { return std::isnan(value) ? "NaN" : fmt::format("{:.6g}", value); };
  const auto element = [&](const Dims& index) {
    return fmt::format("{}{} = {} and {}", a.name, saved_position(a, index), number(a.view.at(index)),
                       number(other.at(index)));
  };
  finding.message = fmt::format("{} differs in {} of {}", a.name, with_commas(difference.hits.count),
                                counted(a.view.count(), "element"));
  finding.index = difference.largest > 0 ? difference.largest_index : difference.hits.first;
  if (*finding.index != difference.hits.first) finding.notes.push_back({"largest", element(*finding.index)});
  finding.notes.push_back({"first", element(difference.hits.first)});
  return finding;
}

/// Turns an index into the tensor as it was saved into one of batch, head, row and column, where it has
/// those.
void name_axes(Finding& finding, const NamedTensor& tensor, std::optional<Layout> layout, Report& report) {
  const bool is_scores = tensor.role == Role::bias || tensor.role == Role::dropout_keep;
  if (!finding.index || is_scores) return;
  const size_t rank = tensor.shape.size();
  if (tensor.role == Role::lse || (rank != 4 && (rank != 3 || !layout))) return finding.index.reset();
  if (!layout) {
    layout = tensor.view.size[kHead] <= tensor.view.size[kRow] ? Layout::bhsd : Layout::bshd;
    report.assume(
        fmt::format("positions are named as if the layout were {}; --layout states it", name_of(*layout)));
  }
  if (layout != Layout::bhsd) std::swap((*finding.index)[kHead], (*finding.index)[kRow]);
}

struct Side {
  std::string path;
  SavedCase saved;
  Report report;
};

/// Empty unless each set is one call whose results can be judged; the report then says why.
std::vector<Side> judge_sides(Device& device, const std::array<std::filesystem::path, 2>& paths,
                              const ReadOptions& options, Report& report) {
  std::vector<Side> sides;
  try {
    std::vector<SavedCall> calls;
    for (const std::filesystem::path& path : paths) {
      std::vector<SavedCall> found = read_calls({path}, options);
      if (found.size() != 1) throw InputError(path.string() + " holds several calls");
      calls.push_back(std::move(found[0]));
    }
    for (const int number : {0, 1}) {
      Side& side = sides.emplace_back(Side{paths[number]});
      side.saved = choose_reading(device, calls[number], {.others = calls}, side.report);
      judge_stored(device, side.saved, {.mean_will_do = true}, side.report);
      if (!side.report.inconclusive.empty()) throw Inconclusive(side.report.inconclusive[0]);
    }
  } catch (const std::runtime_error& error) {
    report.assume(fmt::format("the differences are not judged against the reference: {}", error.what()));
    return {};
  }
  for (const Side& side : sides) {
    for (const std::string& sentence : side.report.assumed) report.assume(sentence);
    std::vector<SavedCase> results{side.saved};
    for (const OtherResult& other : side.saved.other_results) {
      if (other.role == Role::out) results.push_back(with_result(side.saved, other, Role::out));
    }
    for (const SavedCase& saved : results) {
      if (passes_as_mean(device, saved.problem, saved.tensors, false)) report.doubt(kMeanDoubt);
    }
  }
  return sides;
}

/// Why two right results may differ by more than rounding, or nothing.
std::string difference_in_calls(Device& host, const SavedCase& a, const SavedCase& b) {
  const auto mathematics = [](Problem problem) {
    problem.scale = static_cast<float>(problem.softmax_scale());
    if (!problem.alignment_matters()) problem.align = Align::bottom_right;
    for (const Option* option : kOptions) {
      if (option->tensor && pass_of(*option->tensor) == Pass::backward) option->turn_off(problem);
    }
    return problem;
  };
  if (mathematics(a.problem) != mathematics(b.problem))
    return fmt::format("the calls differ: ({}) and ({})", describe(a.problem), describe(b.problem));
  for (const Role role : kValueInputs) {
    const TensorView& view = a.tensors[role];
    if (view && b.tensors[role] && difference_of(host, view, b.tensors[role]).hits.count > 0)
      return fmt::format("{} differs too", name_of(role));
  }
  return "";
}

void grade(Finding& finding, const std::vector<Side>& sides, const std::string& other_cause) {
  bool right = true;
  for (const Side& side : sides) {
    const std::vector<Figures>& all = side.report.coverage.tensors;
    const auto figures = std::ranges::find(all, finding.tensor, &Figures::tensor);
    if (figures == all.end()) return;
    const std::vector<Finding>& faults = side.report.findings;
    auto fault = std::ranges::find(faults, finding.tensor, &Finding::tensor);
    if (fault == faults.end() && figures->typical > 1) fault = faults.begin();
    if (fault == faults.end()) {
      finding.notes.push_back({"right", side.path + " is within its rounding error"});
      continue;
    }
    finding.notes.push_back({is_error(fault->code) ? "wrong" : "unsure",
                             fmt::format("in {}, {}{}", side.path, fault->message,
                                         fault->cause.empty() ? "" : ": " + fault->cause)});
    right = right && !is_error(fault->code);
  }
  finding.cause = other_cause;
  if (!right || !other_cause.empty()) return;
  finding.code = Code::nondeterministic;
  finding.message += ", by no more than rounding";
}

}  // namespace

void diff_sets(Device& device, const std::array<std::filesystem::path, 2>& paths, const ReadOptions& options,
               Report& report) {
  const std::array sets{read_tensors({paths[0]}, options), read_tensors({paths[1]}, options)};
  const std::vector<Pair> pairs = pair_up(sets, paths, report);
  if (pairs.empty()) return report.doubt("no tensor has a partner on the other side; --map names them");
  const std::unique_ptr<Device> host = open_device({});
  std::vector<std::pair<Finding, const NamedTensor*>> differences;
  std::vector<std::string> same;
  bool some_result = false;
  bool only_results = true;
  for (const auto& [a, b] : pairs) {
    const std::optional<Finding> finding = compare(*host, *a, *b, report);
    if (!finding) {
      same.push_back(a->name);
      continue;
    }
    differences.emplace_back(*finding, a);
    some_result = some_result || !a->role || is_output(*a->role);
    only_results = only_results && finding->index && !(a->role && is_input(*a->role));
  }
  const std::vector<Side> sides =
      some_result && only_results ? judge_sides(device, paths, options, report) : std::vector<Side>{};
  const std::string cause = sides.empty() ? "" : difference_in_calls(*host, sides[0].saved, sides[1].saved);
  for (auto& [finding, tensor] : differences) {
    name_axes(finding, *tensor, sides.empty() ? options.layout : sides[0].saved.layout, report);
    if (!sides.empty()) grade(finding, sides, cause);
    report.add(finding);
  }
  if (!same.empty()) report.results.push_back({"same", listed(same)});
  report.coverage.ask({"the tensors that have a partner", Answer::judged});
  report.coverage.counts["tensors"] = std::ssize(pairs);
  report.summary = fmt::format("{} compared, {} the same", counted(std::ssize(pairs), "tensor"),
                               with_commas(std::ssize(same)));
}

}  // namespace attn
