#include "commands/sweep.hpp"

#include <fmt/format.h>

#include "core/text.hpp"
#include "explore/questions.hpp"
#include "judge/race_histogram.hpp"
#include "probes/delays.hpp"
#include "probes/registry.hpp"

namespace attn {
namespace {

/// The worker reports back this often, so that there is progress to show and little to lose to Ctrl-C.
constexpr double kSecondsAtOnce = 2;
constexpr const char* kReruns = "a rerun";
constexpr int64_t kLeastRepeats = 20;
constexpr int64_t kMostRepeats = 2000;
constexpr double kSecondsPerSeed = 0.5;
constexpr int64_t kSchedulesPerSeed = 100;
constexpr double kMostDelayedWork = 4e9;

class Sweep {
 public:
  Sweep(Session& session, const SweepOptions& options)
      : session_(session), options_(options), investigator_(session, false) {}

  void run(const Trial& base) {
    Coverage& coverage = session_.report.coverage;
    require_pass(Pass::forward, coverage);
    if (base.problem().backward) require_pass(Pass::backward, coverage);
    coverage.ask({.topic = kReruns, .required = true});
    const auto work = [&] {
      for (int64_t number = options_.shard.index; number < options_.seeds; number += options_.shard.count) {
        const Trial trial = seeded(base, number);
        const bool is_sound = run_seed(trial, number);
        if (!is_sound || !session_.supervisor.on_gpu()) continue;
        run_delayed(trial, number);
        if (number == options_.shard.index) fill_the_card(trial, number);
      }
    };
    investigator_.conduct(work, [] { return 0.0; });
    summarise();
  }

 private:
  Trial seeded(Trial trial, int64_t number) const {
    const uint64_t seed = mix(options_.seed, number);
    if (!trial.subject.source) {
      trial.subject.recipe.seed = seed;
      trial.problem().dropout_seed = seed >> 2;
    }
    trial.probe = "reference";
    return trial;
  }

  /// Returns whether every run passed.
  bool run_seed(Trial trial, int64_t number) {
    const uint64_t seed = mix(options_.seed, number);
    bool is_sound = true;
    ++session_.report.coverage.counts["seeds"];
    const int64_t least = options_.repeats.value_or(kLeastRepeats);
    int64_t done = 0;
    do {
      trial.reruns = {least - done, kSecondsAtOnce, options_.disturb, mix(seed, done)};
      if (done == 0 && !options_.repeats)
        trial.reruns = {kMostRepeats, kSecondsPerSeed, options_.disturb, mix(seed, done)};
      // Only the first part of a seed counts as a case.
      const Observation observation = investigator_.examine(trial);
      if (done == 0) investigator_.count(trial, observation);
      investigator_.consider(trial, observation, number);
      if (done > 0 && observation.outcome == Outcome::undecided) session_.report.doubt(observation.reason);
      if (observation.reruns.runs > 1 || observation.failed())
        session_.report.coverage.answer(kReruns, Answer::judged);
      if (observation.passed() && done == 0 && session_.filing.on_pass) investigator_.dump(trial);
      add(observation);
      is_sound = is_sound && observation.passed();
      if (observation.reruns.runs < 2) break;
      done += observation.reruns.runs - 1;
      const double seeds_done = static_cast<double>(number) +
                                static_cast<double>(std::min(done, least)) / static_cast<double>(least);
      session_.progress(seeds_done / static_cast<double>(options_.seeds),
                        fmt::format("seed {} of {}, {}, {} wrong", number + 1, options_.seeds,
                                    counted(totals_.runs, "run"), with_commas(totals_.wrong)));
      // A seed that has shown a race needs no more of the default runs.
      if (observation.failed() && !options_.repeats) break;
    } while (done < least);
    return is_sound;
  }

  /// Patched code is slow, and a hold needs no full card to tell.
  void run_delayed(Trial trial, int64_t number) {
    for (int64_t rows = 16384; rows >= 1024 && work_of(trial.problem()) > kMostDelayedWork; rows /= 2)
      trial = cut_down(trial, rows, session_.supervisor.abilities());
    trial = with_delays(trial, options_.repeats.value_or(kSchedulesPerSeed),
                        options_.repeats ? 0 : kSecondsPerSeed, mix(options_.seed, number));
    investigator_.run(trial, number);
  }

