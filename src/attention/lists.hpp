#pragma once

// How index lists are laid out. The stage makes those of a plug-in, the Python package lays out those of a
// function alike, and diagnosis misreads them.

#include <span>

#include "attention/problem.hpp"

namespace attn {

/// What one list must name, and what it may name past its count.
struct ListEntries {
  std::vector<int32_t> seen, hidden;
};

/// Of lists whose entries each name so many keys.
int64_t lanes_for(const Problem& problem, int64_t keys_in_entry);
/// The slots of a sequence's keys, and those that follow the last in the cache.
ListEntries slots_of(const Problem& problem, int64_t sequence);
/// Fills the lanes, with the kinds of padding that `features` declares. Lists take turns: the padding comes
/// last, first, or scattered. Returns the count.
int32_t lay_out(const ListEntries& entries, int64_t turn, uint64_t features, std::span<int32_t> lanes);

}  // namespace attn
