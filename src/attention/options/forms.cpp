// Forms of a call that leave its mathematics alone, and change what a plug-in is handed: lists of keys, or
// partial results. src/stage/forms makes those tensors.
#include "attention/option.hpp"
#include "attention/slots.hpp"
#include "core/reject.hpp"

namespace attn {
namespace {

constexpr int64_t kMostParts = 256;

/// Turns off the other forms, and each option that the test picks.
void clear(Problem& p, const Option& form, bool (*is_in_the_way)(const Option&)) {
  for (const Option* other : kOptions) {
    if (other != &form && (other->make_room != nullptr || is_in_the_way(*other))) other->turn_off(p);
  }
}

/// A list does not say where in its sequence a key lies.
void make_room_for_slots(Problem& p) {
  clear(p, kSlotLists, [](const Option& other) {
    return other.follows_diagonal || other.form() == Option::Form::function || &other == &kBias ||
           &other == &kDropout || &other == &kAppend || &other == &kBackward;
  });
  p.q_len = std::min<int64_t>(p.q_len, 1);
}

void make_room_for_blocks(Problem& p) {
  clear(p, kBlockLists, [](const Option&) { return false; });
}

/// What hides keys stays, since it makes empty parts.
void make_room_for_parts(Problem& p) {
  clear(p, kMergeParts, [](const Option& other) {
    return other.effect > Option::Effect::hides || other.tensor || &other == &kKvDtype || &other == &kAppend;
  });
}

/// Sizes that the kernel insists on are set already.
void list_blocks(Problem& p, int64_t rows, int64_t keys, Random& random) {
  p.block_lists = true;
  if (p.list_rows == 0) p.list_rows = rows;
  if (p.list_keys == 0) p.list_keys = keys;
  make_room_for_blocks(p);
  kMaskMod.turn_on(p, random);
}

void merge(Problem& p, int64_t parts) {
  p.merge_parts = parts;
  make_room_for_parts(p);
}

bool without_last_part(Problem& p, Edit& edit) {
  edit = [end = first_key_of_part(p.merge_parts - 1)](Program& program) {
    program.hide_unless(program.key < end);
  };
  return p.merge_parts > 1;
}

}  // namespace

const Option kSlotLists{
    .name = "slot_lists",
    .members = {{ATTN_HELD(slot_lists)}},
    .first_format = 2,
    .help = "The kernel gets each query's keys as a list of slots in the cache, as in top-k attention",
    .feature = ATTN_SLOT_LISTS,
    .need = ATTN_NEEDS_SLOT_LISTS,
    .make_room = make_room_for_slots,
    .usual = [](Problem& p) { p.slot_lists = true, make_room_for_slots(p); },
    .noun = "lists of slots",
    .trait = "slot-lists",
    .words = "lists of slots",
    .describe = [](const Problem& p) -> std::string { return p.slot_lists ? "lists of slots" : ""; },
};

const Option kBlockLists{
    .name = "block_lists",
    .members = {{ATTN_HELD(block_lists)}},
    .first_format = 2,
    .help = "A plug-in gets the mask function as lists of blocks of keys",
    .feature = ATTN_BLOCK_LISTS,
    .need = ATTN_NEEDS_BLOCK_LISTS,
    .make_room = make_room_for_blocks,
    .usual =
        [](Problem& p) {
          Random random(0);
          list_blocks(p, 16, 16, random);
        },
    .draw =
        [](Problem& p, Random& random) {
          const int64_t keys = random.pick({1, 16, 64});
          list_blocks(p, random.percent(50) ? 1 : keys, keys, random);
        },
    .edges = {[](Problem& p, Recipe&, Random& random) { list_blocks(p, 1, 1, random); }},
    .noun = "lists of blocks",
    .trait = "block-lists",
    .words = "lists of blocks",
    .describe = [](const Problem& p) -> std::string { return p.block_lists ? "lists of blocks" : ""; },
};

const Option kMergeParts{
    .name = "merge_parts",
    .members = {{ATTN_HELD_AND_PASSED(merge_parts)}},
    .first_format = 2,
    .help = "A plug-in gets the partial results for N runs of the keys, and merges them",
    .placeholder = "N",
    .check =
        [](const Problem& p) {
          require(p.merge_parts >= 0 && p.merge_parts <= kMostParts, "a merge has up to {} parts, but has {}",
                  kMostParts, p.merge_parts);
        },
    .feature = ATTN_MERGE,
    .need = ATTN_NEEDS_MERGE,
    .make_room = make_room_for_parts,
    .usual = [](Problem& p) { merge(p, 2); },
    .draw = [](Problem& p, Random& random) { merge(p, random.pick({2, 2, 3, 5, 9})); },
    .edges = {[](Problem& p, Recipe&, Random&) { merge(p, 3); }},
    .noun = "merging",
    .trait = "merge",
    .words = "a merge of partial results",
    .describe =
        [](const Problem& p) {
          return p.merge_parts > 0 ? fmt::format("merging {} parts", p.merge_parts) : "";
        },
    .misreadings = {{"last-part-lost", "without the last of the parts", without_last_part}},
};

}  // namespace attn
