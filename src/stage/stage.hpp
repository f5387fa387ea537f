#pragma once

#include "stage/forms/forms.hpp"
#include "stage/inputs.hpp"
#include "stage/region.hpp"
#include "trial/finding.hpp"

namespace attn {

/// The memory of a trial: every tensor where its placement says, among poison.
class Stage {
 public:
  /// Whether the kernel still refers to memory that an earlier call was given.
  using IsHeld = std::function<bool(std::span<std::byte>)>;

  /// `alignment` is what the kernel needs of an address. With `exact`, each tensor is an allocation of its
  /// own, and nothing is poisoned.
  Stage(Device& device, int64_t alignment, bool exact, IsHeld is_held = {})
      : device_(device),
        alignment_(std::max<int64_t>(alignment, 16)),
        exact_(exact),
        is_held_(std::move(is_held)),
        forms_(device, alignment_, exact) {}
  /// With memory of its own.
  Stage make_another() const { return {device_, alignment_, exact_, is_held_}; }

  struct Variation {
    int64_t shift = 0;           ///< Moves all unguarded tensors by this many pages of 4,096 bytes, up to 16.
    bool other_results = false;  ///< Keeps the results in memory that other trials leave alone.
  };
  /// Places all tensors, and writes the inputs. Memory that the kernel holds is left as it is.
  void set(const Trial& trial, Variation variation);
  /// Into the tensors as they lie, for a trial with the same problem and placements as the one that was set.
  void write_inputs(const Trial& trial);
  int64_t held_bytes() const;
  const Tensors& tensors() const { return tensors_; }
  InputWriter& inputs() { return inputs_; }

  /// Gives the call the tensors of its forms, if it has any.
  void hand_over(const Trial& trial, const Abilities& abilities, AttnCall& call) {
    forms_.hand_over(trial, abilities, tensors_, call);
  }
  void poison_results(std::span<const Role> roles, uint8_t byte);
  std::span<std::byte> place_workspace(int64_t bytes, uint8_t byte);
  /// Applies to the inputs whose placement asks for it.
  void set_read_only(bool read_only);
  /// Looks around each of these tensors, between the elements of results, and at the tensors of the forms.
  std::optional<Finding> find_stray_write(std::span<const Role> roles);

 private:
  Region& region(Role role) {
    return is_output(role) && variation_.other_results ? other_results_[role] : regions_[role];
  }
  void set_aside_held();
  void place(const Trial& trial, const std::vector<Role>& sharing);
  int64_t count_writes_in_gaps(Role role);
  std::byte* allocate_exactly(int64_t bytes) {
    return never_freed_.emplace_back(device_.allocate_exact(bytes)).get();
  }

  Device& device_;
  int64_t alignment_;
  bool exact_;
  IsHeld is_held_;
  Forms forms_;
  std::vector<Region> held_;
  std::vector<Buffer> never_freed_;  ///< So that an address in a sanitizer's report belongs to one trial.
  InputWriter inputs_;
  PerRole<Region> regions_;  ///< Tensors that share a storage use the region of the first.
  PerRole<Region> other_results_;
  PerRole<Placement> placements_;
  PerRole<bool> in_use_;
  uint8_t surroundings_ = 0;
  Variation variation_;
  Tensors tensors_;
};

/// "3 bytes past the end", for a message.
std::string describe(const StrayWrite& write);
/// The message speaks of `name`, and the finding is about `tensor`.
Finding finding_for(const StrayWrite& write, std::string_view name, std::string_view tensor);
/// The bytes to poison on each side: a tile of rows too many.
int64_t margin_for(const TensorView& view);

}  // namespace attn
