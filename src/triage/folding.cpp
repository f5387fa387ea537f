#include "triage/folding.hpp"

#include <algorithm>

namespace attn {
namespace {

/// One side of a rule.
struct Side {
  const Failure& failure;
  Symptom symptom;
  Finding finding;
  std::vector<Trait> needs;  ///< Without `backward`, which the pass says. A paged cache counts as ragged.

  Side(const Failure& of, const Plain& plain)
      : failure(of), symptom(of.symptom()), finding(conclude(of, plain)), needs(of.needs) {
    std::erase(needs, Trait::backward);
    std::ranges::replace(needs, Trait::paged, Trait::ragged);
  }
  bool is_of_values() const { return symptom.manner == Manner::values && !failure.blamed(); }
  bool is_finite() const { return is_of_values() && !symptom.has_nan(); }
};

bool shares_culprits(const Side& found, const Side& known) {
  return std::ranges::all_of(found.failure.culprits,
                             [&](Role role) { return std::ranges::count(known.failure.culprits, role) > 0; });
}

/// The tensors that the earlier calls which a failure needs had laid out otherwise.
std::vector<Role> rearranged_since(const Failure& failure) {
  std::vector<Role> roles;
  if (failure.blamed() != Trait::earlier_call) return roles;
  std::ranges::copy_if(kRoles, std::back_inserter(roles), [&](Role role) {
    return std::ranges::any_of(failure.trial.earlier, [&](const Trial& earlier) {
      return earlier.placements[role] != failure.trial.placements[role];
    });
  });
  return roles;
}

/// Whether a known error of finite values would show in the other's case too.
bool strikes(const Side& known, const Side& found) {
  return known.is_finite() && known.finding.is_error() && known.symptom.pass <= found.symptom.pass &&
         std::ranges::includes(found.needs, known.needs);
}

using Rule = bool (*)(const Side& found, const Side& known);

constexpr Rule kRules[] = {
    // One id, or one cause, is one fault.
    [](const Side& found, const Side& known) {
      return found.finding.id() == known.finding.id() ||
             (found.symptom.cause && found.symptom.cause == known.symptom.cause &&
              look_alike(found.symptom, known.symptom) &&
              (!found.failure.blamed() || found.symptom.cause == Cause::strides_ignored));
    },
    // The same symptom under more conditions.
    [](const Side& found, const Side& known) {
      const bool same_code =
          found.finding.code == known.finding.code || (found.is_finite() && known.is_finite());
      return same_code && look_alike(found.symptom, known.symptom) && !found.failure.blamed() &&
             !known.failure.blamed() && !found.failure.stands_out &&
             !differ_in_cause(found.symptom, known.symptom) &&
             std::ranges::includes(found.needs, known.needs);
    },
    // What spoils one case with NaN spoils another with finite values, or fits another reading there.
    [](const Side& found, const Side& known) {
      const bool same_needs = found.needs == known.needs && !known.needs.empty();
      const auto both_need = [&](Trait trait) {
        return found.failure.is_needed(trait) && known.failure.is_needed(trait);
      };
      const bool same_extreme = std::ranges::any_of(
          found.needs, [&](Trait trait) { return is_extreme_value(trait) && both_need(trait); });
      const bool same_values =
          (same_extreme || both_need(Trait::logit_values) || both_need(Trait::value_values)) &&
          !differ_in_cause(found.symptom, known.symptom);
      return found.is_of_values() && known.is_of_values() && found.symptom.pass == known.symptom.pass &&
             (same_needs || (same_values && !found.failure.stands_out));
    },
    // One misfit of sizes raises in whichever operation meets it first.
    [](const Side& found, const Side& known) {
      return found.symptom.code == Code::exception && known.symptom.code == Code::exception &&
             found.symptom.pass == known.symptom.pass && found.needs == known.needs;
    },
    // Elements that are never written may pass through further arithmetic, which changes the poison's bits.
    [](const Side& found, const Side& known) {
      const std::optional<Trait> blamed = found.failure.blamed();
      return (blamed == Trait::poisoned_allocations || blamed == Trait::poisoned_outputs) &&
             known.finding.code == Code::unwritten_output && found.symptom.pass == known.symptom.pass &&
             std::ranges::includes(found.needs, known.needs);
    },
    // Running past the end of each slice is the same fault as running past the end of the last.
    [](const Side& found, const Side& known) {
      return found.failure.blamed() == Trait::unmapped_gaps && known.finding.code == Code::out_of_bounds &&
             known.finding.tensor == found.finding.tensor && known.symptom.pass == found.symptom.pass;
    },
    // A tensor whose strides are misread is misread at a stride of 0 too, and across the gaps that we unmap.
    [](const Side& found, const Side& known) {
      const std::optional<Trait> blamed = found.failure.blamed();
      const bool misreads = known.failure.blamed() == Trait::other_strides && !known.finding.loud;
      return misreads && known.symptom.pass == found.symptom.pass && shares_culprits(found, known) &&
             (blamed == Trait::unmapped_gaps || (blamed == Trait::broadcast && !found.finding.loud));
    },
    // Packed sequences have other strides than a dense batch, without any being asked for.
    [](const Side& found, const Side& known) {
      return known.symptom.cause == Cause::strides_ignored &&
             found.failure.blamed() == Trait::other_strides && found.symptom.manner == Manner::values &&
             found.symptom.pass == known.symptom.pass;
    },
    // A race can go the same way for a while, or seem to need a poison, a step or a huge case. One in the
    // forward pass spoils all that follows it. Where it is mild it looks like noise, which is all that speaks
    // for 16-bit sums.
    [](const Side& found, const Side& known) {
      if (known.symptom.code != Code::race || known.symptom.pass > found.symptom.pass) return false;
      const bool needs_only_sizes = std::ranges::all_of(
          found.needs, [](Trait trait) { return rule_of(trait).kind == TraitRule::Kind::size; });
      const std::optional<Trait> blamed = found.failure.blamed();
      const bool by_chance =
          found.failure.wanders ||
          (blamed && (blamed == Trait::earlier_steps || rule_of(*blamed).kind == TraitRule::Kind::poison));
      const bool is_unexplained =
          found.symptom.manner == Manner::values && (!found.symptom.cause || found.symptom.has_pattern());
      return (is_unexplained && (needs_only_sizes || by_chance)) ||
             found.symptom.cause == Cause::sums_in_16_bits ||
             (found.symptom.code == Code::race &&
              found.failure.observation.reruns.differing[Role::out] > 0) ||
             (found.symptom.code == Code::bad_dropout && found.symptom.detail == kUnrepeatableDropout);
    },
    // Sums in 16 bits overflow too.
    [](const Side& found, const Side& known) {
      return found.symptom.cause == Cause::sums_in_16_bits && known.symptom.has_nan() &&
             known.failure.is_needed(Trait::value_values) && found.symptom.pass == known.symptom.pass;
    },
    // A read beside a tensor meets poison, or else our guard.
    [](const Side& found, const Side& known) {
      return found.finding.code == Code::out_of_bounds && found.failure.blamed() &&
             known.failure.blamed() == Trait::poisoned_surroundings &&
             known.symptom.pass == found.symptom.pass && std::ranges::all_of(known.needs, [&](Trait trait) {
               return rule_of(trait).is_of_call() || found.failure.is_needed(trait);
             });
    },
    // A kernel that attends to slots outside its list meets their poison too.
    [](const Side& found, const Side& known) {
      return found.failure.blamed() == Trait::poisoned_slots && found.failure.trial.problem().slot_lists &&
             known.failure.trial.problem().slot_lists && strikes(known, found);
    },
    // An offset that wraps, or that misreads a stride, lands on other elements or on memory that is not
    // mapped.
    [](const Side& found, const Side& known) {
      const std::optional<Trait> blamed = found.failure.blamed();
      const bool strays =
          blamed == Trait::far_offset || (blamed && found.finding.code == Code::layout_dependent);
      return strays && known.failure.blamed() == blamed && found.symptom.pass == known.symptom.pass &&
             !known.finding.loud && shares_culprits(found, known);
    },
    // So do the strides that are kept from an earlier call.
    [](const Side& found, const Side& known) {
      const std::vector<Role> roles = rearranged_since(known.failure);
      return found.symptom.pass == known.symptom.pass && !known.finding.loud && !roles.empty() &&
             rearranged_since(found.failure) == roles;
    },
    // An option that misplaces its diagonal fits the other alignment where nothing else follows the diagonal.
    [](const Side& found, const Side& known) {
      return found.symptom.cause == Cause::other_alignment && known.symptom.cause &&
             look_alike(found.symptom, known.symptom) &&
             std::ranges::any_of(kOptions, [&](const Option* option) {
               return option->follows_diagonal && option != &kCausal &&
                      found.failure.is_needed(trait_of(*option)) &&
                      known.failure.is_needed(trait_of(*option));
             });
    },
    // A mask that is read inverted hides whole rows too.
    [](const Side& found, const Side& known) {
      return known.symptom.cause == Cause::inverted_mask && found.is_of_values() &&
             found.failure.trial.problem().bias == DType::boolean;
    },
    // A fault comes near to fitting a shortcut in the mildest cases that it strikes. Nor can the precision of
    // a result be told if that is wrong in every call.
    [](const Side& found, const Side& known) {
      const bool is_never_right = known.needs.empty() && found.symptom.tensor == known.symptom.tensor;
      return found.symptom.code == Code::low_precision &&
             (known.symptom.cause == Cause::wrong_scale ||
              (strikes(known, found) && (is_never_right || found.symptom.cause == Cause::sums_in_16_bits)));
    },
    // Beside an 8-bit cache, only the error's size speaks for products in 8 bits.
    [](const Side& found, const Side& known) {
      return found.symptom.cause == Cause::inputs_in_8_bits && found.failure.trial.problem().is_quantised() &&
             strikes(known, found);
    },
};

}  // namespace

bool folds_into(const Failure& failure, const Failure& known, const Plain& plain) {
  const Side found(failure, plain);
  const Side other(known, plain);
  // Nothing hides behind a finding that matters less.
  const auto weight = [](const Finding& finding) { return std::pair(!finding.is_error(), finding.reach); };
  if (weight(other.finding) > weight(found.finding)) return false;
  return std::ranges::any_of(kRules, [&](Rule rule) { return rule(found, other); });
}

}  // namespace attn
