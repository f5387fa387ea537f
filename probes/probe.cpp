#include "probes/probe.hpp"

#include <algorithm>

namespace attn {

std::vector<Trial> Variations::shuffled(Random& random, size_t fixed) && {
  const auto last = std::ssize(trials_) - 1;
  for (auto i = static_cast<int64_t>(fixed); i < last; ++i)
    std::swap(trials_[i], trials_[random.between(i, last)]);
  return std::move(trials_);
}

std::vector<Role> placed_roles(const Problem& problem, const Abilities& abilities) {
  std::vector<Role> roles;
  for (const Role role : kStrided) {
    if (has_own_memory(problem, role) && (is_input(role) || !abilities.has(ATTN_OWN_OUTPUTS)))
      roles.push_back(role);
  }
  return roles;
}

Trial generated_like(const Trial& trial) {
  return {.subject = {trial.problem(), trial.subject.recipe},
          .probe = trial.probe,
          .natural_order = trial.natural_order,
          .mask_reading = trial.mask_reading};
}

Trial cut_down(Trial trial, int64_t rows, const Abilities& abilities) {
  Problem& p = trial.problem();
  p.heads = std::min<int64_t>(p.kv_heads, 2) * p.group_size();
  p.kv_heads = std::min<int64_t>(p.kv_heads, 2);
  if (p.ragged()) return trial;
  p.batch = std::min<int64_t>(p.batch, 2);
  const int64_t tile = length_from(128, abilities);
  for (int64_t* length : {&p.q_len, &p.kv_len}) {
    if (*length > rows) *length = std::max<int64_t>(rows / tile - 1, 0) * tile + (*length - 1) % tile + 1;
  }
  return trial;
}

void narrow_heads(Problem& problem, const Scope& scope) {
  if (problem.latent == 0) problem.head_dim = problem.v_dim = scope.least_head_dim;
}

void add_in_fp32(std::vector<Trial>& trials, Trial trial, const Abilities& abilities) {
  Problem& p = trial.problem();
  if (!abilities.takes(DType::f32) || size_of(p.dtype) != 2 || p.bias || !p.kv_dtype.empty()) return;
  p.dtype = DType::f32;
  trials.push_back(std::move(trial));
}

int64_t length_from(int64_t least, const Abilities& abilities) {
  return round_up(least, std::max<int64_t>(abilities.length_multiple, 1));
}

}  // namespace attn
