// Calls a kernel again on the same inputs, and tells a race from drift within the rounding error.

#include <fmt/format.h>

#include "core/stopwatch.hpp"
#include "core/text.hpp"
#include "core/thresholds.hpp"
#include "judge/evidence.hpp"
#include "judge/instrument.hpp"
#include "judge/race_histogram.hpp"

namespace attn {
namespace {

bool is_wrong(const Assessment& run, double best_typical) {
  return run.grade >= Grade::beyond_worst ||
         largest_typical(run.figures) >
             std::max(threshold::kWrongRerun, threshold::kWorseRerun * best_typical);
}

/// Whether two wrong results differ by more than a few roundings of values of their size.
bool far_apart(Device& device, const TensorView& a, const Difference& difference,
               const Assessment& assessment) {
  TensorView element = a;
  for (int axis = 0; axis < 4; ++axis) element = element.slice(axis, difference.largest_index[axis], 1);
  const Comparison& c = assessment.comparison;
  const double typical_size = std::sqrt((c.expected_squares + c.error_squares) /
                                        static_cast<double>(std::max<int64_t>(c.checked, 1)));
  const double size = std::max(std::abs(device.to_host(element).view.at({})), typical_size);
  return std::isinf(difference.largest) ||
         difference.largest > 8 * std::max(unit_roundoff(a.dtype), 0x1p-14) * size;
}

/// Every second run has other poison, and the disturbances take turns.
CallOptions disturbance_for(int64_t run, const Reruns& reruns) {
  constexpr std::array kTurns{Disturbance::none, Disturbance::competitor, Disturbance::cold_cache,
                              Disturbance::competitor, Disturbance::none};
  return {.inspect = false,
          .disturbance = reruns.disturbed ? kTurns[run % kTurns.size()] : Disturbance::none,
          .disturbance_seed = mix(reruns.seed, run)};
}

/// The state of a series of runs.
class Series {
 public:
  Series(Device& device, const Tensors& results, const Assessment& first)
      : device_(device),
        first_(first),
        best_typical_(largest_typical(first.figures)),
        first_wrong_(first.grade >= Grade::beyond_worst) {
    for (const Role role : kOutputs) {
      if (results[role]) baseline_[role] = copy_of(results[role]);
    }
  }

  /// Returns whether the run was wrong.
  bool add(const Tensors& results, RerunCounts& counts, const std::function<Assessment()>& assess) {
    PerRole<Difference> differences;
    bool differs = false;
    for (const Role role : kOutputs) {
      if (!results[role] || !baseline_[role].view) continue;
      differences[role] = device_.difference(results[role], baseline_[role].view);
      counts.differing[role] += differences[role].hits.count > 0 ? 1 : 0;
      differs = differs || differences[role].hits.count > 0;
    }
    if (!differs) return first_wrong_;
    const Assessment run = assess();
    best_typical_ = std::min(best_typical_, largest_typical(run.figures));
    const bool wrong = is_wrong(run, best_typical_);
    if (!first_wrong_ && is_wrong(first_, best_typical_)) {
      first_wrong_ = true;
      counts.wrong = counts.runs;
    }
    if (!wrong && !first_wrong_) return false;
    const Assessment& bad = wrong ? run : first_;
    const Difference& difference = differences[bad.role];
    if (difference.hits.count == 0) return wrong;
    if (wrong && first_wrong_ && !far_apart(device_, results[bad.role], difference, bad)) return wrong;
    if (!race_) keep_pair(results, bad, wrong);
    if (bad.role == race_->role)
      histogram_.add(results[bad.role].size, rows_struck(bad, difference), difference.columns);
    return wrong;
  }

  bool first_wrong() const { return first_wrong_; }
  const std::optional<Assessment>& race() const { return race_; }
  const RaceHistogram& histogram() const { return histogram_; }
  const PerRole<Tensor>& bad() const { return bad_; }
  /// A good run's results, or those of another wrong one.
  const PerRole<Tensor>& others() const { return others_; }
  bool others_are_good() const { return others_are_good_; }

 private:
  Tensor copy_of(const TensorView& view) {
    Tensor copy = device_.make_tensor(view.dtype, view.size);
    device_.copy(copy.view, view);
    return copy;
  }

  void keep_pair(const Tensors& results, const Assessment& bad, bool this_run_is_bad) {
    race_ = bad;
    others_are_good_ = !(this_run_is_bad && first_wrong_);
    for (const Role role : kOutputs) {
      if (!results[role]) continue;
      const Tensor current = copy_of(results[role]);
      bad_[role] = this_run_is_bad ? current : baseline_[role];
      others_[role] = this_run_is_bad ? baseline_[role] : current;
    }
  }

