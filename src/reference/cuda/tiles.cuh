#pragma once

// Rows of the inputs in shared memory, and the fp64 products over their columns.

#include <cuda_fp16.h>

#include "reference/cuda/instructions.cuh"
#include "reference/cuda/plan.cuh"

namespace attn::reference::cuda {

/// A word is a float or, in the lean variant, the upper half of a double: that holds any 16-bit value, and
/// costs nothing to widen. The paddings spread a fragment over all banks.
struct alignas(16) ExactTile {
  uint32_t at[kTile][kChunk + 4];
};
/// In bf16, with each row divided by its 2^exponent.
struct alignas(16) RoughTile {
  uint16_t at[kTile][kChunk + 8];
};

template <Variant kVariant>
__device__ double widen(uint32_t word) {
  if (is_lean(kVariant)) return __hiloint2double(static_cast<int>(word), 0);
  return __uint_as_float(word);
}

/// Where a thread stands in its block, and which 8 of a step's pairs it holds. Each warp has 16 x 16.
template <int kOwnerCount, int kStreamedCount>
struct Seating {
  static constexpr int kOwners = kOwnerCount;
  static constexpr int kStreamed = kStreamedCount;
  static constexpr int kHolders = kStreamed / 16;  ///< The warps that hold pairs of one owner.
  static constexpr int kThreads = kOwners * kStreamed / 8;

  int warp = threadIdx.x / 32;
  int lane = threadIdx.x % 32;
  int group = lane / 4;
  int member = lane % 4;

  __device__ int holder() const { return warp % kHolders; }
  /// Pair [n][2h + j] is of owner(h) and streamed(n, j).
  __device__ int owner(int h) const { return warp / kHolders * 16 + 8 * h + group; }
  __device__ int streamed(int n, int j) const { return holder() * 16 + 8 * n + 2 * member + j; }
};
using Seat = Seating<kTile, kTile>;
static_assert(Seat::kThreads == kThreads);

/// Over the four lanes that differ only in their member.
template <class T, class Merge>
__device__ T merge_members(T value, const Merge& merge) {
  value = merge(value, __shfl_xor_sync(~0U, value, 1));
  return merge(value, __shfl_xor_sync(~0U, value, 2));
}

template <class T>
using PerPair = T[2][4];

/// Adds the products of the seat's pairs over one strip of columns.
template <Variant kVariant>
__device__ void add_dots(PerPair<double>& dots, const Seat& seat, const ExactTile& owners,
                         const ExactTile& streamed, int strip) {
  const int row = seat.warp % 2 * 16 + seat.group;
#pragma unroll
  for (int first = 0; first < kStrip; first += 4) {
    const int column = strip * kStrip + first + seat.member;
    const double a[] = {widen<kVariant>(owners.at[seat.owner(0)][column]),
                        widen<kVariant>(owners.at[seat.owner(1)][column])};
#pragma unroll
    for (int n = 0; n < 2; ++n) multiply_add(dots[n], a, widen<kVariant>(streamed.at[row + 8 * n][column]));
  }
}

/// Calls work(strips) with a constant that covers so many columns, so that its loops unroll into one run of
/// instructions.
template <Variant kVariant, class Work>
__device__ void with_strips(int columns, const Work& work) {
  if (is_lean(kVariant) ? kVariant != Variant::narrow : columns > 2 * kStrip)
    return work(std::integral_constant<int, 4>{});
  work(std::integral_constant<int, 2>{});
}

__device__ inline void unpack(float (&values)[kPacket], const uint4& packet, DType dtype) {
  const uint32_t words[] = {packet.x, packet.y, packet.z, packet.w};
#pragma unroll
  for (int i = 0; i < kPacket; ++i) {
    const auto bits = static_cast<uint16_t>(words[i / 2] >> (i % 2 * 16));
    values[i] = dtype == DType::bf16 ? bf16_to_float(bits) : __half2float(__ushort_as_half(bits));
  }
}

/// Zeros for a row that is not read, and past the last column.
template <class Packet = uint4>
__device__ Packet packet_at(const std::byte* row, int column, int columns) {
  const bool live = row != nullptr && column < columns;
  return live ? __ldg(reinterpret_cast<const Packet*>(row + column * sizeof(uint16_t))) : Packet{};
}

/// As words of an ExactTile of the lean variant.
__device__ inline void store_upper_halves(uint32_t* words, const float (&x)[kPacket]) {
  const auto high = [&](int c) { return static_cast<uint32_t>(__double2hiint(x[c])); };
  auto* to = reinterpret_cast<uint4*>(words);
  to[0] = {high(0), high(1), high(2), high(3)};
  to[1] = {high(4), high(5), high(6), high(7)};
}

/// A thread's share of a tile of packed rows, on its way from global to shared memory: one packet of each
/// strip.
class Packets {
 public:
  static constexpr int kStrips = kChunk / kStrip;

