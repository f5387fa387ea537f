#include <algorithm>

#include "probes/probe.hpp"
#include "triage/resize.hpp"
#include "triage/steps.hpp"

namespace attn {
namespace {

using Kind = TraitRule::Kind;

class Isolator {
 public:
  Isolator(Lab& lab, Failure& failure) : lab_(lab), failure_(failure), plain_(lab.plain()) {}

  void run() {
    if (has(Trait::large_tensor)) study_large();
    if (failure_.settled) return;
    if (lab_.simplifies()) {
      look_behind_freed_pages();
      drop_all_options();
    }
    const bool poison_matters = needs_poison();
    // Large sizes go first, since each later trial costs less without them.
    for (const TraitRule& rule : trait_rules()) {
      if (rule.kind == Kind::size && rule.trait <= Trait::many_heads) try_without(rule);
    }
    for (const TraitRule& rule : trait_rules()) {
      // A far offset leaves gaps of its own.
      const bool implied = rule.trait == Trait::unmapped_gaps && failure_.is_needed(Trait::far_offset);
      // Each shape costs a compilation, and the call says what the fault is.
      const bool is_dear =
          plain_.compiles && rule.trait >= Trait::more_queries &&
          std::ranges::any_of(failure_.needs, [](Trait trait) { return rule_of(trait).is_of_call(); });
      if (!implied && !is_dear && (rule.kind != Kind::poison || poison_matters)) try_without(rule);
    }
    // What one case needed, the simpler one may not.
    for (const Trait trait : std::vector(failure_.needs)) {
      if (!rule_of(trait).is_of_call() && needed_in_[static_cast<size_t>(trait)] != failure_.trial) {
        std::erase(failure_.needs, trait);
        try_without(rule_of(trait));
      }
    }
    if (turns_out_as_mixed_strides()) return Isolator(lab_, failure_).run();
    // Behind a whole tile of columns, a tail shows where it begins.
    const int64_t size = failure_.trial.problem().head_dim;
    if (failure_.is_needed(Trait::head_size) && size < plain_.head_dim &&
        failure_.symptom().cause == Cause::zeroed_columns)
      lab_.attempt(failure_, resized(failure_.trial, Dimension::head_dim, size + plain_.head_dim));
    std::erase_if(failure_.needs, [&](Trait trait) { return !has(trait); });
    std::erase_if(failure_.irrelevant, [&](Trait trait) { return has(trait); });
    std::ranges::sort(failure_.needs);
    if (const auto blamed = failure_.blamed(); blamed && rule_of(*blamed).kind == Kind::tensor)
      failure_.culprits = holders_of(*blamed, failure_.trial, plain_);
    failure_.nan_only = leaks_only_nan();
  }

 private:
  bool has(Trait trait) const { return has_trait(failure_.trial, trait, plain_); }

  void try_without(const TraitRule& rule) {
    const Trial changed = without(failure_.trial, rule.trait, plain_);
    if (rule.trait == Trait::large_tensor || changed == failure_.trial || failure_.is_needed(rule.trait))
      return;
    // New sequences would lose what else a ragged failure needs, such as an empty one or its pages.
    if (failure_.trial.problem().ragged() &&
        (rule.trait == Trait::partial_keys || rule.trait == Trait::partial_queries) &&
        !has_all(changed, failure_.needs, plain_))
      return;
    if (!rule.is_of_call() && !lab_.simplifies()) return look_without(rule, changed);
    // A fault that ordinary values show too is better shown with them, however it then looks.
    const bool of_values = rule.reach != Reach::ordinary && rule.kind == Kind::problem;
    const Likeness likeness = rule.is_of_call() || of_values ? Likeness::loose : Likeness::strict;
    const Attempt result = lab_.attempt_closely(failure_, changed, likeness);
    if (result == Attempt::holds) note_irrelevant(rule);
    // Without its history the call may meet another fault, but this one is gone.
    if (result == Attempt::holds || (result == Attempt::unclear && rule.code != Code::history_dependent))
      return;
    if (rule.trait == Trait::earlier_call) {
      halve_history();
      straighten_history();
    }
    failure_.needs.push_back(rule.trait);
    needed_in_[static_cast<size_t>(rule.trait)] = failure_.trial;
    if (rule.kind == Kind::tensor) narrow(rule);
  }

  /// A case that the user gave stays as it is. What decides the code or the severity is still found out.
  void look_without(const TraitRule& rule, const Trial& changed) {
    const bool is_ours = !failure_.trial.subject.source && failure_.trial.probe != kReferenceProbe;
    if (rule.trait != trait_of(kDropout) && !(is_ours && rule.reach != Reach::ordinary)) return;
    Failure scratch = failure_;
    if (lab_.attempt(scratch, changed, Likeness::loose) == Attempt::gone)
      failure_.needs.push_back(rule.trait);
    needed_in_[static_cast<size_t>(rule.trait)] = failure_.trial;
  }

  void note_irrelevant(const TraitRule& rule) {
    const bool is_option = rule.kind == Kind::problem && rule.reach == Reach::ordinary;
    if (is_option && std::ranges::count(failure_.irrelevant, rule.trait) == 0)
      failure_.irrelevant.push_back(rule.trait);
  }

  void halve_history() {
    for (bool progress = true; progress && failure_.trial.earlier.size() > 1;) {
      const std::vector<Trial> all = failure_.trial.earlier;
      const auto middle = all.begin() + std::ssize(all) / 2;
      progress =
          std::ranges::any_of(std::array{std::vector(all.begin(), middle), std::vector(middle, all.end())},
                              [&](const std::vector<Trial>& half) {
                                Trial changed = failure_.trial;
                                changed.earlier = half;
                                return lab_.attempt(failure_, changed, Likeness::loose) == Attempt::holds;
                              });
    }
  }

