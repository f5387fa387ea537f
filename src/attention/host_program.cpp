#include "attention/host_program.hpp"

namespace attn {
namespace {

using Drift = std::optional<double>;

/// By how much a value grows when the row and the key both grow by 1, if that is a constant.
Drift drift_of(const Term& term, const std::vector<Drift>& of) {
  const Op op = term->op;
  if (op == Op::score) return std::nullopt;
  if (op == Op::row || op == Op::key) return 1;
  if (op == Op::input)
    return rule_of(static_cast<Role>(term->value)).axes == TensorRule::Axes::pairs ? Drift{} : 0;
  if (std::ranges::count(of, 0.0) == std::ssize(of)) return 0;
  const bool are_whole =
      std::ranges::all_of(term->operands, [](const Term& x) { return x->dtype == DType::i32; });
  if (!are_whole || of.size() != 2 || is_floating(term->dtype) || !of[0] || !of[1]) return std::nullopt;
  const double a = of[0].value_or(0);
  const double b = of[1].value_or(0);
  if (op == Op::add || op == Op::subtract) return op == Op::add ? a + b : a - b;
  if (op == Op::less || op == Op::less_equal || op == Op::equal) return a == b ? Drift{0} : std::nullopt;
  if (op == Op::multiply && term->operands[0]->op == Op::constant) return term->operands[0]->value * b;
  if (op == Op::multiply && term->operands[1]->op == Op::constant) return term->operands[1]->value * a;
  return std::nullopt;
}

RelativeBias relative_bias_of(const Term& score, Compiler& compiler) {
  if ((score->op != Op::add && score->op != Op::subtract) || score->dtype != DType::f32) return {};
  const bool comes_first = score->op == Op::add && score->operands[1]->op == Op::score;
  if (score->operands[comes_first ? 1 : 0]->op != Op::score) return {};
  const Term& term = score->operands[comes_first ? 0 : 1];
  std::map<uint64_t, Drift> drifts;
  bool by_sequence = false;
  for (const Term& node : nodes_of(term)) {
    std::vector<Drift> of;
    of.reserve(node->operands.size());
    for (const Term& operand : node->operands) of.push_back(drifts.at(operand->hash));
    drifts[node->hash] = drift_of(node, of);
    by_sequence = by_sequence || node->op == Op::batch || node->op == Op::offset || node->op == Op::input;
  }
  if (drifts.at(term->hash) != 0.0) return {};
  return {compiler.compile(term), score->op == Op::add ? 1.0 : -1.0, by_sequence};
}

}  // namespace

CompiledProgram::CompiledProgram(const Program& program) {
  if (program.visible) visible = compiler.compile(*program.visible);
  if (program.score->op != Op::score) score = compiler.compile(program.score);
  relative = relative_bias_of(program.score, compiler);
}

Tensors broadcasting(Tensors inputs) {
  for (TensorView& view : inputs.items) {
    for (int axis = 0; axis < 4; ++axis) view.stride[axis] = view.size[axis] == 1 ? 0 : view.stride[axis];
  }
  return inputs;
}

void evaluate(const Routine& routine, const Surroundings& around, std::span<const Pair> pairs,
              std::span<arithmetic::Estimate> estimates) {
  constexpr int kLanes = 32;
  Registers<kLanes, true> registers;
  for (size_t first = 0; first < pairs.size() && routine.count > 0; first += kLanes) {
    // Lanes past the end repeat the last pair.
    const auto at = [&](int lane) { return std::min(first + lane, pairs.size() - 1); };
    run(
        routine, around, registers, [&](int lane) { return pairs[at(lane)]; },
        [&](int lane) { return estimates[at(lane)]; },
        [&](int lane, const arithmetic::Estimate& result) { estimates[at(lane)] = result; });
  }
}

RowLogits::RowLogits(const Problem& problem, const Program& program, const Tensors& inputs)
    : problem_(problem), band_(program.band), code_(program), inputs_(broadcasting(inputs)) {}

void RowLogits::apply(int64_t sequence, int64_t head, int64_t row, std::span<double> scores) const {
  const Sequence s = problem_.sequence(sequence);
  const Band band = band_.of(s.q_len, s.kv_len);
  const Range keys = band.keys_of({row, row + 1});
  std::vector<Pair> pairs;
  std::vector<arithmetic::Estimate> logits;
  for (int64_t key = keys.begin; key < keys.end; ++key) {
    pairs.push_back({static_cast<int>(head), static_cast<int>(row), static_cast<int>(key)});
    logits.push_back({scores[key]});
  }
  const Surroundings around{code_.compiler.tables().data(), &inputs_, sequence, band.diagonal};
  std::vector<arithmetic::Estimate> seen(pairs.size(), {1});
  evaluate(code_.visible, around, pairs, seen);
  evaluate(code_.score, around, pairs, logits);
  std::ranges::fill(scores, kHidden);
  for (int64_t i = 0; i < keys.size(); ++i) {
    if (seen[i].value != 0) scores[keys.begin + i] = logits[i].value;
  }
}

}  // namespace attn
