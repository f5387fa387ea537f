// The lists by which a sparse kernel is told its keys, with every kind of padding that it declares.
#include "attention/lists.hpp"
#include "attention/host_program.hpp"
#include "attention/option.hpp"
#include "core/error.hpp"
#include "stage/forms/forms.hpp"

namespace attn {
namespace {

/// `describe` is asked on any thread. The lists take their turns along `axis`.
void add_lists(Forms::Maker& maker, const char* name, const AttnTensor* AttnCall::* member, const Dims& size,
               const std::function<ListEntries(const Dims&)>& describe, int axis) {
  const int64_t width = size[kColumn];
  std::vector<int32_t> lanes(count_of(size));
  std::vector<int32_t> counts(count_of(size) / width);
  parallel_for(std::ssize(counts), [&](int64_t list) {
    const Dims at = unflatten(list * width, size);
    counts[list] = lay_out(describe(at), at[axis], maker.abilities.features,
                           std::span(lanes).subspan(list * width, width));
  });
  maker.pass(member, maker.add_table(name, size, std::move(lanes)));
  maker.pass(&AttnCall::list_counts,
             maker.add_table("list_counts", {size[kBatch], size[kHead], size[kRow], 1}, std::move(counts)));
}

}  // namespace

void make_slot_lists(Forms::Maker& maker) {
  const Problem& problem = maker.problem;
  add_lists(
      maker, "slot_lists", &AttnCall::slot_lists, {problem.batch, 1, 1, lanes_for(problem, 1)},
      [&](const Dims& at) { return slots_of(problem, at[kBatch]); }, kBatch);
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
  const Dims size{masked.batch, masked.heads, ceil_div(masked.q_len, rows), lanes_for(masked, keys)};
  const auto blocks_of = [&](const Dims& at) {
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
    ListEntries entries;
    for (int64_t key = 0; key < std::ssize(first); key += keys)
      (first[key] == kHidden ? entries.hidden : entries.seen).push_back(static_cast<int32_t>(key / keys));
    return entries;
  };
  add_lists(maker, "block_lists", &AttnCall::block_lists, size, blocks_of, kRow);
  maker.before_each_call([rows, keys](AttnCall& call) {
    call.mask_mod = nullptr;
    call.list_rows = rows;
    call.list_keys = keys;
  });
}

}  // namespace attn
