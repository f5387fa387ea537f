#pragma once

#include "attention/expression.hpp"

namespace attn {

/// An expression as a PyTorch function. It is made of numbers and of the operations' own texts alone.
struct PythonSource {
  std::string maker;   ///< Defines a function that takes the tables, and returns the expression's.
  std::string tables;  ///< The maker's arguments. They are created on `device`.
};

/// The function takes the `leaves` in this order. With `offset` among them, it is a whole
/// program's, and also takes the inputs by name, as `t`.
PythonSource python_source(const Term& root, std::string_view maker, std::span<const Op> leaves);

/// As FlexAttention calls a score function. A mask function lacks the first.
inline constexpr std::array kFunctionLeaves{Op::score, Op::batch, Op::head, Op::row, Op::key};
inline std::span<const Op> leaves_of(const Function& function) {
  return std::span(kFunctionLeaves).subspan(function.term.value()->dtype == DType::boolean ? 1 : 0);
}

/// A double whose digits give it back exactly.
std::string python_number(double value);

}  // namespace attn
