#pragma once

// Which memory of a call is scanned, and when.

#include "capture/closer_look.hpp"

namespace attn::capture {

/// A large call's Q, K and V are compared between its passes in one of so many runs of rows.
inline constexpr int kParts = 16;

/// What a backward call shares with its forward call.
struct ForwardLink {
  int memory = -1;
  uint32_t compared = 0;
  int part = -1;  ///< Below kParts, or -1 for all rows.
};

/// Whether reading all inputs again in the backward pass would cost more than it is worth.
bool is_large(const Call& call);

std::vector<Target> targets_before(const Call& call, const ForwardLink& link);
std::vector<Target> targets_after(const Call& call, const ForwardLink& link);
CloserLook closer_look_at(const Call& call, const ForwardLink& link);

}  // namespace attn::capture