  /// Gradients may also drift harmlessly, so there only wrong rows count.
  static std::vector<uint8_t> rows_struck(const Assessment& bad, const Difference& difference) {
    std::vector<uint8_t> rows = difference.hits.rows;
    if (!is_gradient(bad.role) || !bad.whole) return rows;
    for (size_t i = 0; i < bad.comparison.row_ratios.size(); ++i)
      rows[i] = bad.comparison.row_ratios[i] > 1 ? rows[i] : 0;
    return rows;
  }

  Device& device_;
  const Assessment& first_;
  double best_typical_;
  bool first_wrong_;
  PerRole<Tensor> baseline_;
  std::optional<Assessment> race_;
  RaceHistogram histogram_;
  PerRole<Tensor> bad_;
  PerRole<Tensor> others_;
  bool others_are_good_ = false;
};

}  // namespace

void Instrument::rerun_delayed(const Trial& trial, const Assessment& first, Observation& observation) {
  const Delays& delays = trial.reruns.delays.value();
  delayer_->hold(delays.locates ? std::vector<Hold>{} : delays.holds);
  rerun(trial, first, observation);
  if (delays.holds.empty() || delays.locates)
    observation.sites = delayer_->visited(observation.reruns.runs - 1);
  for (const Hold& hold : delays.locates ? delays.holds : std::vector<Hold>{})
    observation.locations.push_back(delayer_->locate(hold.site, observation.sites));
  delayer_->release();
}

void Instrument::rerun(const Trial& trial, const Assessment& first, Observation& observation) {
  constexpr int64_t kRunsPerAddress = 16;
  Reruns reruns = trial.reruns;
  RerunCounts& counts = observation.reruns;
  Series series(device_, caller_.tensors(), first);
  counts = {.runs = 1, .wrong = series.first_wrong() ? 1 : 0};
  // A result that is wrong from the start may well follow the poison, which would look like a race.
  const bool varies_memory = reruns.disturbed && !series.first_wrong();
  // Likewise, a competitor keeps the poison out of some shared memory.
  if (series.first_wrong() && trial.poison[Area::shared_memory] != Poison::kLeftAlone)
    reruns.disturbed = false;
  std::array<Trial, 2> trials{trial, trial};
  if (varies_memory) trials[1].poison = trial.poison.replaced_by(kJunkPoison);
  std::array<int64_t, 2> wrong_by_poison{};

  const Stopwatch watch;
  for (int64_t run = 1; run <= reruns.count && (reruns.seconds == 0 || watch.seconds() < reruns.seconds);
       ++run) {
    if (varies_memory && run % kRunsPerAddress == 2)
      stage_.set(trial, {.shift = static_cast<int64_t>(1 + mix(reruns.seed, run) % 15)});
    const Observation call = caller_.call(trials[run % 2], disturbance_for(run, reruns));
    if (!call.passed()) {
      observation.outcome = call.outcome;
      observation.reason = call.reason;
      observation.finding = call.finding;
      return;
    }
    const bool wrong = series.add(caller_.tensors(), counts, [&] { return assess(trial); });
    ++counts.runs;
    counts.kernel_seconds += call.kernel_seconds;
    counts.wrong += wrong ? 1 : 0;
    wrong_by_poison[run % 2] += wrong ? 1 : 0;
  }
  counts.seconds = watch.seconds();
  const std::optional<Assessment>& race = series.race();
  if (!race) return;

  for (const Role role : kOutputs) {
    if (series.bad()[role].view) device_.copy(caller_.tensors()[role], series.bad()[role].view);
  }
  race_ = {race->role, race->index(), series.others(), series.others_are_good() ? "good_" : "other_"};
  Finding& finding = observation.finding.emplace(finding_for(*race, trial.problem()));
  finding.cause.clear();
  if (varies_memory && counts.runs > 12 && wrong_by_poison == std::array{int64_t{0}, counts.runs / 2}) {
    finding.code = Code::stale_read;
    finding.message =
        fmt::format("{} is wrong whenever memory that must not matter holds junk", finding.tensor);
    return;
  }
  finding.code = Code::race;
  finding.key = std::string(kAnyTensor) + name_of(pass_of(race->role));
  finding.message =
      fmt::format("{} changes from run to run on the same inputs, by more than rounding", finding.tensor);
  finding.notes.insert(finding.notes.begin(), {"rate", describe_rate(counts.wrong, counts.runs)});
  for (const Note& note : series.histogram().describe()) finding.notes.push_back(note);
}

}  // namespace attn
