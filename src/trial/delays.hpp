#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "trial/hold_point.hpp"

namespace attn {

/// An instruction of a GPU kernel at which warps can be held up.
struct HoldSite {
  std::string kernel;   ///< Mangled.
  uint64_t offset = 0;  ///< Bytes into its machine code.
  HoldPoint point = HoldPoint::block_entry;

  bool operator==(const HoldSite&) const = default;
};

void to_json(nlohmann::json& json, const HoldSite& value);
void from_json(const nlohmann::json& json, HoldSite& value);

/// A site that a call reached.
struct Visited {
  HoldSite site;
  uint32_t warps = 0;  ///< Bit n for warp n of any block.
  int64_t visits = 0;  ///< By all warps, in one call.
};

inline constexpr uint32_t kAllBlocks = ~0U;
inline constexpr uint32_t kEvenBlocks = 0x55555555;
inline constexpr int64_t kLongestHold = 1000;  ///< Microseconds.
inline constexpr size_t kMostHolds = 64;

/// Some warps sleep each time that they pass a site.
struct Hold {
  HoldSite site;
  uint32_t warps = 0;
  uint32_t blocks = kAllBlocks;  ///< Bit n for the blocks whose number is n modulo 32.
  int64_t microseconds = 0;

  bool operator==(const Hold&) const = default;
};

/// Reruns on patched machine code, in a worker of their own.
struct Delays {
  std::vector<Hold> holds;
  bool locates = false;  ///< No warp is held, and the holds' sites are looked up in the source.

  bool operator==(const Delays&) const = default;
};

struct SourceLine {
  std::string file;
  int64_t line = 0;

  auto operator<=>(const SourceLine&) const = default;
};

/// Where a site is in the kernel's code.
struct SiteLocation {
  std::string instruction;
  std::vector<SourceLine> lines;  ///< Its own, and then each call that it is inlined into.
  size_t telling = 0;             ///< The one of them that an author would look at.
  std::string obstacle;           ///< Why there are none.
};

}  // namespace attn
