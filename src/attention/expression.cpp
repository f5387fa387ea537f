#include "attention/expression.hpp"

#include <functional>
#include <map>
#include <set>

#include "attention/arithmetic.hpp"
#include "core/distribution.hpp"

namespace attn {
namespace {

DType promoted(Op op, std::span<const Term> operands) {
  const Operation::Gives gives = operation_of(op).gives;
  const auto any = [&](bool (*test)(DType)) {
    return std::ranges::any_of(operands.subspan(op == Op::select ? 1 : 0),
                               [&](const Term& term) { return test(term->dtype); });
  };
  if (gives == Operation::Gives::boolean) return DType::boolean;
  if (gives == Operation::Gives::real || any(is_floating)) return DType::f32;
  return operands.empty() || any([](DType dtype) { return dtype == DType::i32; }) ? DType::i32
                                                                                  : DType::boolean;
}

bool is_constant(const Term& term) { return term->op == Op::constant; }

}  // namespace

Term::Term(Node node) {
  node.hash = mix(mix(mix(static_cast<uint64_t>(node.op) + 1), static_cast<uint64_t>(node.dtype)),
                  mix(bits_as<uint64_t>(node.value)));
  node.follows_score = node.op == Op::score;
  for (const Term& operand : node.operands) {
    node.hash = mix(node.hash, operand->hash);
    node.depth = std::max(node.depth, operand->depth + 1);
    node.follows_score = node.follows_score || operand->follows_score;
  }
  if (node.table) node.hash = mix(node.hash, node.table->hash);
  node_ = std::make_shared<const Node>(std::move(node));
}

Table::Table(DType type, std::vector<int64_t> sizes, std::vector<double> elements)
    : dtype(type), shape(std::move(sizes)), values(std::move(elements)) {
  for (const int64_t size : shape) hash = mix(hash, size);
  for (const double value : values) hash = mix(hash, mix(bits_as<uint64_t>(value)));
}

Term Term::constant(double number, DType dtype) { return Term(Node{Op::constant, dtype, {}, number}); }

Term Term::of(Op op, std::vector<Term> operands, std::optional<DType> dtype) {
  const DType type = dtype.value_or(promoted(op, operands));
  if (!operands.empty() && std::ranges::all_of(operands, is_constant)) {
    const auto at = [&](size_t i) { return i < operands.size() ? operands[i]->value : 0; };
    return constant(arithmetic::value_of(op, type, at(0), at(1), at(2)), type);
  }
  if (op == Op::select && is_constant(operands[0])) return operands[operands[0]->value != 0 ? 1 : 2];
  // PyTorch's `clamp` needs its tensor first.
  if ((op == Op::minimum || op == Op::maximum) && is_constant(operands[0]))
    std::swap(operands[0], operands[1]);
  return Term(Node{op, type, std::move(operands)});
}

Term Term::input(Role role, DType dtype) {
  return Term(Node{Op::input, dtype, {of(Op::head), of(Op::row), of(Op::key)}, static_cast<double>(role)});
}

Term Term::lookup(std::shared_ptr<const Table> table, std::vector<Term> indices) {
  const DType dtype = table->dtype;
  return Term(Node{Op::lookup, dtype, std::move(indices), 0, std::move(table)});
}

Term Term::lookup(Table table, std::vector<Term> indices) {
  return lookup(std::make_shared<const Table>(std::move(table)), std::move(indices));
}

Term operator+(const Term& a, const Term& b) { return Term::of(Op::add, {a, b}); }
Term operator-(const Term& a, const Term& b) { return Term::of(Op::subtract, {a, b}); }
Term operator*(const Term& a, const Term& b) { return Term::of(Op::multiply, {a, b}); }
Term operator/(const Term& a, const Term& b) { return Term::of(Op::divide, {a, b}); }
Term operator%(const Term& a, const Term& b) { return Term::of(Op::remainder, {a, b}); }
Term operator<(const Term& a, const Term& b) { return Term::of(Op::less, {a, b}); }
Term operator<=(const Term& a, const Term& b) { return Term::of(Op::less_equal, {a, b}); }
Term operator&(const Term& a, const Term& b) { return Term::of(Op::both, {a, b}); }
Term operator|(const Term& a, const Term& b) { return Term::of(Op::either, {a, b}); }
Term floor_divide(const Term& a, const Term& b) { return Term::of(Op::floor_divide, {a, b}); }
Term equal(const Term& a, const Term& b) { return Term::of(Op::equal, {a, b}); }
Term select(const Term& condition, const Term& a, const Term& b) {
  return Term::of(Op::select, {condition, a, b});
}
Term clamp(const Term& a, const Term& least, const Term& most) {
  return Term::of(Op::minimum, {Term::of(Op::maximum, {a, least}), most});
}

Term with_unit_slope(const Term& before, const Term& after) {
  return before + Term::of(Op::detach, {after - before});
}

std::vector<Term> nodes_of(const Term& root) {
  std::vector<Term> nodes;
  std::set<uint64_t> seen;
  const std::function<void(const Term&)> visit = [&](const Term& term) {
    if (!seen.insert(term->hash).second) return;
    // With the deepest operand first, the fewest values wait for their use.
    std::vector<Term> operands = term->operands;
    std::ranges::stable_sort(operands, std::greater<>(), [](const Term& operand) { return operand->depth; });
    for (const Term& operand : operands) visit(operand);
    nodes.push_back(term);
  };
  visit(root);
  return nodes;
}

Term substituted(const Term& root, const Replacements& replacements) {
  std::map<uint64_t, Term> made;
  for (const auto& [leaf, term] : replacements) made.emplace(Term::of(leaf)->hash, term);
  for (const Term& term : nodes_of(root)) {
    std::vector<Term> operands;
    for (const Term& operand : term->operands) operands.push_back(made.at(operand->hash));
    if (operands.empty() || term->op == Op::input) {
      made.emplace(term->hash, term);
    } else {
      made.emplace(term->hash, term->table ? Term::lookup(term->table, operands)
                                           : Term::of(term->op, operands, term->dtype));
    }
  }
  return made.at(root->hash);
}

}  // namespace attn
