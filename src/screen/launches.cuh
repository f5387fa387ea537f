#pragma once

// The screen's kernels, in the order in which they run, and what they share.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "device/cuda_api.hpp"
#include "screen/job.hpp"

namespace attn::screening {

inline constexpr const char* kDoing = "starting the screen";

struct Card {
  cudaStream_t stream;
  int processors;
  int shared_bytes;  ///< The most for one block.
};

/// Fills the tiles, the norms and the heads' extremes.
void pack_tiles(const Call& call, const Job& job, const Card& card);
/// The first needs sm_90. Out comes before dq, and dq before dk.
void sweep_with_warpgroups(Target pass, const Call& call, const Job& job, const Card& card);
void sweep_with_warps(Target pass, const Call& call, const Job& job, const Card& card);
/// Judges the doubts in fp64. The call's `out` has kWidest elements for each block, and its `lse` one.
void judge_doubts(const Call& call, const Job& job, const Card& card);
inline int doubt_blocks(const Card& card) { return 2 * card.processors; }

/// An element is cleared within this share of its allowances. Their sums are good to 1%, here and in the
/// reference.
inline constexpr float kMargin = 0.975F;

template <class T>
inline constexpr bool kIsHalf = std::is_same_v<T, __half>;

/// Calls visit(element, width). Values of fp8 are exact in bf16.
template <class Visit>
void with_tile_type(const Call& call, const Job& job, const Visit& visit) {
  const auto with_width = [&](auto element) {
    if (job.width == kWidest) return visit(element, std::integral_constant<int, kWidest>{});
    visit(element, std::integral_constant<int, kWidest / 2>{});
  };
  call.inputs[Role::q].dtype == DType::f16 ? with_width(__half{}) : with_width(__nv_bfloat16{});
}

template <class T>
__device__ uint32_t pack(float low, float high) {
  if constexpr (kIsHalf<T>) {
    return bits_as<uint32_t>(static_cast<__half2_raw>(__floats2half2_rn(low, high)));
  } else {
    return bits_as<uint32_t>(static_cast<__nv_bfloat162_raw>(__floats2bfloat162_rn(low, high)));
  }
}

template <class T>
__device__ float2 unpack(uint32_t pair) {
  if constexpr (kIsHalf<T>) {
    return __half22float2(bits_as<__half2_raw>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
  }
}

template <class T>
__device__ void unpack(float (&values)[kPieceColumns], const uint4& piece) {
  const uint32_t pairs[] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 both = unpack<T>(pairs[i]);
    values[2 * i] = both.x, values[2 * i + 1] = both.y;
  }
}

/// Over each run of kLanes lanes, all of which get the result.
template <int kLanes, class Value>
__device__ Value sum_of_lanes(Value value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(~0U, value, distance);
  return value;
}

}  // namespace attn::screening
