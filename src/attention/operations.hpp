#pragma once

#include <algorithm>
#include <array>
#include <string_view>

#include "core/dtype.hpp"

namespace attn {

enum class Op : uint8_t {
  // Leaves. Rows and keys count within their sequence, and `offset` is the key on the diagonal of row 0.
  score,
  batch,
  head,
  row,
  key,
  offset,
  constant,
  add,
  subtract,
  multiply,
  divide,
  floor_divide,
  remainder,
  minimum,
  maximum,
  power,
  less,
  less_equal,
  equal,
  both,
  either,
  differ,
  abs,
  floor,
  exp,
  log,
  sqrt,
  tanh,
  sin,
  cast,
  detach,
  select,
  lookup,
  input,  ///< Of the head, the row and the key.
  round,  ///< Really rounds to its dtype, where `cast` only allows for that.
  blur,   ///< The first operand, whose error grows by the size of the second.
  index,  ///< One axis of a lookup: first * size + second.
  any,
};
inline constexpr int kLeafCount = static_cast<int>(Op::constant);

struct Operation {
  enum class Gives { promoted, real, boolean };
  Op op;
  std::string_view name;  ///< In case files. Empty if a function cannot hold it.
  int arity;
  std::string_view python;  ///< Its operands are {0} to {2}, and its dtype is {3}.
  Gives gives = Gives::promoted;
};

inline constexpr auto kOperations = [] {
  using enum Op;
  using enum Operation::Gives;
  return std::to_array<Operation>({
      {score, "score", 0, "score", real},
      {batch, "batch", 0, "b"},
      {head, "head", 0, "h"},
      {row, "row", 0, "q_idx"},
      {key, "key", 0, "kv_idx"},
      {offset, "", 0, "offset"},
      {constant, "constant", 0, ""},
      {add, "add", 2, "{0} + {1}"},
      {subtract, "subtract", 2, "{0} - {1}"},
      {multiply, "multiply", 2, "{0} * {1}"},
      {divide, "divide", 2, "{0} / {1}", real},
      {floor_divide, "floor_divide", 2, "{0} // {1}"},
      {remainder, "remainder", 2, "{0} % {1}"},
      {minimum, "minimum", 2, "{0}.clamp(max={1})"},
      {maximum, "maximum", 2, "{0}.clamp(min={1})"},
      {power, "power", 2, "{0} ** {1}"},
      {less, "less", 2, "{0} < {1}", boolean},
      {less_equal, "less_equal", 2, "{0} <= {1}", boolean},
      {equal, "equal", 2, "{0} == {1}", boolean},
      {both, "and", 2, "{0} & {1}"},
      {either, "or", 2, "{0} | {1}"},
      {differ, "xor", 2, "{0} ^ {1}"},
      {abs, "abs", 1, "{0}.abs()"},
      {floor, "floor", 1, "{0}.floor()"},
      {exp, "exp", 1, "{0}.exp()", real},
      {log, "log", 1, "{0}.log()", real},
      {sqrt, "sqrt", 1, "{0}.sqrt()", real},
      {tanh, "tanh", 1, "{0}.tanh()", real},
      {sin, "sin", 1, "{0}.sin()", real},
      {cast, "cast", 1, "{0}.to({3})"},
      {detach, "detach", 1, "{0}.detach()"},
      {select, "select", 3, "torch.where({0}, {1}, {2})"},
      {lookup, "lookup", 0, ""},
      {input, "", 3, ""},
      {round, "", 1, "{0}.to({3})"},
      {blur, "", 2, "{0}"},
  });
}();
static_assert(kOperations.size() == static_cast<size_t>(Op::index) &&
              std::ranges::is_sorted(kOperations, {}, &Operation::op));

constexpr const Operation& operation_of(Op op) { return kOperations.at(static_cast<size_t>(op)); }

}  // namespace attn
