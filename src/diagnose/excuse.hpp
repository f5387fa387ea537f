#pragma once

#include "diagnose/roundings.hpp"

namespace attn::diagnosis {

/// How far some shortcuts account for the errors of a case.
struct Excuse {
  std::vector<Role> left;  ///< The results that they cannot have made.
  /// A rounding of the operands that removed much of some result's error.
  std::optional<Rounding> evident;
};

Excuse excuse(const Reading& given, std::span<const Cause> shortcuts, Inputs inputs);

/// Widens the allowances for those shortcuts that round where the reference cannot follow. All but dP's.
void allow_for(Reading& reading, std::span<const Cause> shortcuts, Inputs inputs);

}  // namespace attn::diagnosis
