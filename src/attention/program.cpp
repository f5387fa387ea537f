#include "attention/program.hpp"

#include "attention/option.hpp"

namespace attn {

Term Program::applied(const Function& function) const {
  return substituted(
      function.term.value(),
      {{Op::score, score}, {Op::batch, batch}, {Op::head, head}, {Op::row, row}, {Op::key, key}});
}

Term Program::seen() const {
  Program all = *this;
  if (band.left < Band::kUnbounded) all.hide_unless(diagonal - band.left <= key);
  if (band.right < Band::kUnbounded) all.hide_unless(key <= diagonal + band.right);
  return all.visible.value_or(Term::constant(1, DType::boolean));
}

void Program::mask_the_score() {
  score = select(seen(), score, kHidden);
  band.left = band.right = Band::kUnbounded;
  visible.reset();
}

Program lower(const Problem& problem) {
  const auto numbered = [](Op leaf, int64_t first, int64_t step = 1) {
    const Term spread = step == 1 ? Term::of(leaf) : Term::of(leaf) * step;
    return first == 0 ? spread : spread + first;
  };
  const Cut& cut = problem.cut;
  Program program{numbered(Op::batch, cut.first_batch), numbered(Op::head, cut.first_head, cut.head_step),
                  numbered(Op::row, cut.first_row), Term::of(Op::key),
                  Term::of(Op::row) + Term::of(Op::offset)};
  for (const Option* option : kOptions) {
    if (option->lower != nullptr && option->is_on(problem)) option->lower(problem, program);
  }
  return program;
}

}  // namespace attn
