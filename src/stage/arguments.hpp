#pragma once

#include "trial/abilities.hpp"

namespace attn {

/// Holds what an AttnCall points to.
class CallArguments {
 public:
  /// The problem, the way of calling and the tensors, as far as the kernel is told of them. The device, the
  /// host and the buffers are left to the caller. Valid until the next time, while the trial lives.
  AttnCall describe(const Trial& trial, const Tensors& tensors, const Abilities& abilities);
  AttnTensor& operator[](Role role) { return tensors_[role]; }

  /// Of one that a call points to.
  static const Function& function_of(const AttnFunction& passed);

 private:
  struct PassedFunction;
  void pass_member(const Member& member, const Problem& problem, AttnCall& call);

  // By their place in the call.
  std::map<ptrdiff_t, std::shared_ptr<PassedFunction>> functions_;
  std::map<ptrdiff_t, int64_t> integers_;
  PerRole<AttnTensor> tensors_;
};

AttnTensor passed_as(const TensorView& view);
/// Whether the role is the gradient of one of the trial's frozen inputs.
bool is_unwanted(const Trial& trial, Role role);

}  // namespace attn