  /// Some races strike only when blocks wait for their turn, and share their processors.
  void fill_the_card(const Trial& given, int64_t number) {
    Trial trial = on_a_full_card(given, session_.supervisor.abilities());
    if (trial == given || given.problem().dropout > 0 || investigator_.has_failed()) return;
    trial.reruns = {kMostRepeats, kSecondsPerSeed, options_.disturb, mix(options_.seed, number)};
    const Observation observation = investigator_.examine(trial);
    const std::string problem = describe(trial.problem());
    // The user asked for another shape, so this one is only there to race.
    if (!observation.passed() && !observation.shows(Code::race)) {
      return session_.report.assume(
          fmt::format("no case fills the card ({}): {}", problem,
                      observation.finding ? observation.finding->message : observation.reason));
    }
    if (observation.failed()) investigator_.consider(trial, observation, number);
    session_.report.results.push_back(
        {"full card", fmt::format("{} of {} wrong, on {}", with_commas(observation.reruns.wrong),
                                  counted(observation.reruns.runs, "run"), problem)});
  }

  void add(const Observation& observation) {
    const RerunCounts& counts = observation.reruns;
    totals_.runs += counts.runs;
    totals_.wrong += counts.wrong;
    totals_.seconds += counts.seconds;
    totals_.kernel_seconds += counts.kernel_seconds;
    reruns_ += std::max<int64_t>(counts.runs - 1, 0);
    for (const Role role : kOutputs) {
      totals_.differing[role] += counts.differing[role];
      produced_[role] = produced_[role] || observation.hashes[role] != 0;
      if (observation.passed()) drifting_[role] += counts.differing[role];
    }
  }

  void summarise() {
    Report& report = session_.report;
    report.coverage.counts["reruns"] += reruns_;
    report.coverage.counts["wrong runs"] += totals_.wrong;
    bool races = false;
    for (Finding& finding : report.findings) {
      races = races || finding.code == Code::race;
      for (Note& note : finding.notes) {
        if (finding.code == Code::race && note.label == "rate" && totals_.wrong > 0)
          note.text = describe_rate(totals_.wrong, totals_.runs);
      }
    }
    for (const Role role : kOutputs) {
      if (!produced_[role] || reruns_ == 0) continue;
      const int64_t differing = totals_.differing[role];
      const bool drifts = !races && drifting_[role] > 0;
      if (drifts) report.add(drift_finding(role, differing, reruns_));
      report.results.push_back({std::string(name_of(role)),
                                differing == 0
                                    ? fmt::format("bit-exact over {}", counted(reruns_, "rerun"))
                                    : fmt::format("{}: {} of {} differ", races ? "race" : "nondeterministic",
                                                  with_commas(differing), counted(reruns_, "rerun"))});
    }
    if (reruns_ == 0) return;
    report.results.push_back(
        {"time", fmt::format("{:.3g} ms for a rerun with its comparison, {:.3g} ms of them in the kernel",
                             1e3 * totals_.seconds / static_cast<double>(reruns_),
                             1e3 * totals_.kernel_seconds / static_cast<double>(reruns_))});
    if (const auto delayed = report.coverage.counts.find("delayed runs");
        delayed != report.coverage.counts.end()) {
      report.results.push_back(
          {"delays", fmt::format("{} with warps held up, and {} without them, of which {} wrong",
                                 counted(delayed->second, "run"), with_commas(totals_.runs),
                                 with_commas(totals_.wrong))});
    }
    if (report.verdict() == Verdict::fail) return;
    const double excluded = 1 - std::pow(0.05, 1 / static_cast<double>(totals_.runs));
    report.results.push_back(
        {"excluded",
         fmt::format("{} without a failure exclude a failure rate above {:.2g}%, with 95% confidence",
                     counted(totals_.runs, "run"), 100 * excluded)});
  }

  Session& session_;
  const SweepOptions& options_;
  Investigator investigator_;
  RerunCounts totals_;
  int64_t reruns_ = 0;
  PerRole<bool> produced_;
  PerRole<int64_t> drifting_;
};

}  // namespace

void sweep(Session& session, const Trial& trial, const SweepOptions& options) {
  Sweep(session, options).run(trial);
}

}  // namespace attn
