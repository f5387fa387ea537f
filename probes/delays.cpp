// Draws schedules of delays until a race strikes, and cuts that schedule down.

#include "probes/delays.hpp"

#include <algorithm>
#include <bit>
#include <map>

#include "core/random.hpp"
#include "core/stopwatch.hpp"

namespace attn {
namespace {

using Holds = std::vector<Hold>;

constexpr int64_t kRunsUnheld = 6;
constexpr int64_t kRunsToRate = 24;
constexpr int64_t kRunsToConfirm = 200;
constexpr double kSecondsToConfirm = 1;
constexpr double kSecondsToShrink = 20;
constexpr int64_t kLeastSchedules = 10;

std::vector<uint32_t> each_warp(uint32_t warps) {
  std::vector<uint32_t> single;
  for (; warps != 0; warps &= warps - 1) single.push_back(warps & -warps);
  return single;
}

/// A hold at a site in a hot loop is short, so that a call still ends in milliseconds.
int64_t longest_hold(const Visited& visited) {
  constexpr int64_t kMicrosecondsInAll = 500'000;
  constexpr int64_t kShortest = 5;
  return std::clamp(kMicrosecondsInAll * std::popcount(visited.warps) / visited.visits, kShortest,
                    kLongestHold);
}

Hold draw_hold(const Visited& visited, Random& random) {
  const auto subset = static_cast<uint32_t>(random.next());
  const uint32_t one = random.pick(each_warp(visited.warps));
  return {.site = visited.site,
          .warps = random.pick({one, one, one | (subset & visited.warps), visited.warps}),
          .blocks = random.percent(60) ? kAllBlocks : static_cast<uint32_t>(random.next()),
          .microseconds = std::min<int64_t>(random.pick({20, 60, 200}), longest_hold(visited))};
}

/// Each kind of site in each kernel has the same chance, however many copies unrolling has made of it.
Holds draw_schedule(const std::vector<Visited>& sites, Random& random) {
  std::map<std::pair<std::string, HoldPoint>, std::vector<Visited>> kinds;
  for (const Visited& visited : sites) kinds[{visited.site.kernel, visited.site.point}].push_back(visited);
  const int chance = random.pick({15, 30, 60});
  Holds holds;
  for (auto& [kind, alike] : kinds) {
    random.shuffle(alike);
    for (size_t i = 0; i < std::min<size_t>(alike.size(), 2) && holds.size() < kMostHolds; ++i) {
      if (random.percent(chance)) holds.push_back(draw_hold(alike[i], random));
    }
  }
  if (holds.empty()) holds.push_back(draw_hold(random.pick(sites), random));
  return holds;
}

Observation not_tried(const std::string& reason) {
  return {.outcome = Outcome::skipped,
          .reason = "delays were not tried: " + reason,
          .remarks = {"delays were not tried: " + reason}};
}

class Search {
 public:
  Search(Runner& runner, const Trial& trial) : runner_(runner), trial_(trial) {}

  Observation run() {
    Observation observation = search();
    observation.delayed_runs = runs_;
    return observation;
  }

