#pragma once

#include <algorithm>

#include "tests/fake_runner.hpp"
#include "triage/casebook.hpp"

namespace attn {

using Change = std::function<void(Trial&)>;
using Names = std::vector<std::string>;

/// fp16, batch 2, 4 heads on 2, 97 x 97, causal, backward.
inline Trial usual(const Change& change = [](Trial&) {}) {
  Trial trial{.subject = {{DType::f16, 2, 4, 2, 97, 97, 64, 64, true, Align::top_left}}};
  trial.problem().backward = true;
  change(trial);
  return trial;
}

inline Trial with_values(Family family, float level) {
  return usual([&](Trial& t) { t.subject.recipe = {family, level}; });
}

inline Trial with_window() {
  return usual([](Trial& t) { t.problem().window_left = 7; });
}

inline Trial with_far(Role role) {
  return usual([&](Trial& t) { t.placements[role] = {.far_axis = kBatch, .far_reach = int64_t{1} << 32}; });
}

inline bool is_far(const Trial& trial, Role role) {
  return trial.placements[role].far_reach >= int64_t{1} << 31;
}

inline std::vector<Finding> findings_of(FakeRunner& runner, std::vector<Trial> trials,
                                        const Pins& pins = {}) {
  Lab lab(runner, true, pins);
  Casebook casebook(lab);
  for (Trial& trial : trials) {
    const Observation observation = casebook.examine(trial);
    casebook.consider(trial, observation, 0);
  }
  casebook.fold();
  for (const auto& shrink : casebook.shrinkers(60)) shrink(lab.runner());
  casebook.fold();
  std::vector<Finding> findings;
  for (const Casebook::Entry& entry : casebook.entries())
    findings.push_back(conclude(entry.failure, lab.plain()));
  return findings;
}

inline std::vector<Finding> findings_of(const FakeRunner::Behaviour& behaviour,
                                        const std::vector<Trial>& trials) {
  FakeRunner runner(behaviour);
  return findings_of(runner, trials);
}

inline std::string note(const Finding& finding, const std::string& label) {
  const auto found = std::ranges::find(finding.notes, label, &Note::label);
  return found == finding.notes.end() ? "" : found->text;
}

}  // namespace attn
