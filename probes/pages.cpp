#include <algorithm>

#include "probes/packing.hpp"
#include "probes/registry.hpp"

namespace attn {
namespace {

/// The window begins near the end of a tile of any usual size, so that the tile has freed pages too.
void free_first_pages(Trial& trial, const Scope& scope, Random& random) {
  constexpr int64_t kFirstSeen = 506;
  Problem& p = trial.problem();
  p.causal = p.causal || scope.abilities.has(ATTN_CAUSAL);
  if (p.window_left < 0) p.window_left = 40, p.window_right = 0;
  p.q_len = std::min(p.q_len, length_from(5, scope.abilities));
  p.kv_len = length_from(kFirstSeen + std::min<int64_t>(p.window_left, 4096) + p.q_len, scope.abilities);
  pack(p, packing_of(p), scope.abilities, random);
  trial.poison[Area::slots] = kNanPoison;
}

/// As requests with one prompt do.
void share_first_pages(Problem& p) {
  const int64_t width = p.pages_per_sequence();
  for (int64_t i = 1; i < p.batch; ++i) {
    const int64_t whole = std::min(p.seqused_k[0], p.seqused_k[i]) / p.page_size;
    std::copy_n(p.block_table.begin(), ceil_div(whole, 2), p.block_table.begin() + i * width);
  }
}

std::vector<Trial> derive(const Trial& base, const Scope& scope, Random& random) {
  constexpr int32_t kPast16Bits = 1 << 16;
  if (!base.problem().paged()) return {};
  Trial plain = generated_like(base);
  plain.poison[Area::slots] = kJunkPoison;
  Variations variations(plain);
  variations.add();
  variations.add().poison[Area::slots] = kNanPoison;
  if (scope.abilities.has(ATTN_WINDOW) || base.problem().window_left >= 0)
    free_first_pages(variations.add(), scope, random);
  share_first_pages(variations.add().problem());

  if (base.problem().pages <= 256) {
    Trial& far = variations.add();
    for (const Role role : {Role::k, Role::v})
      far.placements[role] = {.far_axis = kBatch, .far_reach = int64_t{1} << 32};
  }
  Trial& numerous = variations.add();
  Problem& p = numerous.problem();
  p.heads = p.group_size();
  p.kv_heads = 1;
  narrow_heads(p, scope);
  p.pages += kPast16Bits;
  for (int32_t& page : p.block_table) page += kPast16Bits;
  const bool affordable = bytes_of(numerous) < (scope.gpu ? scope.free_memory / 8 : 100 << 20);
  std::vector<Trial> trials = std::move(variations).in_order();
  if (!affordable) trials.pop_back();
  return trials;
}

}  // namespace

Probe pages_probe() {
  return {.name = "pages",
          .question =
              "are pages found with numbers past 2^16 and offsets past 2^31, and unused slots and freed "
              "pages left out?",
          .derive = derive,
          .share = 3,
          .trials = 6,
          .wants = ATTN_PAGED};
}

}  // namespace attn
