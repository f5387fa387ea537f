#pragma once

// A problem, lowered: which keys a row sees, and their logits. The reference, mask read-out, diagnosis and
// scripts all take their mathematics from here.

#include <functional>

#include "attention/band.hpp"
#include "attention/problem.hpp"

namespace attn {

inline constexpr double kHidden = -std::numeric_limits<double>::infinity();

struct Program {
  /// The pair, numbered as in the problem that this one was cut from.
  Term batch, head, row, key;
  Term diagonal;  ///< The key on the row's diagonal.

  BandRule band = {};
  std::optional<Term> visible = {};  ///< A key within the band is seen only where this is true.
  Term score = Term::of(Op::score);  ///< The logit, from the scaled product. kHidden hides a key too.
  /// The input that is added to the logits, after all that bends them.
  std::optional<Role> addend = {};
  std::optional<Role> sink = {};  ///< The input with one more logit for each row, which has no value.

  void hide_unless(const Term& seen) { visible = visible ? *visible & seen : seen; }
  /// The function's term for this pair, and for the score so far.
  Term applied(const Function& function) const;
  /// Whether a pair is within the band and visible.
  Term seen() const;
  /// Hides keys by their score alone, so that later arithmetic can reach them.
  void mask_the_score();
};

/// Turns a program into one that a faulty kernel might compute.
using Edit = std::function<void(Program&)>;

Program lower(const Problem& problem);

}  // namespace attn
