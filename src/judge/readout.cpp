#include "judge/readout.hpp"

#include "reference/mask.hpp"

namespace attn {
namespace {

using reference::Band;

Band band_of(const Problem& problem, const Sequence& s) {
  const auto reach = [](int64_t window) {
    return window < 0 ? Band::kUnbounded : std::min(window, Band::kUnbounded);
  };
  return {s.q_len, s.kv_len, problem.align == Align::bottom_right ? s.kv_len - s.q_len : 0,
          reach(problem.window_left), problem.causal ? 0 : reach(problem.window_right)};
}

void mark_visible(Device& device, const Problem& problem, const TensorView& bias, Weights& weights) {
  const Tensor mask = problem.bias == DType::boolean ? device.to_host(bias) : Tensor{};
  for (int64_t batch = 0; batch < problem.batch; ++batch) {
    const Band band = band_of(problem, problem.sequence(batch));
    for (int64_t head = 0; head < problem.heads; ++head) {
      for (int64_t row = 0; row < band.q_len; ++row) {
        const reference::Range keys = band.keys_of({row, row + 1});
        for (int64_t key = keys.begin; key < keys.end; ++key) {
          const Dims index{batch, head, row, key};
          weights.visible[weights.at(index)] =
              !mask.view || (mask.view.at(index) != 0) == problem.seen_mark() ? 1 : 0;
        }
      }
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
  if (problem.paged() || problem.dtype == DType::e4m3)
    return "a mask cannot be read out of paged or fp8 attention";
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
  mark_visible(device, problem, staged[Role::bias], weights);

  // Whatever else shapes the weights could make one too small to show.
  std::vector<Role> zeroed{Role::q, Role::alibi_slopes, Role::sinks};
  if (problem.bias != DType::boolean) zeroed.push_back(Role::bias);
  std::vector<Role> overwritten = zeroed;
  overwritten.push_back(Role::v);
  const Snapshot inputs(device, staged, overwritten);
  for (const Role role : zeroed) {
    if (staged[role]) device.fill_elements(staged[role].without_broadcast(), 0);
  }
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
