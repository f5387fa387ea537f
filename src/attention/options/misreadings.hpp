#pragma once

// Misreadings that mask and score functions share: each gives the function other numbers for a pair.

#include "attention/option.hpp"

namespace attn {

/// Nothing, in a problem that has no room for the mistake.
using Renumbering = std::optional<Replacements>;

template <Function Problem::* kFunction, Renumbering (*kRenumbering)(const Problem&)>
bool renumbering(Problem& p, Edit& /*edit*/) {
  const Renumbering replacements = kRenumbering(p);
  if (!replacements) return false;
  const Function given = p.*kFunction;
  (p.*kFunction).term = substituted(given.term.value(), *replacements);
  return p.*kFunction != given;
}

inline Renumbering with_first_entry(const Problem& p) {
  return p.batch > 1 ? Renumbering(Replacements{{Op::batch, 0}}) : std::nullopt;
}
inline Renumbering with_first_head(const Problem& p) {
  return p.heads > 1 ? Renumbering(Replacements{{Op::head, 0}}) : std::nullopt;
}
inline Renumbering with_kv_head(const Problem& p) {
  return p.group_size() > 1
             ? Renumbering(Replacements{{Op::head, floor_divide(Term::of(Op::head), p.group_size())}})
             : std::nullopt;
}
inline Renumbering with_swapped_indices(const Problem& /*p*/) {
  return Renumbering(Replacements{{Op::row, Term::of(Op::key)}, {Op::key, Term::of(Op::row)}});
}
inline Renumbering with_shifted_rows(const Problem& p) {
  return p.q_len != p.kv_len ? Renumbering(Replacements{{Op::row, Term::of(Op::row) + (p.kv_len - p.q_len)}})
                             : std::nullopt;
}
template <Op kIndex, int kBy>
Renumbering with_next(const Problem& /*p*/) {
  return Renumbering(Replacements{{kIndex, Term::of(kIndex) + kBy}});
}

/// `own` come first.
template <Function Problem::* kFunction>
std::vector<Misreading> with_renumberings(std::vector<Misreading> own) {
  const std::initializer_list<Misreading> shared{
      {"function-of-first-entry", "in which the function always gets batch entry 0",
       renumbering<kFunction, with_first_entry>},
      {"function-of-first-head", "in which the function always gets head 0",
       renumbering<kFunction, with_first_head>},
      {"function-of-kv-head", "in which the function gets the KV head, not the query head",
       renumbering<kFunction, with_kv_head>},
      {"function-transposed", "in which the function gets the row and the key swapped",
       renumbering<kFunction, with_swapped_indices>},
      {"function-aligned", "in which the function gets the row plus kv_len - q_len",
       renumbering<kFunction, with_shifted_rows>},
      {"function-off-by-one", "in which the function gets the row plus 1",
       renumbering<kFunction, with_next<Op::row, 1>>},
      {"function-off-by-one", "in which the function gets the key plus 1",
       renumbering<kFunction, with_next<Op::key, 1>>}};
  own.insert(own.end(), shared);
  return own;
}

}  // namespace attn
