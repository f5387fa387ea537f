#pragma once

#include "attention/compiler.hpp"
#include "attention/program.hpp"

namespace attn {

/// A score that only adds a term which is the same along each diagonal, as ALiBi and relative biases do.
struct RelativeBias {
  Routine term;  ///< Without steps, the score is of another kind.
  double sign = 1;
  bool by_sequence = false;  ///< Otherwise all sequences have the same.
};

/// A program's expressions, compiled. A routine without steps changes nothing.
struct CompiledProgram {
  explicit CompiledProgram(const Program& program);
  CompiledProgram(const CompiledProgram&) = delete;
  CompiledProgram& operator=(const CompiledProgram&) = delete;

  Compiler compiler;
  Routine visible, score;
  RelativeBias relative;  ///< `score` in another form.
};

/// With a stride of 0 along each axis of size 1, as Term::input reads them.
Tensors broadcasting(Tensors inputs);

/// Runs a routine on the CPU. Each of `estimates` holds a pair's scaled product, and gets the result.
void evaluate(const Routine& routine, const Surroundings& around, std::span<const Pair> pairs,
              std::span<arithmetic::Estimate> estimates);

/// A program's logits, row by row, for the few places that need them outside the reference.
class RowLogits {
 public:
  /// `inputs` lie on the host.
  RowLogits(const Problem& problem, const Program& program, const Tensors& inputs);
  /// Turns the scaled products of a row with all its keys into logits.
  void apply(int64_t sequence, int64_t head, int64_t row, std::span<double> scores) const;

 private:
  const Problem& problem_;
  BandRule band_;
  CompiledProgram code_;
  Tensors inputs_;
};

}  // namespace attn
