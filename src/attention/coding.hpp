#pragma once

// Caches of small codes with scales. The problem's K and V are the products, which Q's dtype holds exactly,
// so the reference and its allowances are those of plain attention. stage/forms/codes.cpp takes them
// apart for a plug-in, and the Python package's _codes.py for a function.

#include "attention/problem.hpp"

namespace attn {

struct Coding {
  enum class Codes { int8, fp8, e2m1 };
  enum class Scope { tensor, head, token, block };

  Codes codes;
  Scope scope;
  int64_t block = 0;                        ///< The columns that share a scale.
  bool powers_of_two = false;               ///< As the MX formats' scales are.
  std::optional<DType> fp8 = {};            ///< The codes' type, if they have one.
  std::optional<DType> narrow_scales = {};  ///< The scales' type beside a global scale, as NVFP4 has.

  /// It follows from the element's place, and differs between neighbours and between K and V.
  double scale_at(Role role, const Dims& at) const;
  /// The nearest product of a code and this scale that `dtype` holds.
  double stored(double value, double scale, DType dtype) const;
  /// The bits of the code that is nearest to value / scale. A NaN stays one, or else is the largest code.
  uint8_t code_of(double value, double scale) const;
};

/// The formats that an audit offers to a plug-in, the most usual first.
std::vector<std::string> usual_codings();
/// Gives the problem this format, and head sizes and options that go with it.
void use_coding(Problem& problem, const std::string& format);

/// Of "int8:token", "e5m2:128" or "nvfp4". Nothing for a plain fp8 type. Throws InputError.
std::optional<Coding> parse_coding(std::string_view text);
/// The one spelling of a value of --kv-dtype. Throws InputError.
std::string cache_format_named(std::string_view text);
inline std::optional<Coding> coding_of(const Problem& problem) {
  return problem.is_coded() ? parse_coding(problem.kv_dtype) : std::nullopt;
}

}  // namespace attn
