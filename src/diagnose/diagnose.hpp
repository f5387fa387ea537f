#pragma once

#include <optional>
#include <string>

#include "attention/cause.hpp"
#include "attention/problem.hpp"
#include "device/device.hpp"

namespace attn {

/// Why a result is wrong. docs/diagnosis.md lists the causes.
struct Diagnosis {
  Cause cause;
  std::string text;
  std::string flags;  ///< What makes the result pass, if it only follows another convention: "--causal".

  bool operator==(const Diagnosis&) const = default;
};

/// Whether the rounding errors of a result can line up.
enum class Inputs {
  any,
  independent,
  replayed,  ///< V and dO are independent, as ErrorModel::replay has it.
};

struct DiagnoseOptions {
  Inputs inputs = Inputs::any;
  std::vector<Cause> shortcuts;  ///< Those that the kernel is known to take. A further one may join them.
  /// Scales the work after which only the few shortcuts are still tried. The clock plays no part.
  double effort = 1;
};

/// Tries other readings of the problem, and returns the first under which every result is within its
/// allowance. Returns nothing if none fits, or if the results are right as they are.
///
/// `tensors` lie on `device`: the inputs, the dropout mask if any, and the results that exist.
std::optional<Diagnosis> diagnose(Device& device, const Problem& problem, const Tensors& tensors,
                                  const DiagnoseOptions& options = {});

/// The results whose finite errors these shortcuts together cannot make on this case. It asks for no evidence
/// that the kernel takes them.
std::vector<Role> unexcused_results(Device& device, const Problem& problem, const Tensors& tensors,
                                    std::span<const Cause> shortcuts, Inputs inputs);

}  // namespace attn
