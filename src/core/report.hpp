#pragma once

#include <map>

#include "core/finding.hpp"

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

/// What ran. The counts of separate runs add up.
struct Coverage {
  Tally forward;
  Tally backward;
  std::map<std::string, Tally> probes;
  std::map<std::string, int64_t> refusals;                       ///< By reason.
  std::map<std::string, std::map<std::string, int64_t>> values;  ///< "dtype" -> "bf16" -> cases judged.
  std::map<std::string, int64_t> counts;  ///< Anything else: "cases", "calls", "reruns".
  std::vector<Figures> tensors;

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
  std::optional<int> program_exit;
  std::optional<Shard> shard;
  bool strict = false;  ///< Warnings fail.

  /// Counts a finding whose id is already there as one more occurrence.
  void add(Finding finding);
  /// These two keep each sentence once.
  void assume(const std::string& sentence);
  void doubt(const std::string& reason);
  /// A defect outranks an inconclusive part.
  Verdict verdict() const;
};

std::string_view name_of(Verdict verdict);
int exit_code(Verdict verdict);

}  // namespace attn