 private:
  Observation search() {
    Observation unheld = run_with({}, kRunsUnheld);
    if (unheld.outcome == Outcome::refused || unheld.outcome == Outcome::skipped) return unheld;
    if (unheld.outcome == Outcome::undecided) return not_tried(unheld.reason);
    const bool races = unheld.shows(Code::race);
    if (unheld.failed() && !races) return explain_unheld(unheld);
    if (races && strike_rate(unheld) >= kReliableStrike) return confirm({}).value_or(unheld);
    sites_ = unheld.sites;
    if (sites_.empty()) return not_tried("the call launches no kernel that can be patched");

    const Stopwatch watch;
    const Reruns& wanted = trial_.reruns;
    const auto goes_on = [&](int64_t tried) {
      return tried < wanted.count &&
             (tried < kLeastSchedules || wanted.seconds == 0 || watch.seconds() < wanted.seconds);
    };
    Random random(wanted.seed);
    Holds holds = wanted.delays.value().holds;
    std::optional<Observation> once;
    for (int64_t tried = 0; goes_on(tried); ++tried, holds.clear()) {
      const bool is_given = !holds.empty();
      if (!is_given) holds = draw_schedule(sites_, random);
      Observation seen = run_with(holds, is_given ? kRunsToRate : 1);
      if (seen.shows(Code::hang)) return suspect_deadlock(seen);
      if (seen.outcome == Outcome::undecided && !races && !once) return not_tried(seen.reason);
      if (strike_rate(seen) == 0) continue;
      holds = shrink(holds);
      // A race that strikes patched code now and then would be laid to whichever holds were there.
      if (rate_ < kReliableStrike && strike_rate(run_with({}, kRunsToConfirm, kSecondsToConfirm)) > rate_ / 8)
        holds.clear();
      if (std::optional<Observation> confirmed = confirm(holds)) return *confirmed;
      if (seen.shows(Code::race)) once = std::move(seen);
    }
    // Two runs on the same inputs have differed, even if no schedule makes them do so again.
    if (races || once) return races ? unheld : *once;
    unheld.finding.reset();
    return unheld;
  }

  Trial trial_with(Delays delays, int64_t runs, double seconds) const {
    Trial trial = trial_;
    trial.reruns = {runs, seconds, false, trial_.reruns.seed, std::move(delays)};
    return trial;
  }

  Observation run_with(const Holds& holds, int64_t runs, double seconds = 0.25) {
    Observation observation = runner_.run(trial_with({holds}, runs, seconds));
    if (!holds.empty()) runs_ += std::max<int64_t>(observation.reruns.runs - 1, 0);
    return observation;
  }

  /// Patches change the timing too, so a race may go the wrong way every time. But so might a faulty patch.
  Observation explain_unheld(const Observation& unheld) {
    Trial plain = trial_;
    plain.reruns = {};
    const bool is_wrong = !unheld.fatal && !unheld.figures.empty();
    Observation observation = is_wrong ? runner_.run(plain) : unheld;
    if (!observation.passed())
      return not_tried("the patched kernel fails on some cases with no warp held up");
    const Finding& seen = unheld.finding.value();
    observation.finding = {
        .code = Code::suspect,
        .message = seen.tensor + " is wrong once the kernel is patched for delays, as in a race",
        .tensor = seen.tensor,
        .key = "patched",
        .notes = {{"effect", seen.message}},
        .pass = seen.pass};
    return observation;
  }

  /// The kernel may only be slow under the patches, so this is no error.
  static Observation suspect_deadlock(Observation hang) {
    hang.finding = {
        .code = Code::suspect,
        .message = hang.finding.value().message + " when some warps are held up, as in a deadlock",
        .key = "delayed hang",
        .pass = hang.finding.value().pass};
    return hang;
  }

  /// Takes the other schedule if it strikes at least as often.
  bool improve(Holds& holds, const Holds& other) {
    if (other == holds || other.empty() || shrinking_.seconds() > kSecondsToShrink) return false;
    const double rate = strike_rate(run_with(other, kRunsToRate));
    if (rate == 0 || rate < rate_) return false;
    holds = other;
    rate_ = rate;
    return true;
  }

  template <class Change>
  bool improve_one(Holds& holds, size_t index, const Change& change) {
    Holds other = holds;
    change(other[index]);
    return improve(holds, other);
  }

  void drop_holds(Holds& holds) {
    for (auto step = std::ssize(holds) / 2; step > 0; step /= 2) {
      for (int64_t first = 0; first < std::ssize(holds);) {
        Holds fewer = holds;
        fewer.erase(fewer.begin() + first, fewer.begin() + std::min(first + step, std::ssize(fewer)));
        if (!improve(holds, fewer)) first += step;
      }
    }
  }

