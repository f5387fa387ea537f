#pragma once

#include <map>
#include <set>

#include "trial/finding.hpp"

namespace attn {

struct Tally {
  int64_t judged = 0;
  int64_t refused = 0;

  bool operator==(const Tally&) const = default;
};

/// How close one result came to its allowances, and how sharp they were.
struct Figures {
  std::string tensor;
  double typical = 0;    ///< The largest error over the typical allowance.
  double worst = 0;      ///< The largest error over the worst-case allowance.
  double allowance = 0;  ///< The norm of the typical allowance over that of the reference.
  int64_t elements = 0;
  int64_t unchecked = 0;  ///< Elements where rounding alone could explain a large part of the value.
};

/// The largest error of any of these results over its typical allowance.
double largest_typical(const std::vector<Figures>& figures);

/// In order of strength: the strongest answer that any trial or shard gives stands.
enum class Answer { open, refused, judged };

/// One thing that a run sets out to check.
struct Question {
  std::string topic;  ///< "the far probe", "fp16"
  Answer answer = Answer::open;
  bool required = false;  ///< The user asked for it, so no refusal answers it, and no budget excuses it.
  std::string obstacle;   ///< What first stood in its way.

  bool is_answered() const { return answer == Answer::judged || (answer == Answer::refused && !required); }
};

/// What ran. The counts of separate runs add up.
struct Coverage {
  Tally forward;
  Tally backward;
  std::map<std::string, Tally> probes;
  std::map<std::string, int64_t> refusals;                       ///< By reason.
  std::map<std::string, std::map<std::string, int64_t>> values;  ///< "dtype" -> "bf16" -> cases judged.
  std::map<std::string, int64_t> counts;  ///< Anything else: "cases", "calls", "reruns".
  std::vector<Figures> tensors;
  std::map<std::string, int64_t> largest;  ///< The largest size that was judged on each axis.
  std::vector<Question> plan;
  int64_t planned_cases = 0;      ///< Of an audit's plan, in all shards,
  int64_t planned_cases_run = 0;  ///< and those of them that ran.

  /// Adds the question to the plan, or joins it with the one on its topic.
  void ask(const Question& question);
  /// Does nothing if the plan has no such question.
  void answer(const std::string& topic, Answer given, const std::string& obstacle = {});
  /// Whether the run ended before its plan did.
  bool is_cut_short() const { return planned_cases_run < planned_cases; }
  /// The open questions, each with its obstacle if it met one.
  std::vector<std::string> unanswered() const;
  /// Keeps each tensor's largest ratios, of which NaN is the largest, and sums its elements.
  void add(const std::vector<Figures>& figures);
};

struct Shard {
  int64_t index = 0;
  int64_t count = 1;
};

enum class Verdict { pass, fail, inconclusive };

struct Report {
  std::string command;  ///< "check", "audit", ...
  std::string subject;  ///< The kernel, files or program, as the user named them.
  std::vector<Finding> findings;
  std::vector<std::string> assumed;
  std::vector<std::string> inconclusive;  ///< Why a pass cannot be claimed.
  std::vector<Note> results;              ///< Lines to print on a pass too, such as a sweep's excluded rate.
  std::string summary;                    ///< Replaces the counts on the verdict line.
  Coverage coverage;
  std::map<std::string, std::string> environment;
  std::vector<std::string> fixed;  ///< Ids in the baseline that no longer show.
  std::set<std::string> unproven;  ///< Ids in the baseline whose trial was not seen to pass. Never stored.
  std::optional<int> program_exit;
  std::optional<Shard> shard;
  bool strict = false;  ///< Warnings fail.

  /// Counts a finding whose id is already there as one more occurrence.
  void add(Finding finding);
  /// These two keep each sentence once.
  void assume(const std::string& sentence);
  void doubt(const std::string& reason);
  /// A pass needs a plan, and an answer to each of its questions. Only a run that the user cut short may
  /// leave some open, and a shard leaves them to `merge`. A defect outranks an inconclusive part.
  Verdict verdict() const;
};

std::string_view name_of(Verdict verdict);
int exit_code(Verdict verdict);

}  // namespace attn
