#pragma once

// What a plug-in gets in the place of the staged tensors, or beside them: a cache's codes, its new rows,
// lists of keys, or partial results. All are made from the staged tensors, by which the call is judged as any
// other.

#include <deque>

#include "stage/region.hpp"
#include "trial/abilities.hpp"
#include "trial/finding.hpp"

namespace attn {

/// Whether the kernel gets such tensors in this call.
bool has_forms(const Problem& problem, const Abilities& abilities);

/// Holds those tensors, among poison and guards as the stage's own are.
class Forms {
 public:
  /// The last two are as for a Stage.
  Forms(Device& device, int64_t alignment, bool exact)
      : device_(device), alignment_(alignment), exact_(exact) {}

  /// The staged tensors have moved, or belong to another problem.
  void forget();
  /// Puts them into the call. They are made anew if the staged inputs have changed.
  void hand_over(const Trial& trial, const Abilities& abilities, const Tensors& staged, AttnCall& call);
  void set_read_only(bool read_only);
  /// A write to one of them, or beside it.
  std::optional<Finding> find_write();

  /// What the maker of one form works with.
  class Maker;

 private:
  struct Held {
    const char* name = "";
    Role host = Role::q;  ///< The staged input whose guard it shares.
    bool read_only = false;
    TensorView view;
    uint64_t hash = 0;
    Region region;
  };
  std::vector<uint64_t> hashes() const;

  Device& device_;
  int64_t alignment_;
  bool exact_;
  std::deque<Held> held_;  ///< The first `count_` are in use. The others keep their memory for a later trial.
  size_t count_ = 0;
  std::deque<AttnTensor> passed_;
  std::vector<std::function<void(AttnCall&)>> steps_;
  std::optional<std::vector<uint64_t>> sources_;  ///< The hashes of the inputs that they were made from.
  std::vector<Buffer> never_freed_;
};

class Forms::Maker {
 public:
  Maker(Forms& forms, const Trial& made_for, const Abilities& declared, const Tensors& tensors)
      : device(forms.device_),
        problem(made_for.problem()),
        abilities(declared),
        staged(tensors),
        forms_(forms),
        trial_(made_for) {}

  /// A tensor without gaps, not initialised. Its axes lie in the order that is natural for `like`.
  TensorView add(const char* name, Role host, DType dtype, const Dims& size, Role like);
  /// Likewise, with these elements in row-major order.
  TensorView add_table(const char* name, const Dims& size, std::vector<int32_t> elements);
  /// Sets a member of each call. `dtype` is the plug-in header's, where the view has only bytes.
  void pass(const AttnTensor* AttnCall::* member, const TensorView& view, std::optional<int32_t> dtype = {});
  void before_each_call(std::function<void(AttnCall&)> step) { forms_.steps_.push_back(std::move(step)); }

  Device& device;
  const Problem& problem;
  const Abilities& abilities;
  const Tensors& staged;

 private:
  Forms& forms_;
  const Trial& trial_;
};

void make_codes(Forms::Maker& maker);
void make_new_rows(Forms::Maker& maker);
void make_slot_lists(Forms::Maker& maker);
/// Throws Inconclusive if the mask function has an edge within a block.
void make_block_lists(Forms::Maker& maker);
void make_parts(Forms::Maker& maker);

}  // namespace attn
