#include "probes/registry.hpp"

namespace attn {
namespace {

/// Each position along the far axis takes a page of its own, which is 2 MiB on a GPU.
constexpr int64_t kMostPositions = 256;

std::vector<Trial> derive(const Trial& base, const Scope& scope, Random& random) {
  Trial small = cut_down(base, kMostPositions, scope.abilities);
  small.placements = {};
  const std::vector<Role> roles = placed_roles(small.problem(), scope.abilities);
  Variations variations(small);
  // In decoding, the cache is what grows large. With one key past a tile, an offset that wraps lands on the
  // first rows, and gives a wrong result where otherwise a fault would hide it.
  const bool decodes = small.problem().q_len == 1 && !small.problem().ragged() && !scope.keeps_shape;
  for (const Role role : decodes ? std::vector{Role::k, Role::v} : std::vector<Role>{}) {
    if (is_within_keys(small.problem(), role)) continue;
    Trial& trial = variations.add();
    trial.problem().kv_len = std::min(small.problem().kv_len, length_from(65, scope.abilities));
    trial.placements[role] = {.far_axis = kRow, .far_reach = int64_t{1} << 32};
  }
  // Q, K and V at once, as in a packed buffer, come first. Rows cost many pages, so they take turns.
  for (const int axis : {kBatch, kRow, kHead}) {
    if (axis == kRow && scope.gpu && scope.turn % 4 != 1) continue;
    Trial& trial = variations.add();
    for (const Role role : roles) {
      const int64_t positions = small.problem().shape_of(role)[axis];
      if (positions > 1 && positions <= kMostPositions && role <= Role::v) {
        trial.placements[role] = {.far_axis = axis, .far_reach = int64_t{1} << 32};
      }
    }
  }
  const size_t joint = variations.size();
  for (const Role role : roles) {
    for (int axis = 0; axis < 4; ++axis) {
      const int64_t positions = small.problem().shape_of(role)[axis];
      if (positions < 2 || positions > kMostPositions) continue;
      for (const int bits : {31, 32})
        variations.add().placements[role] = {.far_axis = axis, .far_reach = int64_t{1} << bits};
    }
  }
  std::vector<Trial> trials = std::move(variations).shuffled(random, joint);
  std::erase(trials, small);
  return trials;
}

}  // namespace

Probe far_probe() {
  return {.name = "far",
          .question = "are offsets past 2^31 and 2^32 computed right, on each axis of each tensor?",
          .derive = derive,
          .share = 4,
          .trials = 5,
          .essential = 3,
          .in_check = true};
}

}  // namespace attn
