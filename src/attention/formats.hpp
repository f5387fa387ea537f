#pragma once

// What each dtype means for attention. core/dtype.hpp has the bits.

#include <optional>
#include <span>
#include <string_view>

#include "core/dtype.hpp"

namespace attn {

/// How a kernel's tensor cores add up products.
struct Sums {
  double roundoff = 0x1p-24;
  double width = 1;   ///< So many products are added before the sum is rounded.
  double growth = 8;  ///< The error of a dot product in roundoffs, relative to that of the absolute values.
};

struct Format {
  DType dtype;
  std::string_view spellings;  ///< Separated by spaces. The first is its name, and the second PyTorch's.
  double roundoff;             ///< The largest relative error of rounding to nearest.
  double underflow;            ///< The absolute error of a result too small to be normal.
  double largest;
  std::optional<DType> result = {};  ///< Of out and the gradients, if Q, K and V can have this dtype.
  /// Q, K and V come with descale factors, and there is no backward pass.
  bool is_scaled = false;
  double weight_underflow = underflow;  ///< Of P, as an operand.
  Sums sums = {};
};

/// A published format in which a block of columns shares a scale of one byte.
struct BlockFormat {
  std::string_view name;
  std::optional<DType> codes;  ///< Nothing for fp4.
  int64_t block;
  std::optional<DType> scales = {};  ///< Nothing for powers of two.
};
std::span<const BlockFormat> block_formats();

/// In the order of the enumeration.
std::span<const Format> all_formats();
const Format& format_of(DType dtype);
/// Those that Q, K and V can have, the most usual first.
std::span<const DType> operand_dtypes();

std::string_view name_of(DType dtype);
std::string_view torch_name_of(DType dtype);
/// An fp8 type by its bits, as "e5m2".
std::string_view bits_name_of(DType dtype);
std::optional<DType> parse_dtype(std::string_view text);
inline double unit_roundoff(DType dtype) { return format_of(dtype).roundoff; }
inline double underflow_step(DType dtype) { return format_of(dtype).underflow; }
inline double largest_finite(DType dtype) { return format_of(dtype).largest; }
inline bool is_scaled(DType dtype) { return format_of(dtype).is_scaled; }

}  // namespace attn
