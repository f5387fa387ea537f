#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define ATTN_HD __host__ __device__
#else
#define ATTN_HD
#endif

namespace attn {

using std::int32_t;
using std::int64_t;
using std::size_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

/// The values are those of the plug-in header.
enum class DType : int32_t { f32, f16, bf16, e4m3, boolean, i32, f64, e5m2 };

/// X(dtype, the type of a stored element, the unsigned integer of its width)
#define ATTN_EACH_DTYPE(X)     \
  X(f32, float, uint32_t)      \
  X(f16, uint16_t, uint16_t)   \
  X(bf16, uint16_t, uint16_t)  \
  X(e4m3, uint8_t, uint8_t)    \
  X(boolean, uint8_t, uint8_t) \
  X(i32, int32_t, uint32_t)    \
  X(f64, double, uint64_t)     \
  X(e5m2, uint8_t, uint8_t)

ATTN_HD constexpr bool is_floating(DType dtype) { return dtype != DType::boolean && dtype != DType::i32; }

/// The bits that are all set in a NaN or an infinity, and in no finite number.
constexpr uint64_t non_finite_bits(DType dtype) {
  constexpr uint64_t kBits[] = {0x7f800000, 0x7c00, 0x7f80, 0x7f, 0, 0, 0x7ff0000000000000, 0x7c};
  return kBits[static_cast<int>(dtype)];
}
constexpr bool has_infinity(DType dtype) { return dtype != DType::e4m3; }

ATTN_HD constexpr int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::f64:
      return 8;
    case DType::f32:
    case DType::i32:
      return 4;
    case DType::f16:
    case DType::bf16:
      return 2;
    default:
      return 1;
  }
}

template <class To, class From>
ATTN_HD To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

ATTN_HD inline float bf16_to_float(uint16_t bits) { return bits_as<float>(uint32_t{bits} << 16); }

ATTN_HD inline float f16_to_float(uint16_t bits) {
  const uint32_t magnitude = (bits & 0x7fffU) << 13;
  const float value = magnitude >= 0x0f800000U ? bits_as<float>(magnitude | 0x7f800000U)
                                               : bits_as<float>(magnitude) * 0x1p112F;
  return (bits & 0x8000U) != 0 ? -value : value;
}

ATTN_HD inline float e4m3_to_float(uint8_t bits) {
  const uint32_t magnitude = bits & 0x7fU;
  const float value =
      magnitude == 0x7f ? bits_as<float>(0x7fc00000U) : bits_as<float>(magnitude << 20) * 0x1p120F;
  return (bits & 0x80U) != 0 ? -value : value;
}

/// The bits of |value| in a format with the given mantissa and bias, rounded to nearest even, with no upper
/// limit.
template <int kMantissa, int kBias>
ATTN_HD uint32_t narrow_magnitude(uint32_t magnitude) {
  constexpr int kDropped = 23 - kMantissa;
  constexpr uint32_t kRebias = uint32_t{127 - kBias} << 23;
  if (kRebias != 0 && magnitude < kRebias + (1U << 23)) {
    // Adding a power of two whose last place is the subnormal step makes the hardware round.
    constexpr uint32_t kAnchor = kRebias + (uint32_t{kDropped + 1} << 23);
    return bits_as<uint32_t>(bits_as<float>(magnitude) + bits_as<float>(kAnchor)) - kAnchor;
  }
  return (magnitude - kRebias + (1U << (kDropped - 1)) - 1 + ((magnitude >> kDropped) & 1)) >> kDropped;
}

ATTN_HD inline uint16_t float_to_bf16(float value) {
  const auto bits = bits_as<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffffU;
  return magnitude > 0x7f800000U ? 0x7fc0 : (bits >> 31 << 15) | narrow_magnitude<7, 127>(magnitude);
}

ATTN_HD inline uint16_t float_to_f16(float value) {
  const auto bits = bits_as<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffffU;
  const uint32_t narrow = narrow_magnitude<10, 15>(magnitude);
  return magnitude > 0x7f800000U ? 0x7e00 : (bits >> 31 << 15) | (narrow < 0x7c00 ? narrow : 0x7c00);
}

/// Saturates at 448: the format has no infinity.
ATTN_HD inline uint8_t float_to_e4m3(float value) {
  const auto bits = bits_as<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffffU;
  const uint32_t narrow = narrow_magnitude<3, 7>(magnitude);
  return magnitude > 0x7f800000U ? 0x7f : (bits >> 31 << 7) | (narrow < 0x7e ? narrow : 0x7e);
}

ATTN_HD inline float e5m2_to_float(uint8_t bits) { return f16_to_float(static_cast<uint16_t>(bits << 8)); }

ATTN_HD inline uint8_t float_to_e5m2(float value) {
  const auto bits = bits_as<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffffU;
  const uint32_t narrow = narrow_magnitude<2, 15>(magnitude);
  return magnitude > 0x7f800000U ? 0x7f : (bits >> 31 << 7) | (narrow < 0x7c ? narrow : 0x7c);
}

/// Element `offset` of an array of `dtype`.
ATTN_HD inline double load(const void* data, DType dtype, int64_t offset) {
  switch (dtype) {
    case DType::f32:
      return static_cast<const float*>(data)[offset];
    case DType::f16:
      return f16_to_float(static_cast<const uint16_t*>(data)[offset]);
    case DType::bf16:
      return bf16_to_float(static_cast<const uint16_t*>(data)[offset]);
    case DType::e4m3:
      return e4m3_to_float(static_cast<const uint8_t*>(data)[offset]);
    case DType::e5m2:
      return e5m2_to_float(static_cast<const uint8_t*>(data)[offset]);
    case DType::boolean:
      return static_cast<const uint8_t*>(data)[offset] != 0 ? 1 : 0;
    case DType::i32:
      return static_cast<const int32_t*>(data)[offset];
    default:
      return static_cast<const double*>(data)[offset];
  }
}

ATTN_HD inline void store(void* data, DType dtype, int64_t offset, double value) {
  switch (dtype) {
    case DType::f32:
      static_cast<float*>(data)[offset] = static_cast<float>(value);
      break;
    case DType::f16:
      static_cast<uint16_t*>(data)[offset] = float_to_f16(static_cast<float>(value));
      break;
    case DType::bf16:
      static_cast<uint16_t*>(data)[offset] = float_to_bf16(static_cast<float>(value));
      break;
    case DType::e4m3:
      static_cast<uint8_t*>(data)[offset] = float_to_e4m3(static_cast<float>(value));
      break;
    case DType::e5m2:
      static_cast<uint8_t*>(data)[offset] = float_to_e5m2(static_cast<float>(value));
      break;
    case DType::boolean:
      static_cast<uint8_t*>(data)[offset] = value != 0 ? 1 : 0;
      break;
    case DType::i32:
      static_cast<int32_t*>(data)[offset] = static_cast<int32_t>(value);
      break;
    default:
      static_cast<double*>(data)[offset] = value;
  }
}

/// `value` after a trip through `dtype`.
ATTN_HD inline double round_to(DType dtype, double value) {
  switch (dtype) {
    case DType::f32:
      return static_cast<float>(value);
    case DType::f16:
      return f16_to_float(float_to_f16(static_cast<float>(value)));
    case DType::bf16:
      return bf16_to_float(float_to_bf16(static_cast<float>(value)));
    case DType::e4m3:
      return e4m3_to_float(float_to_e4m3(static_cast<float>(value)));
    case DType::e5m2:
      return e5m2_to_float(float_to_e5m2(static_cast<float>(value)));
    default:
      return value;
  }
}

}  // namespace attn
