// The lists by which a sparse kernel is told its keys, with every kind of padding that it declares.
#include <algorithm>
#include <numeric>

#include "attention/host_program.hpp"
#include "attention/option.hpp"
#include "attention/slots.hpp"
#include "core/error.hpp"
#include "stage/forms/forms.hpp"

namespace attn {
namespace {

/// Lists of single keys hold a multiple of it, unless --top-k says otherwise.
constexpr int64_t kLanes = 128;

/// What one list must name, and what it may name past its count.
struct Entries {
  std::vector<int32_t> seen, hidden;
};

/// Lists take turns: the padding comes last, first, or scattered. Returns the count.
int32_t lay_out(const Entries& entries, int64_t turn, const Abilities& abilities, std::span<int32_t> lanes) {
  const auto& [seen, hidden] = entries;
  const int64_t width = std::ssize(lanes);
  std::ranges::fill(lanes, -1);
  if (turn % 3 == 0 || !abilities.has(ATTN_LIST_PADDING)) {
    std::ranges::copy(seen, lanes.begin());
    for (size_t i = seen.size(); i < lanes.size() && !hidden.empty() && abilities.has(ATTN_LIST_COUNTS); ++i)
      lanes[i] = hidden[(i - seen.size()) % hidden.size()];
    return static_cast<int32_t>(seen.size());
  }
  int64_t step = turn % 3 == 1 ? 1 : 37;
  while (std::gcd(step, width) != 1) ++step;
  for (int64_t i = 0; i < std::ssize(seen); ++i) lanes[width - 1 - i * step % width] = seen[i];
  return static_cast<int32_t>(width);
}

/// `describe` is asked on any thread. It gives the entries of a list, and its turn.
void add_lists(Forms::Maker& maker, const char* name, const AttnTensor* AttnCall::* member, const Dims& size,
               const std::function<int64_t(const Dims&, Entries&)>& describe) {
  const int64_t width = size[kColumn];
  std::vector<int32_t> lanes(count_of(size));
  std::vector<int32_t> counts(count_of(size) / width);
  parallel_for(std::ssize(counts), [&](int64_t list) {
    Entries entries;
    const int64_t turn = describe(unflatten(list * width, size), entries);
    counts[list] = lay_out(entries, turn, maker.abilities, std::span(lanes).subspan(list * width, width));
  });
  maker.pass(member, maker.add_table(name, size, std::move(lanes)));
  maker.pass(&AttnCall::list_counts,
             maker.add_table("list_counts", {size[kBatch], size[kHead], size[kRow], 1}, std::move(counts)));
}

int64_t lanes_for(const Forms::Maker& maker, int64_t keys_in_entry) {
  if (keys_in_entry > 1) return round_up(ceil_div(maker.problem.kv_len, keys_in_entry) + 1, 4);
  const int64_t stated = maker.abilities.limits.keys;
  return stated > 0 ? stated : round_up(maker.problem.kv_len + 1, kLanes);
}

}  // namespace

void make_slot_lists(Forms::Maker& maker) {
  const Problem& problem = maker.problem;
  const Dims cache = problem.shape_of(Role::k);
  const int64_t slots = cache[kBatch] * cache[kRow];
  const int64_t width = lanes_for(maker, 1);
  add_lists(maker, "slot_lists", &AttnCall::slot_lists, {problem.batch, 1, 1, width},
            [&](const Dims& at, Entries& entries) {
              for (int64_t key = 0; key < problem.sequence(at[kBatch]).kv_len; ++key) {
                const auto [batch, row] = place_of_key(problem, at[kBatch], key);
                entries.seen.push_back(static_cast<int32_t>(batch * cache[kRow] + row));
              }
              std::vector<int32_t> own = entries.seen;
              std::ranges::sort(own);
              const int64_t next = own.empty() ? 0 : entries.seen.back() + 1;
              for (int64_t i = 0; i < std::min(slots, width); ++i) {
                const auto slot = static_cast<int32_t>((next + i) % slots);
                if (!std::ranges::binary_search(own, slot)) entries.hidden.push_back(slot);
              }
              return at[kBatch];
            });
  maker.before_each_call(
      [](AttnCall& call) { call.cu_seqlens_k = call.seqused_k = call.block_table = nullptr; });
}

void make_block_lists(Forms::Maker& maker) {
  Problem masked = maker.problem;
  for (const Option* option : kOptions) {
    if (option != &kMaskMod) option->turn_off(masked);
  }
  const RowLogits logits(masked, lower(masked), {});
  const int64_t rows = std::max<int64_t>(masked.list_rows, 1);
  const int64_t keys = std::max<int64_t>(masked.list_keys, 1);
  const Dims size{masked.batch, masked.heads, ceil_div(masked.q_len, rows), lanes_for(maker, keys)};
  add_lists(maker, "block_lists", &AttnCall::block_lists, size, [&](const Dims& at, Entries& entries) {
    const Sequence s = masked.sequence(at[kBatch]);
    std::vector<double> first;
    for (int64_t row = at[kRow] * rows; row < std::min((at[kRow] + 1) * rows, s.q_len) && s.kv_len > 0;
         ++row) {
      std::vector<double> scores(s.kv_len);
      logits.apply(at[kBatch], at[kHead], row, scores);
      if (first.empty()) first = scores;
      for (int64_t key = 0; key < s.kv_len; ++key) {
        if (scores[key] != first[key / keys * keys])
          throw Inconclusive("the mask function has edges within the blocks of the index lists");
      }
    }
    for (int64_t key = 0; key < std::ssize(first); key += keys)
      (first[key] == kHidden ? entries.hidden : entries.seen).push_back(static_cast<int32_t>(key / keys));
    return at[kRow];
  });
  maker.before_each_call([rows, keys](AttnCall& call) {
    call.mask_mod = nullptr;
    call.list_rows = rows;
    call.list_keys = keys;
  });
}

}  // namespace attn
