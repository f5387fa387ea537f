#include "commands/investigator.hpp"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>

#include "commands/race_tools.hpp"
#include "core/text.hpp"
#include "explore/questions.hpp"
#include "explore/tally.hpp"
#include "probes/probe.hpp"
#include "runner/interrupt.hpp"
#include "triage/races.hpp"

namespace attn {
namespace {

ScriptGoal goal_of(const Failure& failure) {
  const Symptom symptom = failure.symptom();
  const Finding& seen = failure.observation.finding.value();
  return {.code = symptom.code,
          .loud = failure.observation.fatal || symptom.code == Code::exception ||
                  symptom.code == Code::launch_failed || symptom.code == Code::invalid_output,
          .tensor = symptom.tensor,
          .index = symptom.manner == Manner::values || symptom.code == Code::race
                       ? seen.index.value_or(Dims{})
                       : Dims{},
          .timeout = failure.observation.timeout};
}

}  // namespace

std::shared_ptr<const Briefing> Investigator::briefing() const {
  const std::scoped_lock lock(briefing_mutex_);
  return briefing_;
}

Observation Investigator::run(Trial trial, int64_t number, bool spares_workers, const Examined* ahead) {
  if (const Failure* doom = briefing_->doom_of(trial, spares_workers)) {
    answer_questions(trial, doom->observation, session_.report.coverage);
    return {.outcome = Outcome::skipped};
  }
  if (trial.reruns.delays && knows_race()) return {.outcome = Outcome::skipped};
  const Observation observation = examine(trial, ahead);
  count(trial, observation);
  consider(trial, observation, number);
  look_past_forward(trial, observation, number);
  return observation;
}

/// A wrong output is all that a trial reports, so a fault in every forward pass would hide the backward
/// one's.
void Investigator::look_past_forward(Trial trial, const Observation& observation, int64_t number) {
  constexpr int64_t kMostLooks = 12;
  if (!lab_.simplifies() || trial.probe != kReferenceProbe || !trial.problem().backward ||
      !observation.failed())
    return;
  const Symptom symptom = symptom_of(observation);
  // A fault that needs some way of calling leaves the gradients of other calls to be judged.
  const bool hides_gradients = std::ranges::any_of(casebook_.entries(), [](const Casebook::Entry& entry) {
    const Symptom known = entry.failure.symptom();
    return known.manner == Manner::values && known.pass == Pass::forward && !entry.failure.blamed();
  });
  if (!hides_gradients || symptom.manner != Manner::values || symptom.pass != Pass::forward ||
      observation.backward_refused || ++looks_past_forward_ > kMostLooks)
    return;
  trial.gradients_only = true;
  const Observation gradients = examine(trial);
  if (gradients.failed()) consider(trial, gradients, number);
}

void Investigator::count(const Trial& trial, const Observation& observation) {
  Report& report = session_.report;
  tally(trial, observation, report);
  if (observation.outcome != Outcome::refused && !observation.backward_refused) return;
  refuse_no_values(trial, observation);
  const bool is_forward_only = observation.has_no_backward && report.coverage.backward.judged == 0;
  if (!session_.no_refusals || trial.probe != kReferenceProbe || is_forward_only) return;
  const Finding refusal{.code = Code::refused,
                        .message = "the kernel refuses an ordinary case: " + observation.reason,
                        .key = reason_class(observation.reason),
                        .notes = {{"case", describe(trial.problem())}},
                        .probe = trial.probe,
                        .loud = true};
  failed_ = failed_ || fails_the_run(refusal);
  report.add(refusal);
}

/// A kernel that turns down the values on which it would be wrong cannot be checked. One that turns down a
/// NaN has not swallowed it.
void Investigator::refuse_no_values(const Trial& trial, const Observation& refusal) {
  constexpr size_t kMostDoubts = 3;
  Trial usual = trial;
  for (const Trait trait : {Trait::logit_values, Trait::value_values, Trait::masked_rows})
    usual = without(usual, trait, {});
  if (usual == trial || trial.subject.source || session_.report.inconclusive.size() >= kMostDoubts) return;
  usual.judged = false;
  const Observation taken = session_.supervisor.run(usual);
  if (taken.outcome != Outcome::called || (taken.backward_refused && refusal.backward_refused)) return;
  const bool of_mask = usual.subject.recipe.family == trial.subject.recipe.family;
  session_.report.doubt(fmt::format(
      "the kernel refuses by value: it takes a call, but not with {}: {}",
      of_mask ? "rows that the mask hides wholly" : describe(trial.subject.recipe), refusal.reason));
}

void Investigator::consider(const Trial& trial, const Observation& observation, int64_t number) {
  Casebook::Entry* entry = casebook_.consider(trial, observation, number,
                                              [&](Study& study) { foresight_.run(study, lab_.runner()); });
  if (observation.finding) {
    const std::scoped_lock lock(briefing_mutex_);
    briefing_ = std::make_shared<Briefing>(casebook_.briefing());
  }
  if (observation.shows(Code::hang) && !is_accepted(observation)) ++hangs_;
  if (entry == nullptr) return;
  const Finding finding = finding_of(entry->failure);
  failed_ = failed_ || fails_the_run(finding);
  if (finding.is_error()) spdlog::info("found {}: {}", name_of(finding.code), finding.message);
  if (finding.code == Code::race) pursue_race(*entry);
}

void Investigator::pursue_race(Casebook::Entry& entry) {
  write_case(entry);  // The bad run is on the stage now, and may not come again.
  Failure& race = entry.failure;
  if (!session_.supervisor.pool().tries_delays() || !lab_.runner().on_gpu() ||
      !race.observation.holds().empty() || !session_.filing.replayed.empty())
    return;
  const Trial smallest = smallest_racing_case(lab_, race);
  locate_race(lab_, race, smallest);
  if (race.observation.holds().empty()) {
    std::ranges::copy(ask_race_tools(session_, smallest),
                      std::back_inserter(race.observation.finding.value().notes));
    return;
  }
  std::error_code ignored;
  std::filesystem::remove(dumps_[&entry].case_file, ignored);
  write_case(entry);
}

bool Investigator::knows_race() const {
  return std::ranges::any_of(casebook_.entries(), [](const Casebook::Entry& entry) {
    return entry.failure.observation.shows(Code::race);
  });
}

Finding Investigator::finding_of(const Failure& failure) const {
  Finding finding = conclude(failure, lab_.plain());
  const auto& allowed = session_.only_shortcuts;
  if (allowed && finding.code == Code::low_precision && std::ranges::count(*allowed, finding.fit) == 0) {
    finding.code = Code::mismatch;
    finding.lenient = false;
    finding.notes.push_back({"task", "its own reference is more precise, so this is an error"});
  }
  return finding;
}

bool Investigator::fails_the_run(const Finding& finding) const {
  return (session_.report.strict || finding.is_error()) &&
         (session_.baseline == nullptr || !session_.baseline->accepts(finding));
}

bool Investigator::is_accepted(const Observation& observation) const {
  return std::ranges::none_of(casebook_.entries(), [&](const Casebook::Entry& entry) {
    return look_alike(entry.failure.symptom(), symptom_of(observation)) &&
           fails_the_run(finding_of(entry.failure));
  });
}

int64_t Investigator::to_shrink() const {
  return std::ranges::count_if(casebook_.entries(), [](const Casebook::Entry& entry) {
    return !entry.failure.settled && !entry.is_repeat;
  });
}

void Investigator::write_case(const Casebook::Entry& entry) {
  const Filing& filing = session_.filing;
  Dump& dump = dumps_[&entry];
  if (!filing.replayed.empty() && !filing.on_pass) {
    dump = {filing.replayed};
    return;
  }
  const Failure& failure = entry.failure;
  const Finding finding = finding_of(failure);
  DumpRequest request = filing.request;
  request.stem = name_of(finding.code);
  request.note = finding.message;
  // A script cannot hold up warps.
  if (!failure.trial.reruns.delays) request.script = goal_of(failure);
  try {
    // After an interrupt there is no time for a call that may compile, so the file holds the inputs alone.
    if (!failure.observation.fatal && finding.code != Code::race && finding.code != Code::unrepeatable &&
        !is_interrupted()) {
      if (finding.code == Code::history_dependent) session_.supervisor.restart();
      session_.supervisor.run(failure.trial);
    }
    dump = session_.supervisor.dump(failure.trial, request);
  } catch (const std::runtime_error& error) {
    session_.supervisor.restart();
    // The finding stands without its file.
    dump = {.remark = fmt::format("no case file: {}", error.what())};
  }
}

void Investigator::dump(const Trial& trial) {
  DumpRequest request = session_.filing.request;
  request.stem = "pass";
  request.note = "written on request";
  const Dump written = session_.supervisor.dump(trial, request);
  session_.report.results.push_back(
      {"dump", written.case_file + (written.remark.empty() ? "" : " (" + written.remark + ")")});
}

void Investigator::conduct(const std::function<void()>& work, const std::function<double()>& seconds) {
  Rehearsal rehearsal(session_, crew_);
  try {
    work();
    crew_.recall();
    casebook_.fold();
    rehearsal.expect(to_shrink());
    const auto jobs = lab_.simplifies() ? casebook_.shrinkers(seconds()) : std::vector<Crew::Work>{};
    crew_.run_all(jobs, [&](size_t job) {
      session_.progress(1, fmt::format("shrinking finding {} of {}", job + 1, jobs.size()));
    });
  } catch (const Inconclusive& stop) {
    crew_.recall();
    session_.report.doubt(stop.what());
    session_.supervisor.restart();  // The worker may be in the middle of a trial.
  }
  const WindUp wind_up;
  casebook_.fold();
  for (const Casebook::Entry& entry : casebook_.entries()) {
    const bool wanted = entry.failure.observation.failed() || finding_of(entry.failure).is_error() ||
                        session_.filing.on_pass || session_.report.strict;
    if (wanted && !dumps_.contains(&entry)) write_case(entry);
  }
  publish(rehearsal);
}

void Investigator::publish(Rehearsal& rehearsal) {
  std::map<const Casebook::Entry*, Script> scripts;
  for (const auto& [entry, dump] : dumps_) {
    if (dump.script.empty() ||
        std::ranges::count(casebook_.entries(), entry, [](const auto& x) { return &x; }) == 0)
      continue;
    scripts[entry] = {std::filesystem::path(dump.case_file).replace_extension(".py"), dump.script,
                      goal_of(entry->failure), entry->failure.trial, entry->failure.observation.fatal};
  }
  std::vector<Script*> all;
  all.reserve(scripts.size());
  for (auto& [entry, script] : scripts) all.push_back(&script);
  rehearsal.run(all);

  for (const Casebook::Entry& entry : casebook_.entries()) {
    Finding finding = finding_of(entry.failure);
    finding.occurrences = entry.occurrences;
    finding.case_number = entry.number;
    const Dump& dump = dumps_[&entry];
    if (!dump.remark.empty()) finding.notes.push_back({"file", dump.remark});
    if (!dump.case_file.empty()) {
      finding.case_file = dump.case_file;
      if (const auto script = scripts.find(&entry); script != scripts.end())
        hand_over(script->second, finding);
      std::vector<std::string> words{"attn-check", "check", finding.case_file};
      words.insert(words.end(), session_.filing.replay_words.begin(), session_.filing.replay_words.end());
      finding.replay = shell_line(words);
    }
    session_.report.add(finding);
  }
}

}  // namespace attn
