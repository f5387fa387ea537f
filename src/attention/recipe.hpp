#pragma once

#include "attention/problem.hpp"
#include "core/distribution.hpp"

namespace attn {

/// Kinds of input values. Case files name them, so one that is released never changes its values.
enum class Family {
  normal,
  uniform,         ///< In [0, 1).
  repeated,        ///< Three tokens, over and over.
  outliers,        ///< One element in 1,024 is `level` times as large.
  offset,          ///< K and V have the mean `level`.
  large_logits,    ///< The logits are `level` times as large.
  shifted_logits,  ///< Every logit lies near `level`.
  sloped_logits,   ///< The logits grow by `level` from the first key to the last.
  flat,            ///< Q is +0 and -0, and V has one sign and the size `level`.
  tiny,            ///< V and dO have the size `level`.
};
std::string_view name_of(Family family);

/// Input values as a function of the position.
struct Recipe {
  Family family = Family::normal;
  float level = 0;
  uint64_t seed = 0;
  MaskPattern mask = MaskPattern::none;  ///< Of the bias.
  bool finite_mask = false;              ///< An additive mask holds its dtype's lowest value, not -inf.
  bool normal_qk = false;                ///< Q and K are normal, whatever the family.
  bool normal_v = false;                 ///< Likewise V and dO.

  bool operator==(const Recipe&) const = default;
};

/// For one of kValueInputs.
Distribution distribution_of(const Problem& problem, const Recipe& recipe, Role role);
/// Whether the recipe gives Q and K, or V and dO, other than normal values.
bool shapes_logits(const Recipe& recipe);
bool shapes_values(const Recipe& recipe);
/// Whether some logits lie beyond threshold::kEdgeLogit.
bool has_huge_logits(const Recipe& recipe);
/// With the largest level at which none does.
Recipe without_huge_logits(Recipe recipe);
/// "logits near -120"
std::string describe(const Recipe& recipe);

}  // namespace attn
