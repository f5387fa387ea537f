#pragma once

// Heat maps and masks, cut down to the room that a format has. What comes back is rectangular.

#include "trial/finding.hpp"

namespace attn {

/// The worst `lines` lines in their order, with cells joined until at most `cells` are left.
HeatMap fit(const HeatMap& map, size_t lines, size_t cells);
/// "key 3", "keys 3-9"
std::string range_of(std::string_view noun, int64_t first, int64_t count);
/// "rows 64-127", or "row 5".
std::string rows_of(const HeatMap& map, size_t cell);

/// A window round the first difference.
MaskPicture crop(const MaskPicture& mask, size_t rows, size_t keys);

/// What the kernel did with one key of one query.
enum class Sight { hidden, seen, extra, missing };
Sight sight_of(char expected, char recovered);

}  // namespace attn
