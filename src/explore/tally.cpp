#include "explore/tally.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "explore/questions.hpp"
#include "probes/probe.hpp"

namespace attn {
namespace {

std::string first_line(const std::string& text) {
  return text.substr(0, std::min<size_t>(text.find('\n'), 200));
}

/// A refusal is shown as it first came, numbers and all.
void count_refusal(const std::string& reason, Coverage& coverage) {
  const auto known = std::ranges::find(coverage.refusals, reason_class(reason),
                                       [](const auto& entry) { return reason_class(entry.first); });
  ++(known != coverage.refusals.end() ? known->second : coverage.refusals[first_line(reason)]);
}

void count_judged(const Trial& trial, const Observation& observation, Coverage& coverage) {
  const Problem& p = trial.problem();
  ++coverage.probes[trial.probe].judged;
  ++coverage.forward.judged;
  const bool stopped_early =
      observation.finding && observation.finding->pass == Pass::forward && observation.figures.empty();
  coverage.backward.judged += p.backward && !observation.backward_refused && !stopped_early ? 1 : 0;
  ++coverage.values["dtype"][std::string(name_of(p.dtype))];
  ++coverage.values["head size"][std::to_string(p.head_dim)];
  for (const std::string& option : feature_names(features_of(p))) ++coverage.values["option"][option];
  if (trial.probe == kReferenceProbe) coverage.add(observation.figures);

  // A window counts only as far as it hides a key.
  const int64_t window = p.window_left + 1 < std::max(p.q_len, p.kv_len) ? p.window_left : 0;
  for (const auto& [axis, size] : {std::pair{"batch", p.batch},
                                   {"heads", p.heads},
                                   {"kv_heads", p.kv_heads},
                                   {"group", p.group_size()},
                                   {"q_len", p.q_len},
                                   {"kv_len", p.kv_len},
                                   {"head_dim", p.head_dim},
                                   {"v_dim", p.v_dim},
                                   {"window", window}}) {
    if (size > 0) coverage.largest[axis] = std::max(coverage.largest[axis], size);
  }
}

}  // namespace

std::string reason_class(const std::string& reason) {
  std::string text;
  for (const char letter : first_line(reason)) {
    const bool digit = letter >= '0' && letter <= '9';
    const bool in_word = !text.empty() && std::isalnum(static_cast<unsigned char>(text.back())) != 0;
    if (!digit || in_word) {
      text += letter;
    } else if (text.empty() || text.back() != '#') {
      text += '#';
    }
  }
  return text;
}

void tally(const Trial& trial, const Observation& observation, Report& report) {
  Coverage& coverage = report.coverage;
  for (const std::string& remark : observation.remarks) report.assume(remark);
  if (observation.delayed_runs > 0) coverage.counts["delayed runs"] += observation.delayed_runs;
  if (observation.out_of_memory && probe_named(trial.probe).is_costly) {
    report.assume(fmt::format("the kernel has too little memory for {}", describe(trial.problem())));
    return answer_questions(trial, {.outcome = Outcome::refused}, coverage);
  }
  if (trial.judged) answer_questions(trial, observation, coverage);
  constexpr size_t kMostDoubts = 3;
  const bool undecided = observation.outcome == Outcome::undecided;
  if (undecided) ++coverage.counts["undecided"];
  if ((undecided || !observation.obstacle.empty()) && report.inconclusive.size() < kMostDoubts)
    report.doubt(undecided ? observation.reason : observation.obstacle);

  const bool refused = observation.outcome == Outcome::refused;
  if (refused || observation.backward_refused) {
    ++(refused ? coverage.forward : coverage.backward).refused;
    count_refusal(observation.reason, coverage);
  }
  if (!trial.judged) return;
  if (refused) ++coverage.probes[trial.probe].refused;
  if (observation.outcome != Outcome::called) return;
  if (observation.blunt && !observation.failed()) {
    ++coverage.counts["too blunt to judge"];
  } else {
    count_judged(trial, observation, coverage);
  }
}

}  // namespace attn
