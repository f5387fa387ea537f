#include "diagnose/diagnose.hpp"

#include <algorithm>

#include "diagnose/causes.hpp"
#include "diagnose/excuse.hpp"

namespace attn {
namespace {

using namespace diagnosis;

/// Some seconds' worth of Reading::work, on a few cores and on a data-centre GPU.
constexpr double kCpuWork = 2e10;
constexpr double kGpuWork = 5e13;
constexpr double kUnlimited = std::numeric_limits<double>::infinity();

Reading reading_of(Device& device, const Problem& problem, const Tensors& tensors, Inputs inputs) {
  Reading given{&device, problem, {}, ErrorModel::standard(problem)};
  given.model.replay = inputs == Inputs::replayed;
  // Sums over many rows cannot be cut to a few.
  for (const Option* option : kOptions) {
    if (option->tensor && is_parameter_gradient(*option->tensor)) option->turn_off(given.problem);
  }
  for (const Role role : kRoles) {
    if (given.problem.uses(role)) given.tensors[role] = tensors[role];
  }
  given.keep_results({Role::out, Role::lse, Role::dq, Role::dk, Role::dv});
  return given;
}

/// A shortcut that fits only in one pass, or only together with those that are known.
std::optional<Diagnosis> further_shortcut(Reading given, std::vector<Cause> known, Inputs inputs) {
  if (size_of(given.problem.dtype) != 2) return std::nullopt;
  if (!given.problem.backward && known.empty()) return std::nullopt;
  std::vector<Cause> with_scaling = known;
  with_scaling.push_back(Cause::scaled_in_16_bits);
  const Excuse scaled = excuse(given, with_scaling, inputs);
  if (scaled.left.empty()) return scaled.evident ? std::optional(scaled.evident->cause) : std::nullopt;
  if (given.problem.ragged() || (known.empty() && !scaled.evident)) return std::nullopt;

  for (const Role role : kOutputs) {
    if (std::ranges::count(scaled.left, role) == 0) given.tensors[role] = {};
  }
  given.keep_results({Role::out, Role::lse, Role::dq, Role::dk, Role::dv});
  allow_for(given, known, inputs);
  if (scaled.evident) scaled.evident->apply(given);
  Refit refit(std::move(given), kUnlimited, inputs);
  if (refit.open()) try_wider_allowances(refit);
  return refit.answer();
}

}  // namespace

std::optional<Diagnosis> diagnose(Device& device, const Problem& problem, const Tensors& tensors,
                                  const DiagnoseOptions& options) {
  const Reading given = reading_of(device, problem, tensors, options.inputs);
  Refit refit(given, options.effort * (device.id().is_cuda() ? kGpuWork : kCpuWork), options.inputs);
  const auto try_each = [&](std::initializer_list<void (*)(Refit&)> families) {
    for (const auto family : families) {
      if (refit.open()) family(refit);
    }
  };
  try_each({try_conventions, try_options, try_codes, try_lists, try_storage, try_tile_edges, try_band_edges});
  // Some fitted scale would suit a rounding too, so the roundings come first.
  const bool had_work_left = refit.open();
  try_each(
      {try_rounded_operands, try_score_factor, try_scales, try_lost_keys, try_factors, try_finite_logits});
  const bool has_work_left = refit.open();
  if (!has_work_left) refit.settle();
  // A shortcut turns an error into a warning, so it is tried at any size.
  refit.lift_work_limit();
  if (!had_work_left) try_each({try_rounded_operands});
  try_each({try_truncation});
  refit.settle();
  if (!refit.answer() && has_work_left) try_each({try_narrow_operands, try_narrow_products});
  if (!refit.answer()) try_each({try_wider_allowances});

  // Passes that round differently scale each row's gradients, all alike where the logits are alike.
  std::optional<Diagnosis> answer = refit.answer() ? refit.answer() : find_pattern(refit);
  if (answer ? !is_factor(answer->cause) : !refit.open() || refit.may_be_rounding()) return answer;
  const std::optional<Diagnosis> shortcut = further_shortcut(given, options.shortcuts, options.inputs);
  return shortcut ? shortcut : answer;
}

std::vector<Role> unexcused_results(Device& device, const Problem& problem, const Tensors& tensors,
                                    std::span<const Cause> shortcuts, Inputs inputs) {
  return excuse(reading_of(device, problem, tensors, inputs), shortcuts, inputs).left;
}

}  // namespace attn
