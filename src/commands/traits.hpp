#pragma once

#include "core/finding.hpp"
#include "plugin/abilities.hpp"

namespace attn {

/// Something that sets a trial apart from a plain one. A failure is named by the traits that it needs.
struct Trait {
  enum class Kind {
    problem,  ///< Of the mathematics or the values.
    call,     ///< Of how the kernel is called. It should make no difference to the results.
    tensor,   ///< The same, for each tensor on its own.
    poison,   ///< What an area of memory is filled with.
  };
  Kind kind;
  const char* name;
  bool (*has)(const Trial&, Role);  ///< Only `tensor` traits look at the role.
  void (*drop)(Trial&, Role);

  // For all but `problem`: what a failure is called that needs this trait.
  Code code = Code::mismatch;
  const char* key = "";
  const char* headline = "";  ///< {} stands for the tensor. After "and then" comes what the kernel does.

  const char* implies = "";  ///< A more general trait, which goes without saying beside this one.

  /// The tensors that have it. A trait of the whole trial gives Q or nothing.
  std::vector<Role> holders(const Trial& trial) const;
  bool in(const Trial& trial) const { return !holders(trial).empty(); }
  Trial without(Trial trial) const;
  /// With the values that this trial has: "all logits near -120".
  std::string describe(const Trial& trial) const;
};

/// When a failure needs several, the first names it.
const std::vector<Trait>& all_traits();
/// Some tensor spans 2^31 bytes without any far stride.
const Trait& large_trait();

bool has_all(const Trial& trial, const std::vector<const Trait*>& traits);
/// Without any trait of the kind `tensor`.
Trial with_plain_tensors(Trial trial);

}  // namespace attn
