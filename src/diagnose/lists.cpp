// Faults in reading the padding of a list of slots.
#include "attention/lists.hpp"

#include <set>

#include "diagnose/causes.hpp"

namespace attn::diagnosis {
namespace {

/// Each reading copies the whole cache.
constexpr int64_t kMostElements = 1 << 22;

using Slots = std::vector<int32_t>;

struct Misread {
  Cause cause;
  const char* how;
  /// From a list's lanes and its count, to the slots that are attended.
  Slots (*slots)(Slots lanes, int32_t count);
};

Slots without_padding(Slots lanes) {
  std::erase(lanes, -1);
  return lanes;
}

constexpr Misread kMisreads[] = {
    {Cause::list_count_ignored, "that also sees the lanes past each list's count",
     [](Slots lanes, int32_t) { return without_padding(std::move(lanes)); }},
    {Cause::padding_ends_list, "in which the first -1 ends a list",
     [](Slots lanes, int32_t count) {
       return Slots(lanes.begin(), std::find(lanes.begin(), lanes.begin() + count, -1));
     }},
    {Cause::padding_attended, "in which each -1 of a list names slot 0", [](Slots lanes, int32_t count) {
       lanes.resize(count);
       std::ranges::replace(lanes, -1, 0);
       return lanes;
     }}};

/// Makes each slot a page of its own.
void attend_to(const std::vector<Slots>& lists, Reading& r) {
  Problem& p = r.problem;
  const Dims cache = p.shape_of(Role::k);
  for (const Role role : {Role::k, Role::v}) {
    const TensorView given = r.tensors[role];
    const TensorView slots =
        r.replace(role, given.dtype, {cache[kBatch] * cache[kRow], p.kv_heads, 1, given.size[kColumn]});
    r.device->copy({slots.data, given.dtype, given.size,
                    dense_strides(given.size, {kBatch, kRow, kHead, kColumn}), true},
                   given);
  }
  p.kv_len = lanes_for(p, 1);
  p.page_size = 1;
  p.pages = cache[kBatch] * cache[kRow];
  p.cu_seqlens_k = p.seqused_k = p.block_table = {};
  for (const Slots& list : lists) {
    p.block_table.insert(p.block_table.end(), list.begin(), list.end());
    p.block_table.resize(p.block_table.size() + p.kv_len - list.size());
    p.seqused_k.push_back(static_cast<int32_t>(list.size()));
  }
}

}  // namespace

void try_lists(Refit& refit) {
  const Problem& p = refit.problem();
  const int64_t elements = refit.given().tensors[Role::k].count();
  if (!p.slot_lists || p.cut != Cut{} || elements == 0 || elements > kMostElements) return;
  std::set<std::vector<Slots>> tried;
  // The problem does not say which kinds of padding the kernel declared.
  for (const uint64_t features :
       {ATTN_LIST_COUNTS | ATTN_LIST_PADDING, ATTN_LIST_COUNTS, ATTN_LIST_PADDING}) {
    for (const Misread& misread : kMisreads) {
      std::vector<Slots> lists;
      for (int64_t i = 0; i < p.batch; ++i) {
        Slots lanes(lanes_for(p, 1));
        const int32_t count = lay_out(slots_of(p, i), i, features, lanes);
        lists.push_back(misread.slots(std::move(lanes), count));
      }
      if (tried.insert(lists).second)
        refit.offer({misread.cause, matches(misread.how)}, [&](Reading& r) { attend_to(lists, r); });
    }
  }
}

}  // namespace attn::diagnosis
