#include "screen/screen.hpp"

#include <algorithm>
#include <stdexcept>

#include "attention/computes.hpp"
#include "attention/slots.hpp"
#include "screen/job.hpp"

namespace attn {

bool can_screen(const Device& device, const Problem& problem) {
  // So many rows lose under 4% of a sum of sizes to truncation.
  constexpr int64_t kMostRows = 1 << 20;
  if (!device.id().is_cuda() || size_of(problem.dtype) > 2 || !(problem.softmax_scale() > 0) ||
      std::max(problem.head_dim, problem.v_dim) > screening::kWidest ||
      std::max(problem.q_len * problem.group_size(), problem.kv_len) > kMostRows)
    return false;
  if (computes_of(problem) != Computes{} || problem.has_joint_gradient()) return false;
  // The gradients of rows that belong to no sequence must be 0, and no sweep comes by them.
  if (problem.backward &&
      !(unused_blocks(problem, Role::q).empty() && unused_blocks(problem, Role::k).empty()))
    return false;
  const Program program = lower(problem);
  return reference::is_plain(problem, CompiledProgram(program)) && !program.sink;
}

bool is_worth_screening(const Problem& problem) {
  constexpr double kLeastPairs = 1 << 23;
  double pairs = 0;
  double keys = 0;
  for (const Sequence& s : problem.sequences()) {
    pairs += static_cast<double>(problem.heads * s.q_len * s.kv_len);
    keys += static_cast<double>(problem.kv_heads * s.kv_len);
  }
  // With few queries for each key, copying the keys into tiles costs more than the reference.
  return pairs >= kLeastPairs && pairs >= screening::kTile * keys;
}

Screening screen([[maybe_unused]] Device& device, const Problem& problem, const Tensors& tensors,
                 const ErrorModel& model, [[maybe_unused]] TensorCores cores) {
  const Program program = lower(problem);
  const CompiledProgram code(program);
  const std::vector<Sequence> sequences = problem.sequences();
  [[maybe_unused]] const reference::Call call =
      reference::describe_call(problem, sequences, tensors, model, program, code);
#ifdef ATTN_HAS_CUDA
  if (device.id().is_cuda()) return screening::screen_on_cuda(device, call, tensors, cores);
#endif
  throw std::invalid_argument("the screen needs a GPU");
}

}  // namespace attn
