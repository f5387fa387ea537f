#include "commands/task.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "attention/json.hpp"
#include "core/json_fields.hpp"
#include "explore/conventions.hpp"
#include "probes/packing.hpp"

namespace attn {
namespace {

/// One way to take the axes of a task's tensors.
struct Layouts {
  std::string axes;
  Problem sizes;  ///< Its dtype, heads, head sizes and page size are the task's.
  std::vector<Trial> workloads;
};

struct Description {
  std::string reference;  ///< As a kernel.
  bool has_one_shape = false;
  std::vector<std::string> requirements;
  std::vector<Layouts> readings;
};

void from_json(const nlohmann::json& json, Layouts& value) {
  NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(ATTN_GET_FIELD, axes, sizes, workloads))
}
void from_json(const nlohmann::json& json, Description& value) {
  NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(ATTN_GET_FIELD, reference, has_one_shape, requirements, readings))
}

/// The task's own reference, as a kernel.
class OwnReference {
 public:
  explicit OwnReference(Supervisor& supervisor) : supervisor_(supervisor) {}

  /// The case with the conventions under which it passes.
  std::optional<Case> fit(Problem problem) {
    for (const bool causal : {false, true}) {
      for (const Align align : {Align::bottom_right, Align::top_left}) {
        for (const bool base_2 : {false, true}) {
          problem.causal = causal, problem.align = align, problem.lse_base_2 = base_2;
          if (align == Align::top_left && !problem.alignment_matters()) continue;
          if (passes(problem)) return Case{problem};
        }
      }
    }
    return std::nullopt;
  }

  bool passes(const Problem& problem) {
    Report unused;
    declare_built_in(supervisor_, problem, unused);
    const Observation observation =
        supervisor_.run({.subject = {problem}, .natural_order = supervisor_.abilities().natural_order()});
    const std::optional<Finding>& finding = observation.finding;
    if (observation.outcome != Outcome::called || observation.failed()) {
      if (!objection.empty()) return false;
      objection = finding ? finding->message : observation.reason;
      if (finding && !finding->cause.empty()) objection += "; " + finding->cause;
      return false;
    }
    if (finding && finding->fit) shortcuts.push_back(*finding->fit);
    return true;
  }

  /// With the task's heads and tables, and these lengths.
  Problem sample(Problem problem, int64_t queries, int64_t keys) const {
    Abilities abilities = supervisor_.abilities();
    abilities.limits.no_more_queries = queries <= keys;
    problem.batch = 3, problem.q_len = queries, problem.kv_len = keys;
    keep_within(abilities, problem);
    const bool is_packed = abilities.requires_that(ATTN_NEEDS_VARLEN);
    Random random(0);
    pack(problem,
         {.queries = is_packed, .keys = is_packed && !problem.paged(), .page_size = problem.page_size},
         abilities, random);
    return problem;
  }

  std::string objection;  ///< The first.
  std::vector<Cause> shortcuts;

 private:
  Supervisor& supervisor_;
};

/// A reference of one shape may have that shape built in.
std::optional<Case> fit_one_shape(OwnReference& reference, const Problem& whole) {
  constexpr int64_t kFewRows = 45;
  Problem small = whole;
  small.batch = std::min<int64_t>(whole.batch, 2);
  small.kv_heads = std::min<int64_t>(whole.kv_heads, 2);
  small.heads = small.kv_heads * whole.group_size();
  small.q_len = std::min(whole.q_len, kFewRows - (whole.q_len < whole.kv_len ? 8 : 0));
  small.kv_len = std::min(whole.kv_len, kFewRows - (whole.q_len > whole.kv_len ? 8 : 0));
  const std::optional<Case> found = reference.fit(small);
  return found || small == whole ? found : reference.fit(whole);
}

/// A task does not ask for what its own reference gets wrong.
void leave_out_undefined(OwnReference& reference, Task& task) {
  const Problem& sample = task.sample.problem;
  if (sample.q_len > 1 && !reference.passes(reference.sample(sample, sample.kv_len, sample.q_len)))
    task.requirements.emplace_back("no-more-queries");
  if (!sample.ragged()) return;
  const Sequence first = sample.sequence(0);
  const Sequence last = sample.sequence(2);
  const auto takes = [&](int64_t queries, int64_t keys) {
    return reference.passes(with_sequences(
        sample, {{0, first.q_len, first.kv_len}, {1, queries, keys}, {2, last.q_len, last.kv_len}}));
  };
  if (!takes(1, 0) || (sample.varlen() && !takes(0, 1))) task.requirements.emplace_back("non-empty");
}