  __device__ void fetch(int strip, const RowFacts* rows, int columns) {
    packets_[strip] = packet_at(rows[row()].data, column(strip), columns);
  }

  /// `rough` may be null.
  __device__ void store(int strip, ExactTile& exact, RoughTile* rough, const RowFacts* rows,
                        DType dtype) const {
    float x[kPacket];
    unpack(x, packets_[strip], dtype);
    if (rough != nullptr) {
      const float factor = rows[row()].inverse_size();
      const auto pair = [&](int c) { return pack_bf16(x[c] * factor, x[c + 1] * factor); };
      *reinterpret_cast<uint4*>(&rough->at[row()][column(strip)]) = {pair(0), pair(2), pair(4), pair(6)};
    }
    store_upper_halves(&exact.at[row()][column(strip)], x);
  }

 private:
  __device__ static int row() { return threadIdx.x / 4; }
  __device__ static int column(int strip) { return strip * kStrip + threadIdx.x % 4 * kPacket; }

  uint4 packets_[kStrips];
};

/// exp_negative() with half the fp64 instructions, which take their turns from the tensor cores.
struct ExpTable {
  static constexpr int kSteps = 32;
  double powers[kSteps];

  __device__ void fill() {
    if (threadIdx.x < kSteps) powers[threadIdx.x] = exp2(static_cast<double>(threadIdx.x) / kSteps);
  }
  __device__ double operator()(double x) const {
    constexpr double kRounder = 0x1.8p52;
    const double rounded = x * (kSteps * kLog2E) + kRounder;
    const double r = x - (rounded - kRounder) * (kLn2 / kSteps);
    const int steps = __double2loint(rounded);
    const double step = powers[steps & (kSteps - 1)];
    const double power = __hiloint2double(__double2hiint(step) + ((steps >> 5) << 20), __double2loint(step));
    const double series = ((((r * (1.0 / 120) + 1.0 / 24) * r + 1.0 / 6) * r + 0.5) * r + 1) * r + 1;
    // From kLeastLog to -inf, and no NaN.
    const uint32_t least = __double2hiint(kLeastLog);
    const bool vanishes = __double2hiint(x) - least <= __double2hiint(-kInfinity) - least;
    return vanishes ? 0 : power * series;
  }
};

template <DType kDType, class Element>
__device__ void load_column(ExactTile& exact, RoughTile* rough, const RowFacts* rows, int64_t offset,
                            bool live) {
  constexpr int kInFlight = 16;
#pragma unroll 1
  for (int first = 0; first < kTile; first += kInFlight) {
    Element bits[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const auto* from = reinterpret_cast<const Element*>(rows[first + i].data);
      bits[i] = live && from != nullptr ? __ldg(from + offset) : Element{};
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float x = kDType == DType::f16 ? __half2float(__ushort_as_half(bits[i]))
                                           : static_cast<float>(load(&bits[i], kDType, 0));
      exact.at[first + i][threadIdx.x] = __float_as_uint(x);
      if (rough != nullptr)
        rough->at[first + i][threadIdx.x] = pack_bf16(x * rows[first + i].inverse_size(), 0);
    }
  }
}

/// Loads kChunk columns from `first` on, for any dtype and strides. Each thread takes one column.
__device__ inline void load_chunk(ExactTile& exact, RoughTile* rough, const RowFacts* rows,
                                  const TensorView& tensor, int first) {
  static_assert(kChunk == kThreads);
  const int column = first + static_cast<int>(threadIdx.x);
  const int64_t offset = column * tensor.stride[kColumn];
  const bool live = column < tensor.size[kColumn];
  switch (tensor.dtype) {
#define ATTN_LOAD(name, Element, Word)                                          \
  case DType::name:                                                             \
    if constexpr (is_floating(DType::name) && sizeof(Element) <= sizeof(float)) \
      load_column<DType::name, Element>(exact, rough, rows, offset, live);      \
    break;
    ATTN_EACH_DTYPE(ATTN_LOAD)
#undef ATTN_LOAD
  }
}

}  // namespace attn::reference::cuda
