#pragma once

#include <span>

#include "trial/abilities.hpp"
#include "trial/finding.hpp"
#include "trial/trigger.hpp"

namespace attn {

/// What a plain trial of this kernel has, where it must have something.
struct Plain {
  DType dtype = DType::bf16;
  int64_t head_dim = 64;
  bool same_length = false;
  bool compiles = false;  ///< Each other shape takes it seconds.
};

/// How to tell a trait, and how to take it out of a trial.
struct TraitRule {
  enum class Kind {
    problem,  ///< Of the mathematics, the values or autograd's state.
    size,     ///< Likewise, but shrinking may change it without a word.
    call,     ///< Of how the kernel is called. It should make no difference to the results.
    tensor,   ///< The same, for each tensor on its own.
    poison,   ///< What an area of memory is filled with.
  };
  Trait trait;
  std::string_view name;  ///< Reports store it, so it never changes.
  Kind kind;
  Reach reach;
  std::function<bool(const Trial&, Role, const Plain&)> has;  ///< Only `tensor` traits look at the role.
  std::function<void(Trial&, Role, const Plain&)> drop;
  // For a trait of the call: what a failure that needs it is called. Traits with one fault name give one
  // finding.
  Code code = Code::mismatch;
  std::string_view fault = {};

  bool is_of_call() const { return kind > Kind::size; }
};

/// In the order of the enumeration.
std::span<const TraitRule> trait_rules();
const TraitRule& rule_of(Trait trait);

/// The tensors that have it. A trait of the whole trial gives Q or nothing.
std::vector<Role> holders_of(Trait trait, const Trial& trial, const Plain& plain);
bool has_trait(const Trial& trial, Trait trait, const Plain& plain);
bool has_all(const Trial& trial, std::span<const Trait> traits, const Plain& plain);
/// A trait that cannot be taken out at a small cost stays.
Trial without(Trial trial, Trait trait, const Plain& plain);

/// Who would make a call that has the trait as this trial has it.
Reach reach_of(Trait trait, const Trial& trial, const Plain& plain);
/// Whether it is the values, and not the shapes, that no known model has.
bool is_extreme_value(Trait trait);

}  // namespace attn
