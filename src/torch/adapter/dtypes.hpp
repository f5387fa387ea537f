#pragma once

#include <c10/core/ScalarType.h>

#include <algorithm>
#include <array>

/// In the order of the plug-in header's dtypes.
inline constexpr std::array kScalarTypes{c10::kFloat, c10::kHalf, c10::kBFloat16, c10::kFloat8_e4m3fn,
                                         c10::kBool,  c10::kInt,  c10::kDouble,   c10::kFloat8_e5m2};

/// -1 for a type that the plug-in header lacks.
inline int32_t dtype_of(c10::ScalarType type) {
  const auto found = std::find(kScalarTypes.begin(), kScalarTypes.end(), type);
  return found == kScalarTypes.end() ? -1 : static_cast<int32_t>(found - kScalarTypes.begin());
}
