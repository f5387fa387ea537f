#pragma once

#include <optional>
#include <string>

#include "core/cause.hpp"
#include "core/problem.hpp"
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

/// Tries other readings of the problem, and returns the first under which every result is within its
/// allowance. Returns nothing if none fits, or if the results are right as they are.
///
/// `tensors` lie on `device`: the inputs, the dropout mask if any, and the results that exist. After
/// `seconds` only the few shortcuts are still tried.
std::optional<Diagnosis> diagnose(Device& device, const Problem& problem, const Tensors& tensors,
                                  double seconds, Inputs inputs = Inputs::any);

}  // namespace attn
