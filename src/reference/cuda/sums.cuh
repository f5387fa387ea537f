#pragma once

// weights @ operand: the values on the fp64 tensor cores, and their errors on the bf16 ones.
//
// The square of an error can lie far outside the range of a float. So each row of the operand is divided by a
// power of two, its weights are multiplied by the same, and each owner counts its errors in a unit of its
// own, which rises when they outgrow it.

#include "reference/cuda/tiles.cuh"

namespace attn::reference::cuda {

/// A positive number as the exponent and first 15 mantissa bits of a float, with no limit on the exponent.
/// Scaling one by a power of two is an integer addition.
struct Level {
  static constexpr int kDoubling = 1 << 15;
  static constexpr int kOne = 127 * kDoubling;
  static constexpr int kLowestUnit = -700;
  static constexpr int kHighest = kOne + 44 * kDoubling;    ///< 2^31 squares of it stay finite.
  static constexpr int kAfterRise = kOne + 16 * kDoubling;  ///< Where a new unit puts the largest error.

  /// Of x * 2^exponent.
  __device__ static int of(double x, int exponent) {
    return static_cast<int>(static_cast<uint32_t>(__double2hiint(x)) >> 5) + (exponent - 896) * kDoubling;
  }
  __device__ static float to_float(int level) { return __int_as_float(max(level, 0) << 8); }
};

/// Added to the sums of errors, in their unit: the most that underflow can have taken from them.
inline constexpr double kLostSquares = 0x1p-95;
inline constexpr double kLostBound = 0x1p-47;

/// The errors of the weights, and for dq the weights of the mean key.
enum Rough : int { kRandom, kBound, kMean, kRoughKinds };

/// The weights of a tile. The 16 x 16 pairs of a warp lie as the left factor that the lanes will read.
template <class Seat>
struct WeightTile {
  double2 exact[Seat::kThreads / 32][4][32];          ///< [warp][2n + j][lane], for both h.
  uint4 rough[kRoughKinds][Seat::kThreads / 32][32];  ///< [kind][warp][lane]

  __device__ void put(const Seat& seat, const PerPair<double>& values) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      exact[seat.warp][i][seat.lane] = {values[i / 2][i % 2], values[i / 2][2 + i % 2]};
    }
  }
  __device__ void put(const Seat& seat, int kind, const PerPair<int>& levels) {
    const auto pair = [&](int n, int h) {
      const float low = Level::to_float(levels[n][2 * h]);
      const float high = Level::to_float(levels[n][2 * h + 1]);
      return kind == kRandom ? pack_bf16(low * low, high * high) : pack_bf16(low, high);
    };
    rough[kind][seat.warp][seat.lane] = {pair(0, 0), pair(0, 1), pair(1, 0), pair(1, 1)};
  }
};

/// The right factor for errors of this kind, from two elements of the operand in bf16.
__device__ inline uint32_t rough_factor(int kind, uint32_t pair) {
  return kind == kRandom ? square_bf16(pair) : kind == kBound ? pair & 0x7fff7fffU : pair;
}

/// A thread's share of the sums of a block: its part of 8 products of 16 owners by 8 columns. `Walk` adds to
/// them, and says by owner_of(i) and column_of(i) which they are.
template <class Walk, int kKinds>
struct Sums {
  static constexpr int kCount = 32;
  /// [product][2h + j]
  double exact[8][4] = {};
  float rough[kKinds][8][4] = {};

  /// By a factor for each owner.
  __device__ void scale_values(const Walk& walk, const double* factors) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) exact[i / 4][i % 4] *= factors[walk.owner_of(i)];
  }
  __device__ void scale_errors(const Walk& walk, const float* factors) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float factor = factors[walk.owner_of(i)];
#pragma unroll
      for (int kind = 0; kind < kKinds; ++kind) rough[kind][i / 4][i % 4] *= factor;
      rough[kRandom][i / 4][i % 4] *= factor;
    }
  }

  struct Item {
    double exact;
    float rough[kKinds];
  };
  /// Calls visit(owner, column, item). The copy lets the loop stay rolled while the sums stay in registers.
  template <class Visit>
  __device__ void for_each(const Walk& walk, const Visit& visit) const {
    Item items[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      items[i].exact = exact[i / 4][i % 4];
#pragma unroll
      for (int kind = 0; kind < kKinds; ++kind) items[i].rough[kind] = rough[kind][i / 4][i % 4];
    }
#pragma unroll 4
    for (int i = 0; i < kCount; ++i) visit(walk.owner_of(i), walk.column_of(i), items[i]);
  }
};

/// Of product 4m + n, which is for the m-th 16 owners. A warp has 16 columns in each half of the chunk.
__device__ inline int first_column_of(const Seat& seat, int n) {
  return n / 2 * 64 + seat.warp * 16 + n % 2 * 8;
}

/// Adds 8 streamed rows.
template <Variant kVariant, int kColumnTiles>
__device__ void add_values(double (&sums)[8][4], const Seat& seat, const WeightTile<Seat>& weights,
                           const ExactTile& operand, int quarter) {
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    double a[2][2];
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      const double2 both = weights.exact[2 * m + quarter / 2][quarter % 2 * 2 + j][seat.lane];
      a[m][0] = both.x;
      a[m][1] = both.y;
    }
    const int row = 8 * quarter + 2 * seat.member + j;
#pragma unroll
    for (int n = 0; n < kColumnTiles; ++n) {
      const double b = widen<kVariant>(operand.at[row][first_column_of(seat, n) + seat.group]);
      multiply_add(sums[n], a[0], b);
      multiply_add(sums[4 + n], a[1], b);
    }
  }
}

/// Adds 16 streamed rows.
template <int kColumnTiles, int kKinds>
__device__ void add_errors(float (&sums)[kKinds][8][4], const Seat& seat, const WeightTile<Seat>& weights,
                           const RoughTile& operand, int step) {
  uint32_t b[kColumnTiles / 2][4];
#pragma unroll
  for (int n = 0; n < kColumnTiles; n += 2)
    load_right_factors(b[n / 2],
                       &operand.at[16 * step + seat.lane % 16][first_column_of(seat, n + seat.lane / 16)]);
#pragma unroll
  for (int kind = 0; kind < kKinds; ++kind) {
    const auto factor = [&](int n, int half) { return rough_factor(kind, b[n / 2][n % 2 * 2 + half]); };
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      const uint4 errors = weights.rough[kind][2 * m + step][seat.lane];
#pragma unroll
      for (int n = 0; n < kColumnTiles; ++n)
        multiply_add(sums[kind][4 * m + n], errors, factor(n, 0), factor(n, 1));
    }
  }
}

}  // namespace attn::reference::cuda
