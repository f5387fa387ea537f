#include <algorithm>

#include "probes/registry.hpp"

namespace attn {
namespace {

constexpr int64_t kEdits = 40;
constexpr double kWorkOfSteps = 1e8;

/// Small enough for dozens of judged calls, with enough keys for an edit of Q or K to show.
Trial for_many_calls(Trial trial, const Abilities& abilities) {
  Problem& p = trial.problem();
  const int64_t length = length_from(64, abilities);
  p.kv_heads = p.group_size() > 1 ? 1 : p.kv_heads;
  p.heads = std::min<int64_t>(p.heads, 2);
  if (!p.ragged()) {
    p.q_len = p.q_len == p.kv_len ? length : std::min(p.q_len, length);
    p.kv_len = length;
    return trial;
  }
  std::vector<SequenceChoice> sequences;
  for (int64_t i = 0; i < p.batch && sequences.size() < 2; ++i) {
    if (const Sequence s = p.sequence(i); s.q_len * s.kv_len > 0)
      sequences.push_back({i, std::min(s.q_len, length), std::min(s.kv_len, length)});
  }
  if (!sequences.empty()) p = with_sequences(p, sequences);
  return trial;
}

void add_steps(std::vector<Trial>& trials, Trial trial) {
  trial.stepwise = true;
  trial.subject.recipe.family = Family::normal;
  const double affordable = kWorkOfSteps / std::max(work_of(trial.problem()), 1.0);
  trial.subject.edits = static_cast<int64_t>(std::clamp<double>(affordable, 3, kEdits));
  for (const bool same_objects : {true, false}) {
    trial.same_objects = same_objects;
    if (std::ranges::count(trials, trial) == 0) trials.push_back(trial);
  }
}

/// A path for inference is apt to forget an option, so all are on that go with each other.
Trial with_options(Trial trial, const Abilities& abilities) {
  Problem& p = trial.problem();
  for (const Option* option : kOptions) {
    const bool is_wanted =
        option->mixes && option->goes_with(p) && !(option == &kCausal && (p.bias || p.mask_mod));
    if (is_wanted && abilities.has(option->feature) && !option->is_on(p)) option->usual(p);
  }
  return trial;
}

std::vector<Trial> derive(const Trial& base, const Scope& scope, Random& random) {
  const Abilities& abilities = scope.abilities;
  Trial forward = scope.keeps_shape ? generated_like(base) : cut_down(generated_like(base), 256, abilities);
  Problem& problem = forward.problem();
  forward.mask_reading = MaskReading::never;
  problem.backward = false;
  Trial both = forward;
  both.problem().backward = abilities.backward && problem.can_have_gradients();

  std::vector<Trial> trials;
  const auto add_modes = [&](Trial trial) {
    for (const GradMode mode : {GradMode::no_grad, GradMode::inference}) {
      trial.grad_mode = mode;
      if (std::ranges::count(trials, trial) == 0) trials.push_back(trial);
    }
  };
  if (both.problem().backward) trials.emplace_back(both).interleaved = true;
  if (!scope.keeps_shape) add_steps(trials, for_many_calls(forward, abilities));
  add_modes(with_options(forward, abilities));
  if (both.problem().backward) {
    using Roles = std::vector<Role>;
    trials.emplace_back(both).frozen = {Role::q};
    trials.emplace_back(both).frozen = {Role::k, Role::v};
    trials.emplace_back(both).frozen =
        random.pick<Roles>({{Role::k}, {Role::v}, {Role::q, Role::k}, {Role::q, Role::v}});
  }
  // All that the tensors hold is new, for the backward pass too.
  Trial& refilled = trials.emplace_back(both);
  refilled.same_objects = true;
  refilled.earlier.emplace_back(both).subject.recipe.seed = random.next();
  // For when the kernel or the user's pins rule out the options or the shape above.
  add_modes(forward);
  add_steps(trials, forward);
  return trials;
}

}  // namespace

Probe calls_probe() {
  return {
      .name = "calls",
      .question = "is it right when called as models do: in layers, without gradients, on reused tensors?",
      .derive = derive,
      .trials = 9,
      .avoids = ATTN_DROPOUT};
}

}  // namespace attn
