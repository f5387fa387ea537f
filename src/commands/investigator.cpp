#include "commands/investigator.hpp"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <set>

#include "commands/shrink.hpp"
#include "core/text.hpp"
#include "probes/probe.hpp"
#include "runner/interrupt.hpp"

namespace attn {
namespace {

/// Once a kernel is known to hang, the trials that study the hang need not each wait as long.
class Impatience {
 public:
  Impatience(Supervisor& supervisor, const Observation& observation) : supervisor_(supervisor) {
    if (observation.finding && observation.finding->code == Code::hang) supervisor.limit_timeout(1);
  }
  Impatience(const Impatience&) = delete;
  Impatience& operator=(const Impatience&) = delete;
  ~Impatience() { supervisor_.limit_timeout(std::nullopt); }

 private:
  Supervisor& supervisor_;
};

/// Refusals that differ only in their numbers count as one.
std::string reason_class(const std::string& reason) {
  constexpr size_t kLongest = 200;
  std::string text;
  for (const char letter : reason.substr(0, reason.find('\n'))) {
    const bool digit = letter >= '0' && letter <= '9';
    const bool in_word = !text.empty() && std::isalnum(static_cast<unsigned char>(text.back())) != 0;
    if (!digit || in_word) {
      text += letter;
    } else if (text.empty() || text.back() != '#') {
      text += '#';
    }
  }
  return text.substr(0, kLongest);
}

void count_values(const Problem& problem, Coverage& coverage) {
  ++coverage.values["dtype"][std::string(name_of(problem.dtype))];
  ++coverage.values["head size"][std::to_string(problem.head_dim)];
  for (const std::string& option : feature_names(features_of(problem))) ++coverage.values["option"][option];
}

bool looks_alike(const Observation& a, const Observation& b) {
  const Finding& first = a.finding.value();
  const Finding& second = b.finding.value();
  return first.code == second.code && first.tensor == second.tensor && first.pass == second.pass &&
         first.key == second.key;
}

}  // namespace

Observation Investigator::run(const Trial& trial, int64_t number) {
  const Observation observation = examine(session_.supervisor, trial);
  count(trial, observation);
  consider(trial, observation, number);
  return observation;
}

void Investigator::count(const Trial& trial, const Observation& observation) {
  Report& report = session_.report;
  Coverage& coverage = report.coverage;
  const bool ordinary = trial.probe == "reference";
  if (observation.outcome == Outcome::skipped) {
    if (ordinary) report.assume("cases outside the kernel's limits are skipped: " + observation.reason);
    return;
  }
  if (observation.outcome == Outcome::undecided) {
    // These two ask for as much memory as there seems to be.
    if (trial.probe == "large" || trial.probe == "limits") {
      return report.assume(fmt::format("a trial of the {} probe did not run: {}", trial.probe,
                                       reason_class(observation.reason)));
    }
    ++coverage.counts["undecided"];
    if (report.inconclusive.size() < 3) report.doubt(observation.reason);
    return;
  }
  const bool refused = observation.outcome == Outcome::refused;
  if (refused || observation.backward_refused) {
    ++(refused ? coverage.forward : coverage.backward).refused;
    ++coverage.refusals[reason_class(observation.reason)];
    if (session_.no_refusals && ordinary) {
      report.add({.code = Code::refused,
                  .message = "the kernel refuses an ordinary case: " + observation.reason,
                  .key = reason_class(observation.reason),
                  .notes = {{"case", describe(trial.problem())}},
                  .probe = trial.probe});
    }
  }
  if (refused) {
    ++coverage.probes[trial.probe].refused;
    return;
  }
  if (observation.blunt && !observation.failed()) {
    ++coverage.counts["too blunt to judge"];
    return;
  }
  ++coverage.probes[trial.probe].judged;
  ++coverage.forward.judged;
  const bool stopped_early =
      observation.finding && observation.finding->pass == Pass::forward && observation.figures.empty();
  coverage.backward.judged +=
      trial.problem().backward && !observation.backward_refused && !stopped_early ? 1 : 0;
  count_values(trial.problem(), coverage);
  if (ordinary) coverage.add(observation.figures);
}

void Investigator::consider(const Trial& trial, const Observation& observation, int64_t number) {
  if (!observation.finding) return;
  hangs_ += observation.finding->code == Code::hang ? 1 : 0;
  if (!observation.failed())
    return add({{.trial = trial, .observation = observation, .settled = true}, number});

  const Impatience impatience(session_.supervisor, observation);
  std::vector<Trial> history = session_.supervisor.history();
  Entry* known = explained_by_known(trial, observation);
  if (known == nullptr && !observation.fatal) known = explained_under_poison(trial);
  if (known != nullptr) {
    ++known->occurrences;
    return;
  }
  const auto flaky = std::ranges::find_if(entries_, [](const Entry& entry) {
    const Code code = entry.failure.conclusion().code;
    return code == Code::race || code == Code::history_dependent;
  });
  TriageOptions options{.simplify = simplify_, .history = std::move(history)};
  if (flaky != entries_.end()) options.flaky = &flaky->failure;
  try {
    add({triage(session_.supervisor, trial, observation, options), number});
  } catch (const Interrupted&) {
    add({{.trial = trial, .observation = observation, .settled = true}, number});
    throw;
  }
}

/// A failure is a known one if it has that one's cause, or if it goes away with the traits that one needs.
Investigator::Entry* Investigator::explained_by_known(const Trial& trial, const Observation& observation) {
  for (Entry& entry : entries_) {
    const Failure& known = entry.failure;
    if (!known.observation.failed() || known.blamed() != nullptr) continue;
    const bool one_cause = observation.diagnosed() && known.symptom().key == observation.finding.value().key;
    const bool unconditional = known.needs.empty() && looks_alike(known.observation, observation) &&
                               (known.symptom().code == Code::hang || known.symptom().code == Code::race);
    if (one_cause || unconditional) return &entry;
  }
  for (Entry& entry : entries_) {
    const Failure& known = entry.failure;
    const Trait* blamed = known.blamed();
    if (known.settled ||
        !(blamed != nullptr ? blamed->in(trial)
                            : looks_alike(known.observation, observation) && has_all(trial, known.needs)))
      continue;
    if (blamed != nullptr && blamed->code == Code::misaligned && known.observation.fatal != observation.fatal)
      continue;
    // Two tensors that are overrun are two faults.
    Trial without = trial;
    if (blamed != nullptr && blamed->kind == Trait::Kind::tensor && blamed->code == Code::out_of_bounds) {
      for (const Role role : blamed->holders(known.trial)) blamed->drop(without, role);
    } else {
      for (const Trait* trait : blamed != nullptr ? std::vector{blamed} : known.needs)
        without = trait->without(without);
    }
    if (known.needs.empty()) without = with_plain_tensors(without);
    if (without == trial && known.needs.empty()) return &entry;
    const Observation second = examine(session_.supervisor, without);
    if (known.needs.empty() ? second.failed() : !second.failed()) return &entry;
  }
  return nullptr;
}

/// Elements that are never written hold old values, which look like any other fault until they are poisoned.
Investigator::Entry* Investigator::explained_under_poison(const Trial& trial) {
  const auto is_unwritten = [](const Entry& entry) {
    return entry.failure.symptom().code == Code::unwritten_output;
  };
  const Trial poisoned = with_all_poison(trial, session_.supervisor);
  if (poisoned == trial || std::ranges::none_of(entries_, is_unwritten)) return nullptr;
  const Observation observation = examine(session_.supervisor, poisoned);
  const bool unwritten = observation.finding && observation.finding->code == Code::unwritten_output;
  return unwritten ? explained_by_known(poisoned, observation) : nullptr;
}

void Investigator::add(Entry entry) {
  const Finding finding = entry.failure.conclusion();
  bool is_new = true;
  for (Entry& known : entries_) {
    if (entry.failure.follows_from(known.failure)) {
      known.occurrences += entry.occurrences;
      return;
    }
    if (known.failure.conclusion().id() != finding.id()) continue;
    is_new = false;
    // Another way to the same fault is kept until the end, so that it is recognised when it comes again.
    if (!entry.failure.settled && known.failure.needs != entry.failure.needs) continue;
    known.occurrences += entry.occurrences;
    return;
  }
  if (is_new && is_error(finding.code)) spdlog::info("found {}: {}", name_of(finding.code), finding.message);
  entries_.push_back(std::move(entry));
  // The bad run is on the stage now, and may not come again.
  if (finding.code == Code::race) write_case(entries_.back());
}

bool Investigator::is_doomed(const Trial& trial) const {
  return std::ranges::any_of(entries_, [&](const Entry& entry) {
    const Failure& known = entry.failure;
    if (known.symptom().code == Code::hang) return !known.needs.empty() && has_all(trial, known.needs);
    return known.observation.fatal && session_.supervisor.on_gpu() && known.blamed() != nullptr &&
           has_all(trial, known.needs);
  });
}

bool Investigator::has_failed() const {
  return std::ranges::any_of(entries_, [&](const Entry& entry) {
    return session_.report.strict || is_error(entry.failure.conclusion().code);
  });
}

int64_t Investigator::to_shrink() const {
  std::set<std::string> ids;
  for (const Entry& entry : entries_) {
    if (!entry.failure.settled) ids.insert(entry.failure.conclusion().id());
  }
  return std::ssize(ids);
}

void Investigator::write_case(Entry& entry) {
  const Filing& filing = session_.filing;
  if (!filing.replayed.empty() && !filing.on_pass) {
    entry.dump = Dump{filing.replayed};
    return;
  }
  const Failure& failure = entry.failure;
  const Finding finding = failure.conclusion();
  DumpRequest request = filing.request;
  request.stem = name_of(finding.code);
  request.note = finding.message;
  request.script = true;
  try {
    if (!failure.observation.fatal && finding.code != Code::race) {
      if (!failure.trial.earlier.empty()) session_.supervisor.restart();
      session_.supervisor.run(failure.trial);
    }
    entry.dump = session_.supervisor.dump(failure.trial, request);
  } catch (const Interrupted&) {
    throw;
  } catch (const std::runtime_error& error) {
    // The finding stands without its file.
    entry.dump = Dump{.remark = fmt::format("no case file: {}", error.what())};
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

/// Shrinking can give two failures one name, or show that one is the other with more conditions.
void Investigator::fold() {
  for (size_t i = entries_.size(); i-- > 0;) {
    const Failure& failure = entries_[i].failure;
    const auto general = std::ranges::find_if(entries_, [&](const Entry& entry) {
      const Failure& other = entry.failure;
      if (&entry == &entries_[i]) return false;
      if (other.conclusion().id() == failure.conclusion().id() || failure.follows_from(other)) return true;
      return !other.settled && !failure.settled && other.blamed() == nullptr && failure.blamed() == nullptr &&
             looks_alike(other.observation, failure.observation) &&
             std::ranges::includes(failure.needs, other.needs);
    });
    if (general == entries_.end()) continue;
    general->occurrences += entries_[i].occurrences;
    entries_.erase(entries_.begin() + static_cast<std::ptrdiff_t>(i));
  }
}

void Investigator::conduct(const std::function<void()>& work, const std::function<double()>& seconds) {
  try {
    work();
    fold();
    for (Entry& entry : entries_) {
      if (!simplify_ || entry.failure.settled) continue;
      session_.progress(1, "shrinking " + std::string(name_of(entry.failure.conclusion().code)));
      const Impatience impatience(session_.supervisor, entry.failure.observation);
      shrink(session_.supervisor, entry.failure, seconds(), head_dims_);
    }
  } catch (const Inconclusive& stop) {
    session_.report.doubt(stop.what());
    session_.supervisor.restart();  // The worker may be in the middle of a trial.
  }
  fold();
  const WindUp wind_up;
  for (Entry& entry : entries_) {
    const bool wanted =
        entry.failure.observation.failed() || session_.filing.on_pass || session_.report.strict;
    if (wanted && !entry.dump) write_case(entry);
  }
  publish();
}

void Investigator::publish() {
  for (const Entry& entry : entries_) {
    Finding finding = entry.failure.conclusion();
    finding.occurrences = entry.occurrences;
    finding.case_number = entry.number;
    if (entry.dump && !entry.dump->remark.empty()) finding.notes.push_back({"file", entry.dump->remark});
    if (entry.dump && !entry.dump->case_file.empty()) {
      finding.case_file = entry.dump->case_file;
      finding.script = entry.dump->script;
      std::vector<std::string> words{"attn-check", "check", finding.case_file};
      words.insert(words.end(), session_.filing.replay_words.begin(), session_.filing.replay_words.end());
      finding.replay = shell_line(words);
      for (Note& note : finding.notes) {
        if (note.label == "case") note.text += fmt::format(" ({})", byte_size(bytes_of(entry.failure.trial)));
      }
    }
    session_.report.add(finding);
  }
}

void require_judged(Report& report) {
  const Coverage& coverage = report.coverage;
  if (coverage.forward.judged > 0 || !report.inconclusive.empty()) return;
  if (coverage.counts.contains("too blunt to judge"))
    return report.doubt("rounding alone could explain most of every result");
  report.doubt(coverage.refusals.empty()
                   ? "no case lies within the kernel's limits"
                   : "the kernel refused every case: " + coverage.refusals.begin()->first);
}

}  // namespace attn
