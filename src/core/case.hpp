#pragma once

#include "core/distribution.hpp"
#include "core/read_options.hpp"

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

/// Saved tensors, which each worker reads for itself.
struct Source {
  std::vector<std::string> files;
  ReadOptions options;
  int64_t call = 0;  ///< Among the calls in the files, and among that call's readings.
  int64_t reading = 0;

  bool operator==(const Source&) const = default;
};

struct PlantedNan {
  Role role = Role::q;
  Dims index{};

  bool operator==(const PlantedNan&) const = default;
};

/// A problem and its inputs.
struct Case {
  Problem problem;
  Recipe recipe;
  /// Takes the recipe's place. A problem smaller than the saved one gets the leading part of each tensor.
  std::optional<Source> source;
  std::optional<PlantedNan> nan;
  /// So many seeded edits follow the recipe, each of a few elements of Q, K or V. Saved tensors hold them
  /// already.
  int64_t edits = 0;

  bool operator==(const Case&) const = default;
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
