// Takes each input as a function's JSON, and does with it all that a replay does.

#include <nlohmann/json.hpp>

#include "attention/bounds.hpp"
#include "attention/host_program.hpp"
#include "attention/json.hpp"
#include "core/error.hpp"

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  using namespace attn;
  try {
    const Function function = function_from_text({data, size});
    if (nlohmann::json(function).get<Function>() != function) std::abort();
    Problem problem{.batch = 2, .heads = 2, .q_len = 9, .kv_len = 20};
    const bool is_mask = function.term.value()->dtype == DType::boolean;
    (is_mask ? problem.mask_mod : problem.score_mod) = function;
    validate(problem);
    const Program program = lower(problem);
    const CompiledProgram code(program);
    const Surroundings around{code.compiler.tables().data(), nullptr, 1, 11};
    const RowLogits logits(problem, program, {});
    std::vector<double> scores(problem.kv_len, 0.5);
    logits.apply(1, 1, 8, scores);
    const Seen seen = seen_in(code.visible, around, {{0, 2}, {4, 9}, {0, 20}});
    for (const double score : scores) {
      if (is_mask && seen == (score == kHidden ? Seen::all : Seen::none)) std::abort();
    }
  } catch (const InputError&) {    // NOLINT(bugprone-empty-catch): a refusal is the right answer.
  } catch (const Inconclusive&) {  // NOLINT(bugprone-empty-catch)
  }
  return 0;
}
