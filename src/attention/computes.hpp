#pragma once

// The roundings that a kernel makes by design, beyond those of its dtype.

#include "attention/problem.hpp"

namespace attn {

/// A format to which operands are rounded. The default leaves them as they are.
struct Grid {
  double roundoff = 0;   ///< Relative to each element.
  double underflow = 0;  ///< The absolute error of a small one.
  double step = 0;       ///< Of an integer format, relative to the largest element.
  bool is_cut = false;   ///< Its errors all have one sign.

  bool has_8_bits() const { return step > 0 || roundoff > 0x1p-6; }
  bool operator==(const Grid&) const = default;
};

struct Computes {
  Grid qk, p, v;

  bool operator==(const Computes&) const = default;
};

/// What `Problem::computes` states. K and V from an fp8 cache may also be rounded to Q's dtype once they are
/// descaled. Throws InputError.
Computes computes_of(const Problem& problem);

}  // namespace attn