  /// A warp that is late from the start loses the same race as one that is held in the faulty loop, which
  /// says more.
  void move_inward(Holds& holds, size_t index) {
    std::vector<Visited> hottest = sites_;
    const auto heat = [](const Visited& visited) { return visited.visits / std::popcount(visited.warps); };
    std::ranges::stable_sort(hottest, std::greater(), heat);
    const Hold hold = holds[index];
    const auto own = std::ranges::find(hottest, hold.site, &Visited::site);
    for (auto other = hottest.begin(); own != hottest.end() && heat(*other) > heat(*own); ++other) {
      if (other->site.kernel != hold.site.kernel ||
          (other->site.point == HoldPoint::landing) != (hold.site.point == HoldPoint::landing) ||
          (hold.warps & ~other->warps) != 0)
        continue;
      const int64_t microseconds = std::min(hold.microseconds, longest_hold(*other));
      if (improve_one(holds, index, [&](Hold& h) { h.site = other->site, h.microseconds = microseconds; }))
        return;
    }
  }

  Holds shrink(Holds holds) {
    shrinking_ = {};
    rate_ = strike_rate(run_with(holds, kRunsToRate));
    drop_holds(holds);
    for (size_t i = 0; i < holds.size(); ++i) {
      if (rate_ < 1)
        improve_one(holds, i, [](Hold& h) { h.microseconds = std::min(4 * h.microseconds, kLongestHold); });
      // Blocks that work together are most often neighbours.
      for (const uint32_t blocks : {kAllBlocks, kEvenBlocks, ~kEvenBlocks}) {
        if (holds[i].blocks == blocks || improve_one(holds, i, [&](Hold& h) { h.blocks = blocks; })) break;
      }
    }
    drop_holds(holds);
    for (size_t i = 0; i < holds.size(); ++i) {
      for (const uint32_t warp : each_warp(holds[i].warps)) {
        if (improve_one(holds, i, [&](Hold& h) { h.warps = warp; })) break;
      }
      move_inward(holds, i);
    }
    return holds;
  }

  /// In a fresh process.
  std::optional<Observation> confirm(const Holds& holds) {
    runner_.restart();
    const auto locations = holds.empty() ? Observation{} : runner_.run(trial_with({holds, true}, 1, 0));
    Observation observation = run_with(holds, kRunsToConfirm, kSecondsToConfirm);
    if (strike_rate(observation) == 0) return std::nullopt;
    observation.schedule = trial_with({holds}, kRunsToConfirm, kSecondsToConfirm).reruns;
    observation.locations = locations.locations;
    Finding& finding = observation.finding.value();
    finding.code = Code::race;
    finding.key = std::string(kAnyTensor) + name_of(finding.pass.value_or(Pass::forward));
    return observation;
  }

  Runner& runner_;
  const Trial& trial_;
  std::vector<Visited> sites_;
  int64_t runs_ = 0;
  double rate_ = 0;  ///< Of the schedule that is being shrunk.
  Stopwatch shrinking_;
};

}  // namespace

double strike_rate(const Observation& observation) {
  if (!observation.failed() || observation.shows(Code::hang)) return 0;
  if (observation.fatal) return 1;
  if (!observation.shows(Code::race)) return 0;
  const RerunCounts& counts = observation.reruns;
  return std::min(
      1.0, static_cast<double>(counts.wrong) / static_cast<double>(std::max<int64_t>(counts.runs - 1, 1)));
}

Trial with_delays(Trial trial, int64_t schedules, double seconds, uint64_t seed) {
  trial.probe = "race";
  trial.launch = Launch::plain;
  // Otherwise a read that comes too early would find the right values of the call before.
  if (int& byte = trial.poison[Area::shared_memory]; byte == Poison::kLeftAlone) byte = 0;
  trial.reruns = {schedules, seconds, false, seed, Delays{}};
  return trial;
}

Observation examine_delays(Runner& runner, const Trial& trial) { return Search(runner, trial).run(); }

}  // namespace attn
