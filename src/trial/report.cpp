#include "trial/report.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace attn {
namespace {

void add_once(std::vector<std::string>& list, const std::string& item) {
  if (std::ranges::find(list, item) == list.end()) list.push_back(item);
}

void keep_larger(double& figure, double other) {
  if (std::isnan(other) || other > figure) figure = other;
}

}  // namespace

void Coverage::add(const std::vector<Figures>& figures) {
  for (const Figures& more : figures) {
    const auto same = std::ranges::find(tensors, more.tensor, &Figures::tensor);
    if (same == tensors.end()) {
      tensors.push_back(more);
      continue;
    }
    keep_larger(same->typical, more.typical);
    keep_larger(same->worst, more.worst);
    keep_larger(same->allowance, more.allowance);
    same->elements += more.elements;
    same->unchecked += more.unchecked;
  }
}

void Coverage::ask(const Question& question) {
  const auto same = std::ranges::find(plan, question.topic, &Question::topic);
  if (same == plan.end()) return plan.push_back(question);
  same->required = same->required || question.required;
  answer(question.topic, question.answer, question.obstacle);
}

void Coverage::answer(const std::string& topic, Answer given, const std::string& obstacle) {
  const auto question = std::ranges::find(plan, topic, &Question::topic);
  if (question == plan.end()) return;
  question->answer = std::max(question->answer, given);
  if (question->obstacle.empty()) question->obstacle = obstacle;
  if (question->is_answered()) question->obstacle.clear();
}

std::vector<std::string> Coverage::unanswered() const {
  std::vector<std::string> open;
  for (const Question& question : plan) {
    if (question.is_answered()) continue;
    open.push_back(question.topic + (question.required ? " was asked for, and never judged" : "") +
                   (question.obstacle.empty() ? "" : ": " + question.obstacle));
  }
  if (is_cut_short()) {
    open.push_back(
        fmt::format("{} of the plan's {} cases", planned_cases - planned_cases_run, planned_cases));
  }
  return open;
}

double largest_typical(const std::vector<Figures>& figures) {
  double largest = 0;
  for (const Figures& of : figures) largest = std::max(largest, of.typical);
  return largest;
}

void Report::add(Finding finding) {
  const auto known = std::ranges::find_if(findings, [&](const Finding& other) {
    return other.code == finding.code && other.key == finding.key &&
           (other.tensor == finding.tensor || finding.key.starts_with(kAnyTensor));
  });
  if (known == findings.end()) {
    findings.push_back(std::move(finding));
  } else {
    known->occurrences += finding.occurrences;
  }
}

void Report::assume(const std::string& sentence) { add_once(assumed, sentence); }
void Report::doubt(const std::string& reason) { add_once(inconclusive, reason); }

Verdict Report::verdict() const {
  const auto fails = [&](const Finding& f) { return !f.accepted && (strict || f.is_error()); };
  if (std::ranges::any_of(findings, fails)) return Verdict::fail;
  if (!inconclusive.empty() || coverage.plan.empty()) return Verdict::inconclusive;
  if (shard && shard->count > 1) return Verdict::pass;
  const bool excused = coverage.is_cut_short() && !strict;
  const auto stands_open = [&](const Question& q) { return !q.is_answered() && (q.required || !excused); };
  const bool earned =
      std::ranges::none_of(coverage.plan, stands_open) && (excused || !coverage.is_cut_short());
  return earned ? Verdict::pass : Verdict::inconclusive;
}

std::string_view name_of(Verdict verdict) {
  if (verdict == Verdict::pass) return "pass";
  return verdict == Verdict::fail ? "fail" : "inconclusive";
}

int exit_code(Verdict verdict) {
  if (verdict == Verdict::pass) return 0;
  return verdict == Verdict::fail ? 1 : 3;
}

}  // namespace attn