Pins pins_of(const Problem& sizes, const Problem& conventions, bool has_one_shape) {
  Pins pins{.kv_heads = {sizes.kv_heads},
            .head_dims = {sizes.head_dim},
            .v_dims = {sizes.v_dim},
            .dtypes = {sizes.dtype}};
  if (has_one_shape) {
    pins.shapes = {{sizes.batch, sizes.heads, sizes.q_len, sizes.head_dim}};
    pins.kv_lens = {sizes.kv_len};
  } else {
    pins.heads = {sizes.heads};
  }
  if (sizes.paged()) pins.page_sizes = {sizes.page_size};
  for (const Option* option : {&kCausal, &kAlign, &kLseBase, &kBackward})
    pins.options.push_back({option, conventions});
  if (sizes.latent > 0) pins.options.push_back({&kLatent, sizes});
  return pins;
}

}  // namespace

Task examine_task(const std::string& description, KernelOptions options, const std::string& python) {
  const auto [kernel, has_one_shape, requirements, readings] =
      nlohmann::json::parse(description).get<Description>();
  options.kernel = kernel;
  options.axes = readings.at(0).axes;
  options.requirements = requirements;
  Supervisor supervisor(options, python, std::nullopt);
  OwnReference reference(supervisor);
  for (const auto& [axes, sizes, workloads] : readings) {
    supervisor.reload(axes);
    const std::optional<Case> sample =
        has_one_shape ? fit_one_shape(reference, sizes) : reference.fit(reference.sample(sizes, 21, 75));
    if (!sample) continue;
    Task task{axes, requirements, pins_of(sizes, sample->problem, has_one_shape),
              {},   *sample,      reference.shortcuts};
    if (!has_one_shape) leave_out_undefined(reference, task);
    for (const Trial& trial : workloads)
      task.pins.flags().apply_to(task.workloads.emplace_back(trial.subject).problem);
    return task;
  }
  throw Inconclusive(
      fmt::format("{}: the task's own reference is not attention as we model it, causal or not: {}",
                  options.task, reference.objection));
}

void impose(const Task& task, Pins& pins, KernelOptions& options) {
  options.axes = task.axes;
  options.requirements.insert(options.requirements.end(), task.requirements.begin(), task.requirements.end());
  const bool has_own_shape = !pins.shapes.empty();
  for (const auto list : {&Pins::kv_lens, &Pins::heads, &Pins::kv_heads, &Pins::head_dims, &Pins::v_dims}) {
    if ((pins.*list).empty() && !has_own_shape) pins.*list = task.pins.*list;
  }
  if (!has_own_shape) pins.shapes = task.pins.shapes;
  if (pins.page_sizes.empty()) pins.page_sizes = task.pins.page_sizes;
  if (pins.dtypes.empty()) pins.dtypes = task.pins.dtypes;
  for (const Setting& setting : task.pins.options) {
    if (pins.settings_of(*setting.option).empty()) pins.options.push_back(setting);
  }
}

void list_launches(const Task& task, KernelOptions options, const std::string& python, Report& report) {
  constexpr std::string_view kMark = "launches ";
  constexpr double kPatience = 120;  // The profiler takes some seconds to start.
  options.lists_launches = true;
  Supervisor supervisor(options, python, kPatience);
  const Case& subject = task.workloads.empty() ? task.sample : task.workloads[0];
  Report unused;
  declare_built_in(supervisor, subject.problem, unused);
  const Observation observation = supervisor.run(
      {.subject = subject, .natural_order = supervisor.abilities().natural_order(), .judged = false});
  for (const std::string& remark : observation.remarks) {
    if (!remark.starts_with(kMark)) continue;
    report.environment["launches"] = remark.substr(kMark.size());
    report.results.push_back({"launches", report.environment["launches"]});
  }
}

}  // namespace attn
