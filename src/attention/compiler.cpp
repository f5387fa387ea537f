#include "attention/compiler.hpp"

#include <bitset>

#include "core/reject.hpp"

namespace attn {
namespace {

/// Gives each value a register, from its step to its last use.
class Allocator {
 public:
  Allocator(const std::vector<Term>& nodes, int registers) : registers_(registers) {
    for (const Term& term : nodes) {
      for (const Term& operand : term->operands) ++values_[operand->hash].uses;
      if (term->op >= Op::constant) continue;
      name(term, static_cast<int8_t>(term->op), term->op == Op::score);
      busy_.set(static_cast<size_t>(term->op));
    }
  }

  unsigned in_use() const { return busy_.to_ulong(); }
  void name(const Term& term, int8_t at, bool is_inexact) {
    values_[term->hash].at = at;
    values_[term->hash].is_inexact = is_inexact;
  }
  void release(int8_t at) { busy_.reset(at); }

  /// Makes the term operand `i` of the step.
  void use(const Term& term, Step& step, int i) {
    if (term->op == Op::constant) return void(step.constants[i] = term->value);
    Value& value = values_.at(term->hash);
    step.operands[i] = value.at;
    if (value.is_inexact) step.inexact |= 1 << i | 1 << Step::kResult;
    if (--value.uses == 0) release(value.at);
  }

  int8_t take() {
    int at = 0;
    while (at < registers_ && busy_[at]) ++at;
    require(at < registers_, "it keeps more than the limit of {} values at once", registers_);
    busy_.set(at);
    return static_cast<int8_t>(at);
  }

 private:
  struct Value {
    int8_t at = 0;
    bool is_inexact = false;
    int uses = 0;
  };
  int registers_;
  std::map<uint64_t, Value> values_;
  std::bitset<kRegisters> busy_;
};

Step step_for(Op op, DType dtype) {
  // No kernel computes a score more finely than in fp32.
  const double roundoff = is_floating(dtype) ? std::max(unit_roundoff(dtype), 0x1p-24) : 0;
  const bool may_round = is_floating(dtype) && op != Op::lookup && op != Op::input;
  return {.op = op,
          .inexact = static_cast<uint8_t>(may_round ? 1 << Step::kResult : 0),
          .dtype = dtype,
          .roundoff = static_cast<float>(roundoff)};
}

}  // namespace

int32_t Compiler::place_of(const Table& table) {
  const auto [place, is_new] = places_.emplace(table.hash, static_cast<int32_t>(tables_.size() + 2));
  if (!is_new) return place->second;
  const auto [lowest, highest] = std::ranges::minmax(table.values);
  tables_.insert(tables_.end(), {lowest, highest});
  tables_.insert(tables_.end(), table.values.begin(), table.values.end());
  return place->second;
}

Routine Compiler::compile(const Term& root, int registers) {
  const std::vector<Term> nodes = nodes_of(root);
  Allocator allocator(nodes, registers);
  const unsigned leaves = allocator.in_use();
  std::vector<Step>& steps = steps_.emplace_back();
  const auto finish = [&](Step step) {
    step.result = allocator.take();
    steps.push_back(step);
  };
  const auto add_lookup = [&](const Table& table, const std::vector<Term>& indices) {
    for (size_t axis = 0; axis < indices.size(); ++axis) {
      Step step =
          axis + 1 < indices.size() ? step_for(Op::index, DType::i32) : step_for(Op::lookup, table.dtype);
      if (axis > 0) {
        allocator.release(step.operands[0] = steps.back().result);
        if (steps.back().is_inexact(Step::kResult)) step.inexact |= 1 | 1 << Step::kResult;
      }
      allocator.use(indices[axis], step, 1);
      step.size = static_cast<int32_t>(table.shape[axis]);
      step.first = place_of(table);
      step.count = static_cast<int32_t>(table.values.size());
      finish(step);
    }
  };
  for (const Term& term : nodes) {
    if (term->table) {
      add_lookup(*term->table, term->operands);
    } else if (!term->operands.empty()) {
      Step step = step_for(term->op, term->dtype);
      step.first = static_cast<int32_t>(term->value);
      for (int i = 0; i < std::ssize(term->operands); ++i) allocator.use(term->operands[i], step, i);
      finish(step);
    } else {
      continue;
    }
    allocator.name(term, steps.back().result, steps.back().is_inexact(Step::kResult));
  }
  if (steps.empty()) {
    Step copy = step_for(Op::blur, DType::i32);
    allocator.use(root, copy, 0);
    finish(copy);
  }
  return {steps.data(), static_cast<int>(steps.size()), leaves, steps.back().result,
          steps.back().is_inexact(Step::kResult)};
}

}  // namespace attn
