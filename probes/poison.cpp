#include <fmt/format.h>

#include <algorithm>

#include "probes/registry.hpp"

namespace attn {
namespace {

std::vector<Trial> derive(const Trial& base, const Scope& scope, Random& /*random*/) {
  Trial poisoned = base;
  poisoned.poison.bytes.fill(kNanPoison);
  poisoned.alone = scope.gpu;  // Another context's turn wipes shared memory.
  if (!scope.gpu) poisoned.poison[Area::shared_memory] = Poison::kLeftAlone;
  if (!base.problem().ragged()) poisoned.poison[Area::slots] = Poison::kLeftAlone;
  Variations variations(poisoned);
  variations.add();
  // With poison after every row, and after every head's last row.
  Trial& spaced = variations.add();
  for (const Role role : placed_roles(base.problem(), scope.abilities)) {
    const int64_t columns = base.problem().shape_of(role)[kColumn];
    spaced.placements[role] = {.pad = round_up(columns + 1, 64) - columns, .spare_rows = 3};
  }
  return std::move(variations).in_order();
}

/// A leak can be too small for the allowance, so the bits are compared under two poisons.
Observation examine_bits(Runner& runner, const Trial& trial) {
  // A result that flips between two values at random follows the poison this long once in 4^12 times.
  constexpr int kRounds = 12;
  constexpr uint8_t kOtherJunk = 0x3C;
  Observation first = runner.run(trial);
  if (!first.passed()) return first;
  Trial other = trial;
  other.poison = trial.poison.replaced_by(
      std::ranges::count(trial.poison.bytes, kNanPoison) > 0 ? kJunkPoison : kOtherJunk);
  Observation second = runner.run(other);
  if (!second.passed()) return second;

  std::vector<Role> following;
  for (const Role role : kOutputs) {
    if (first.hashes[role] != second.hashes[role]) following.push_back(role);
  }
  for (int round = 0; round < kRounds && !following.empty(); ++round) {
    const Observation again = runner.run(trial);
    const Observation other_again = runner.run(other);
    std::erase_if(following, [&](Role role) {
      return again.hashes[role] != first.hashes[role] || other_again.hashes[role] != second.hashes[role];
    });
  }
  if (following.empty()) return first;
  const std::string tensor(name_of(following[0]));
  return {.finding =
              Finding{.code = Code::stale_read,
                      .message = fmt::format("the bits of {} follow memory that must not matter", tensor),
                      .tensor = tensor,
                      .pass = pass_of(following[0])}};
}

}  // namespace

Probe poison_probe() {
  return {.name = "poison",
          .question = "is every result written, and free of memory that must not matter?",
          .derive = derive,
          .examine = examine_bits,
          .share = 8,
          .trials = 2,
          .in_check = true,
          .at_edges = true};
}

}  // namespace attn
