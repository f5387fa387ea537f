#include "stage/arguments.hpp"

#include <algorithm>
#include <cmath>

#include "attention/host_program.hpp"

namespace attn {
namespace {

static_assert(static_cast<int>(GradMode::no_grad) == ATTN_NO_GRAD &&
              static_cast<int>(GradMode::inference) == ATTN_INFERENCE);

template <class T>
void put(AttnCall& call, ptrdiff_t offset, T value) {
  *reinterpret_cast<T*>(reinterpret_cast<std::byte*>(&call) + offset) = value;
}

}  // namespace

struct CallArguments::PassedFunction {
  explicit PassedFunction(const Function& given)
      : function(given), routine(compiler.compile(given.term.value())) {}

  static void evaluate_row(const AttnFunction* passed, int64_t batch, int64_t head, int64_t row,
                           int64_t first_key, int64_t count, double* values, double* slopes) {
    const auto& self = *static_cast<const PassedFunction*>(passed->self);
    std::vector<Pair> pairs(count);
    std::vector<arithmetic::Estimate> estimates(count);
    for (int64_t i = 0; i < count; ++i) {
      pairs[i] = {static_cast<int>(head), static_cast<int>(row), static_cast<int>(first_key + i)};
      if (self.routine.reads(Op::score)) estimates[i] = {values[i], 0, 1};
    }
    evaluate(self.routine, {self.compiler.tables().data(), nullptr, batch, 0}, pairs, estimates);
    for (int64_t i = 0; i < count; ++i) {
      values[i] = estimates[i].value;
      if (slopes != nullptr) slopes[i] = estimates[i].slope;
    }
  }

  Function function;
  Compiler compiler;
  Routine routine;
  AttnFunction table{sizeof table, this, function.id(), evaluate_row};
};

const Function& CallArguments::function_of(const AttnFunction& passed) {
  return static_cast<const PassedFunction*>(passed.self)->function;
}

void CallArguments::pass_member(const Member& member, const Problem& problem, AttnCall& call) {
  const auto pass = [&]<class T>(T Problem::* field) {
    const T& value = problem.*field;
    if constexpr (std::is_same_v<T, Function>) {
      if (!value) return;
      std::shared_ptr<PassedFunction>& passed = functions_[member.in_call];
      if (!passed || passed->function != value) passed = std::make_shared<PassedFunction>(value);
      put<const AttnFunction*>(call, member.in_call, &passed->table);
    } else if constexpr (std::is_same_v<T, std::optional<int64_t>>) {
      if (value) put<const int64_t*>(call, member.in_call, &(integers_[member.in_call] = *value));
    } else if constexpr (std::is_same_v<T, std::string>) {
      if (!value.empty()) put(call, member.in_call, value.c_str());
    } else if constexpr (requires { value.has_value(); }) {
      if (value) put(call, member.in_call, *value);
    } else if constexpr (std::is_scalar_v<T>) {
      using Passed = std::conditional_t<sizeof(T) == 8, T, int32_t>;
      put(call, member.in_call, static_cast<Passed>(value));
    }
  };
  if (member.in_call >= 0) std::visit(pass, member.field);
}

AttnCall CallArguments::describe(const Trial& trial, const Tensors& tensors, const Abilities& abilities) {
  const Problem& p = trial.problem();
  AttnCall call{.struct_size = sizeof(AttnCall),
                .batch = p.batch,
                .heads = p.heads,
                .kv_heads = p.kv_heads,
                .q_len = p.q_len,
                .kv_len = p.kv_len,
                .head_dim = p.head_dim,
                .v_dim = p.v_dim,
                .scale = 1 / std::sqrt(static_cast<double>(p.head_dim)),
                .dropout_seed = p.dropout_seed,
                .dropout_offset = p.dropout_offset,
                .backward_follows = p.backward && abilities.backward ? 1 : 0,
                .grad_mode = static_cast<int32_t>(trial.grad_mode)};
  for (size_t output = 0; output < kOutputs.size(); ++output)
    call.frozen |= is_unwanted(trial, kOutputs.at(output)) ? 1U << output : 0;
  const Problem off;
  for (const Option* option : kOptions) {
    const bool is_told = option->feature == 0 || abilities.has(option->feature);
    for (const Member& member : option->members) pass_member(member, is_told ? p : off, call);
  }
  call.latent = p.latent;  // V is such a view also for a kernel that takes it apart.
  for (const Role role : kRoles) {
    const TensorView& view = tensors[role];
    if (!view || rule_of(role).in_call < 0) continue;
    put<const AttnTensor*>(call, rule_of(role).in_call, &(tensors_[role] = passed_as(view)));
  }
  return call;
}

AttnTensor passed_as(const TensorView& view) {
  AttnTensor tensor{sizeof(AttnTensor), view.data, static_cast<int32_t>(view.dtype)};
  std::ranges::copy(view.size, tensor.size);
  std::ranges::copy(view.stride, tensor.stride);
  return tensor;
}

bool is_unwanted(const Trial& trial, Role role) {
  return std::ranges::any_of(trial.frozen, [&](Role input) { return role == gradient_role(input); });
}

}  // namespace attn
