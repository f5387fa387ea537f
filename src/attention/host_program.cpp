#include "attention/host_program.hpp"

namespace attn {

CompiledProgram::CompiledProgram(const Program& program) {
  if (program.visible) visible = compiler.compile(*program.visible);
  if (program.score->op != Op::score) score = compiler.compile(program.score);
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
