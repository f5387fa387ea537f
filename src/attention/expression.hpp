#pragma once

// Arithmetic on one pair of a query and a key, as data. docs/functions.md defines each operation.

#include <memory>
#include <vector>

#include "attention/operations.hpp"
#include "attention/tensors.hpp"

namespace attn {

/// A tensor that a function captured.
struct Table {
  Table(DType type, std::vector<int64_t> sizes, std::vector<double> elements);

  DType dtype;
  std::vector<int64_t> shape;
  std::vector<double> values;  ///< Row-major.
  uint64_t hash = 0;
};

struct Node;

/// An expression. It never changes, and its copies share their nodes.
class Term {
 public:
  // NOLINTBEGIN(google-explicit-constructor): numbers stand in expressions as they are.
  Term(double number) : Term(constant(number, DType::f32)) {}
  Term(int64_t number) : Term(constant(static_cast<double>(number), DType::i32)) {}
  Term(int number) : Term(int64_t{number}) {}
  // NOLINTEND(google-explicit-constructor)
  static Term constant(double number, DType dtype);
  /// Without a dtype, it has the one that PyTorch's promotion gives. `i32` stands for any integer.
  static Term of(Op op, std::vector<Term> operands = {}, std::optional<DType> dtype = {});
  /// The pair's element of an input, whose axes of size 1 are broadcast.
  static Term input(Role role, DType dtype);
  /// Negative indices count from the end.
  static Term lookup(std::shared_ptr<const Table> table, std::vector<Term> indices);
  static Term lookup(Table table, std::vector<Term> indices);

  const Node* operator->() const { return node_.get(); }

 private:
  explicit Term(Node node);
  std::shared_ptr<const Node> node_;
};

struct Node {
  Op op;
  DType dtype;
  std::vector<Term> operands;
  double value = 0;  ///< Of a constant; for an input, its role.
  std::shared_ptr<const Table> table;

  uint64_t hash = 0;  ///< Of all that it is made of.
  int depth = 1;
  bool follows_score = false;
};

Term operator+(const Term& a, const Term& b);
Term operator-(const Term& a, const Term& b);
Term operator*(const Term& a, const Term& b);
Term operator/(const Term& a, const Term& b);
Term operator%(const Term& a, const Term& b);
Term operator<(const Term& a, const Term& b);
Term operator<=(const Term& a, const Term& b);
Term operator&(const Term& a, const Term& b);
Term operator|(const Term& a, const Term& b);
Term floor_divide(const Term& a, const Term& b);
Term equal(const Term& a, const Term& b);
Term clamp(const Term& a, const Term& least, const Term& most);
Term select(const Term& condition, const Term& a, const Term& b);

/// The value of `after`, with the slope of `before`.
Term with_unit_slope(const Term& before, const Term& after);

/// Each distinct node once, after its operands.
std::vector<Term> nodes_of(const Term& root);
/// A term for each of some leaves.
using Replacements = std::vector<std::pair<Op, Term>>;
Term substituted(const Term& root, const Replacements& replacements);

/// A user's mask or score function of the score, batch, head, row and key.
struct Function {
  std::optional<Term> term;
  std::string name;

  explicit operator bool() const { return term.has_value(); }
  uint64_t id() const { return term ? (*term)->hash : 0; }
  bool operator==(const Function& other) const { return id() == other.id(); }
};

}  // namespace attn
