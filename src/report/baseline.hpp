#pragma once

#include "trial/report.hpp"

namespace attn {

/// The findings of an earlier report, which a run may accept.
class Baseline {
 public:
  Baseline() = default;
  explicit Baseline(std::vector<Finding> entries) : entries_(std::move(entries)) {}

  const std::vector<Finding>& entries() const { return entries_; }
  /// Whether an entry is of the same kind, has the same trigger, and is not far smaller or narrower.
  bool accepts(const Finding& finding) const;
  /// Marks the findings that it accepts. Lists as fixed the entries that the run looked for and did not find.
  void apply_to(Report& report) const;

 private:
  std::vector<Finding> entries_;
};

}  // namespace attn
