#include "triage/races.hpp"

#include <fmt/format.h>

#include "core/stopwatch.hpp"
#include "core/text.hpp"
#include "probes/delays.hpp"
#include "probes/probe.hpp"
#include "triage/resize.hpp"

namespace attn {
namespace {

std::string meaning_of(const Observation& delayed) {
  if (delayed.outcome != Outcome::called) return delayed.reason;
  if (delayed.shows(Code::suspect)) return delayed.finding.value().message;
  const RerunCounts& counts = delayed.reruns;
  if (strike_rate(delayed) >= kReliableStrike)
    return "it strikes with no warp held up, so delays cannot place it";
  const std::string seen = delayed.failed()
                               ? fmt::format("it strikes in only {} of {} of patched code", counts.wrong,
                                             counted(counts.runs, "run"))
                               : fmt::format("it strikes only without them: none of {} was wrong",
                                             counted(delayed.delayed_runs, "delayed run"));
  return seen +
         ". Patched code waits for the asynchronous units, so look for a missing wait on wgmma or TMA, or a "
         "missing fence";
}

}  // namespace

Trial smallest_racing_case(Lab& lab, const Failure& race) {
  constexpr double kMostSeconds = 4;
  Trial smallest = race.trial;
  if (smallest.reruns.delays) return smallest;
  smallest.reruns = {.count = 500, .seconds = 0.15, .seed = race.trial.reruns.seed};
  const Stopwatch watch;
  for (const Dimension dimension : {Dimension::batch, Dimension::length, Dimension::q_len, Dimension::kv_len,
                                    Dimension::kv_heads, Dimension::group}) {
    while (size_along(smallest.problem(), dimension) > 1 && watch.seconds() < kMostSeconds) {
      const Trial half = resized(smallest, dimension, size_along(smallest.problem(), dimension) / 2);
      if (!lab.admits(half) || !lab.runner().run(half).shows(Code::race)) break;
      smallest = half;
    }
  }
  return smallest;
}

void locate_race(Lab& lab, Failure& race, const Trial& smallest) {
  Trial delayed;
  Observation observation = race.observation;
  const auto places = [&](const Trial& trial) {
    delayed = with_delays(trial, 400, 2, trial.subject.recipe.seed);
    observation = lab.examine(delayed);
    return !observation.holds().empty() && strike_rate(observation) >= kReliableStrike;
  };
  // A hold needs no full card, and on a small case many more schedules get their turn.
  const Trial small = cut_down(smallest, 512, lab.runner().abilities());
  const bool is_placed = !smallest.reruns.delays &&
                         ((small != smallest && lab.admits(small) && places(small)) || places(smallest));
  std::vector<Note>& notes = race.observation.finding.value().notes;
  if (!is_placed) return notes.push_back({"delays", meaning_of(observation)});
  const auto rate = std::ranges::find(notes, "rate", &Note::label);
  Failure located{.trial = delayed, .observation = observation, .settled = true};
  if (rate != notes.end()) {
    located.observation.finding.value().notes.push_back(
        {"undelayed", fmt::format("{}, on {}", rate->text, describe(race.trial.problem()))});
  }
  race = std::move(located);
}

}  // namespace attn
