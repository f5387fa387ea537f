#include "judge/readout.hpp"

#include <algorithm>

#include "attention/host_program.hpp"
#include "core/thresholds.hpp"

namespace attn {
namespace {

/// From the inputs as the read-out sets them.
void mark_visible(Device& device, const Problem& problem, const Tensors& staged, Weights& weights) {
  const Program program = lower(problem);
  std::vector<Tensor> copies;
  Tensors inputs;
  for (const Term& term : nodes_of(program.score)) {
    const auto role = static_cast<Role>(term->value);
    if (term->op == Op::input)
      inputs[role] = copies.emplace_back(device.to_host(staged[role].without_broadcast())).view;
  }
  const RowLogits logits(problem, program, inputs);
  for (int64_t batch = 0; batch < problem.batch; ++batch) {
    const Sequence s = problem.sequence(batch);
    std::vector<double> scores(s.kv_len);
    for (int64_t i = 0; i < problem.heads * s.q_len && s.kv_len > 0; ++i) {
      std::ranges::fill(scores, 0);
      logits.apply(batch, i / s.q_len, i % s.q_len, scores);
      const double faint = std::ranges::max(scores) + std::log(2 * threshold::kSeenWeight);
      std::ranges::transform(
          scores, &weights.visible[weights.at({batch, i / s.q_len, i % s.q_len, 0})], [&](double score) {
            return score == kHidden ? Sight::hidden : (score < faint ? Sight::faint : Sight::seen);
          });
    }
  }
}

/// Column c of `out` holds the weights of row `first_marked` + c of V.
bool collect(const Problem& problem, const TensorView& out, int64_t first_marked, Weights& weights) {
  for (int64_t batch = 0; batch < problem.batch; ++batch) {
    const Sequence s = problem.sequence(batch);
    for (int64_t head = 0; head < problem.heads; ++head) {
      for (int64_t row = 0; row < s.q_len; ++row) {
        for (int64_t column = 0; column < problem.v_dim; ++column) {
          const double weight = out.at({s.q_batch, head, s.q_begin + row, column});
          const int64_t key = first_marked + column - s.kv_begin;
          if (!std::isfinite(weight) || weight < 0) return false;
          if (key >= 0 && key < s.kv_len) {
            weights.values[weights.at({batch, head, row, key})] = static_cast<float>(weight);
          } else if (weight != 0) {
            weights.foreign.push_back({batch, head, row, first_marked + column});
          }
        }
      }
    }
  }
  return true;
}

}  // namespace

std::optional<std::string> obstacle_to_reading(const Trial& trial, const Tensors& staged) {
  const Problem& problem = trial.problem();
  if (!problem.can_show_weights())
    return "a mask cannot be read out of paged, latent, quantised or merged attention";
  if (count_of(problem.shape_of(Role::dropout_keep)) > 1 << 26)
    return "a mask of over 2^26 elements is not read out";
  const TensorView& v = staged[Role::v];
  if (v.without_broadcast().size != v.size || v.data == staged[Role::q].data) {
    return "a mask cannot be read out while V shares its elements";
  }
  return std::nullopt;
}

std::optional<Weights> read_weights(Device& device, Caller& caller, const Trial& trial, const Tensors& staged,
                                    int64_t most_calls) {
  const Problem& problem = trial.problem();
  Weights weights{problem.shape_of(Role::dropout_keep)};
  weights.values.resize(count_of(weights.size));
  weights.visible.resize(weights.values.size());

  // Whatever else shapes the weights could make one too small to show.
  std::vector<Role> zeroed{Role::q, Role::alibi_slopes};
  for (const Role role : kValueInputs) {
    if (rule_of(role).is_logit && problem.dtype_of(role) != DType::boolean) zeroed.push_back(role);
  }
  std::vector<Role> overwritten = zeroed;
  overwritten.push_back(Role::v);
  const Snapshot inputs(device, staged, overwritten);
  for (const Role role : zeroed) {
    if (staged[role]) device.fill_elements(staged[role].without_broadcast(), 0);
  }
  mark_visible(device, problem, staged, weights);
  bool complete = true;
  const int64_t calls = std::min(ceil_div(staged[Role::v].size[kRow], problem.v_dim), most_calls);
  for (int64_t call = 0; call < calls && complete; ++call) {
    device.generate(staged[Role::v],
                    {.kind = Distribution::Kind::marks, .first_marked_row = call * problem.v_dim});
    complete = caller.call(trial, {.forward_only = true, .inspect = false}).passed() &&
               collect(problem, device.to_host(staged[Role::out]).view, call * problem.v_dim, weights);
  }
  inputs.restore();
  return complete ? std::optional(std::move(weights)) : std::nullopt;
}

}  // namespace attn
