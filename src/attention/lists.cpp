#include "attention/lists.hpp"

#include <algorithm>

#include "attention/slots.hpp"

namespace attn {

int64_t lanes_for(const Problem& problem, int64_t keys_in_entry) {
  if (keys_in_entry > 1) return round_up(ceil_div(problem.kv_len, keys_in_entry) + 1, 4);
  return problem.list_lanes > 0 ? std::max(problem.list_lanes, problem.kv_len)
                                : round_up(problem.kv_len + 1, 128);
}

ListEntries slots_of(const Problem& problem, int64_t sequence) {
  const Dims cache = problem.shape_of(Role::k);
  const int64_t slots = cache[kBatch] * cache[kRow];
  ListEntries entries;
  for (int64_t key = 0; key < problem.sequence(sequence).kv_len; ++key) {
    const auto [batch, row] = place_of_key(problem, sequence, key);
    entries.seen.push_back(static_cast<int32_t>(batch * cache[kRow] + row));
  }
  const int64_t next = entries.seen.empty() ? 0 : entries.seen.back() + 1;
  for (int64_t i = 0; slots > 0 && i < lanes_for(problem, 1); ++i)
    entries.hidden.push_back(static_cast<int32_t>((next + i) % slots));
  return entries;
}

int32_t lay_out(const ListEntries& entries, int64_t turn, uint64_t features, std::span<int32_t> lanes) {
  const auto& [seen, hidden] = entries;
  const int64_t width = std::ssize(lanes);
  std::ranges::fill(lanes, -1);
  if (turn % 3 == 0 || (features & ATTN_LIST_PADDING) == 0) {
    std::ranges::copy(seen, lanes.begin());
    const bool names_others = !hidden.empty() && (features & ATTN_LIST_COUNTS) != 0;
    for (size_t i = seen.size(); i < lanes.size() && names_others; ++i)
      lanes[i] = hidden[(i - seen.size()) % hidden.size()];
    return static_cast<int32_t>(seen.size());
  }
  constexpr std::array kPrimes{37, 41, 43, 47, 53, 59, 61};
  const int64_t stride = *std::ranges::find_if(kPrimes, [&](int prime) { return width % prime != 0; });
  for (int64_t lane = 0; lane < width; ++lane) {
    const int64_t rank = turn % 3 == 1 ? width - 1 - lane : lane * stride % width;
    if (rank < std::ssize(seen)) lanes[lane] = seen[rank];
  }
  return static_cast<int32_t>(width);
}

}  // namespace attn
