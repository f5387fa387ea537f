#include "diagnose/diagnose.hpp"

#include "diagnose/causes.hpp"

namespace attn {

std::optional<Diagnosis> diagnose(Device& device, const Problem& problem, const Tensors& tensors,
                                  double seconds, Inputs inputs) {
  using namespace diagnosis;
  Reading given{&device, problem, {}, ErrorModel::standard(problem)};
  given.model.replay = inputs == Inputs::replayed;
  for (const Role role : kRoles) {
    if (problem.uses(role)) given.tensors[role] = tensors[role];
  }
  given.keep_results({Role::out, Role::lse, Role::dq, Role::dk, Role::dv});

  Refit refit(std::move(given), seconds, inputs != Inputs::any);
  for (const auto family : {try_conventions, try_options, try_storage, try_tile_edges, try_band_edges,
                            try_scales, try_lost_keys, try_factors, try_finite_logits}) {
    if (refit.open()) family(refit);
  }
  if (!refit.open()) refit.settle();
  // A shortcut turns an error into a warning, and a verdict must not depend on how busy the machine is.
  refit.lift_time_limit();
  if (refit.open()) try_roundings(refit);
  refit.settle();
  if (refit.open() && !refit.answer()) try_wider_allowances(refit);
  return refit.answer();
}

}  // namespace attn
