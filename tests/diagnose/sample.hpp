#pragma once

#include "diagnose/diagnose.hpp"
#include "plugin/attn_check.h"
#include "tests/reference/examples.hpp"

namespace attn::testing {

/// Inputs, and the results that the cpu kernel gave for them.
struct Sample : Example {
  explicit Sample(const Problem& problem, uint64_t seed = 1) : Example(example_of(problem, seed)) {}

  /// Runs the kernel with a planted defect, or with "" the healthy one. Earlier passes are healthy.
  void run(const std::string& defect = "", int32_t from_pass = ATTN_FORWARD);
  /// Replaces each element of a tensor.
  void change(Role role, const std::function<double(const Dims&, double)>& value);
  /// The largest error of any result over its typical allowance.
  double excess() const;
  std::optional<Diagnosis> diagnose_on(Device& device, const DiagnoseOptions& options = {}) const;
  std::vector<Role> unexcused_on(Device& device, const std::vector<Cause>& shortcuts, Inputs kind) const;
};

}  // namespace attn::testing