  void straighten_history() {
    Trial changed = failure_.trial;
    for (Trial& earlier : changed.earlier) earlier.placements = {};
    if (changed != failure_.trial) lab_.attempt(failure_, changed, Likeness::loose);
  }

  /// Finds the one tensor that a trait matters in, if there is one.
  void narrow(const TraitRule& rule) {
    const std::vector<Role> holders = holders_of(rule.trait, failure_.trial, plain_);
    for (const Role suspect : holders.size() > 1 ? holders : std::vector<Role>{}) {
      Trial alone = failure_.trial;
      for (const Role other : holders) {
        if (other != suspect) rule.drop(alone, other, plain_);
      }
      if (lab_.attempt(failure_, alone, Likeness::loose) == Attempt::holds) return;
    }
  }

  /// A kernel that takes one tensor's strides for another's faults only while just one of them has gaps. Its
  /// failure becomes the same call with small gaps, which shows that without a fault.
  bool turns_out_as_mixed_strides() {
    constexpr int64_t kSmallGap = 64;
    const std::vector<Role> holders = holders_of(Trait::unmapped_gaps, failure_.trial, plain_);
    if (!failure_.is_needed(Trait::unmapped_gaps) || holders.size() != 1) return false;
    Trial alike = failure_.trial;
    for (const Role role : placed_roles(alike.problem(), lab_.runner().abilities())) {
      if (role != Role::bias && has_key_rows(role) == has_key_rows(holders[0]))
        alike.placements[role] = alike.placements[holders[0]];
    }
    if (!lab_.examine_changed(alike).passed()) return false;
    Trial near = failure_.trial;
    near.placements[holders[0]] = {.pad = kSmallGap};
    const Observation observation = lab_.examine_changed(near);
    if (observation.failed()) failure_ = {.trial = near, .observation = observation};
    return observation.failed();
  }

  /// A large case that passes when cut down has overflowed its grid or an index. Short sequences may show the
  /// first in a small case, and far strides the second.
  void study_large() {
    const Trial large = failure_.trial;
    Trial small = without(large, Trait::large_tensor, plain_);
    if (lab_.attempt(failure_, small, Likeness::loose) != Attempt::gone) return;
    const Abilities& abilities = lab_.runner().abilities();
    if (lab_.simplifies() && size_along(large.problem(), Dimension::length) > 0 &&
        lab_.attempt(failure_, resized(large, Dimension::length, length_from(2, abilities))) ==
            Attempt::holds)
      return;
    small.placements = {};
    for (const Role role : placed_roles(large.problem(), abilities)) {
      if (view_of(large, role).span_bytes() < int64_t{1} << 31) continue;
      Trial far = cut_down(small, 256, abilities);
      far.placements[role] = {.far_axis = far.problem().batch > 1 ? kBatch : kRow,
                              .far_reach = int64_t{1} << 32};
      Failure scratch = failure_;
      if (lab_.attempt(scratch, far, Likeness::loose) != Attempt::holds) continue;
      // The tensor's strides may meet another fault, which needs no far offset.
      if (Failure near = scratch;
          lab_.attempt(near, without(far, Trait::far_offset, plain_), Likeness::loose) == Attempt::holds)
        continue;
      if (lab_.simplifies()) return void(failure_ = scratch);
      failure_.culprits = {role};
      break;
    }
    failure_.needs = {Trait::large_tensor};
    failure_.settled = true;
  }

  /// A window that is misplaced meets the poison of the pages that it should have left. Zeros there show
  /// where it lies.
  void look_behind_freed_pages() {
    if (failure_.trial.problem().window_left >= 0 && has(Trait::poisoned_slots) &&
        failure_.symptom().has_nan())
      lab_.attempt(failure_, without(failure_.trial, Trait::poisoned_slots, plain_), Likeness::loose);
  }

  /// Each fatal run costs a worker, and most faults of a call have nothing to do with the problem's options.
  void drop_all_options() {
    const Trial before = failure_.trial;
    Trial bare = before;
    for (const TraitRule& rule : trait_rules()) {
      const Trial changed = without(bare, rule.trait, plain_);
      const bool shows_it = rule.trait == Trait::backward && failure_.symptom().pass == Pass::backward;
      if (rule.kind == Kind::problem && !shows_it && lab_.admits(changed)) bare = changed;
    }
    if (bare == before || lab_.attempt(failure_, bare) != Attempt::holds) return;
    for (const TraitRule& rule : trait_rules()) {
      if (has_trait(before, rule.trait, plain_) && !has(rule.trait)) note_irrelevant(rule);
    }
  }

  /// Works on a copy, since a failure that holds among zeros is better shown among poison.
  bool needs_poison() const {
    Failure scratch = failure_;
    Trial clean = failure_.trial;
    clean.poison = clean.poison.replaced_by(0);
    return failure_.symptom().manner == Manner::values &&
           lab_.attempt(scratch, clean, Likeness::loose) == Attempt::gone;
  }

  bool leaks_only_nan() const {
    const std::optional<Trait> blamed = failure_.blamed();
    if (!blamed || rule_of(*blamed).kind != Kind::poison || failure_.trial.poison[Area::slots] != kNanPoison)
      return false;
    Trial junk = failure_.trial;
    junk.probe = "poison";
    junk.poison[Area::slots] = kJunkPoison;
    return lab_.examine_changed(junk).passed();
  }

  Lab& lab_;
  Failure& failure_;
  const Plain& plain_;
  std::vector<Trial> needed_in_{
      trait_rules().size()};  ///< For each trait, the trial that was seen to need it.
};

}  // namespace

void isolate(Lab& lab, Failure& failure) { Isolator(lab, failure).run(); }

}  // namespace attn
