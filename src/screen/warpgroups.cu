// The sweeps for sm_90: TMA loads, and four warps multiply together by wgmma, beside their other work.

#include "screen/sweep.cuh"

namespace attn::screening {
namespace {

#define ATTN_4(i) "+f"(c.at[i]), "+f"(c.at[(i) + 1]), "+f"(c.at[(i) + 2]), "+f"(c.at[(i) + 3])
#define ATTN_16(i) ATTN_4(i), ATTN_4((i) + 4), ATTN_4((i) + 8), ATTN_4((i) + 12)
#define ATTN_32(i) ATTN_16(i), ATTN_16((i) + 16)
#define ATTN_LOW                                                                                            \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%" \
  "28,%29,%30,%31"
#define ATTN_HIGH                                                                                            \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57," \
  "%58,%59,%60,%61,%62,%63"
#define ATTN_WGMMA(shape, operands, ...)                                                          \
  if constexpr (kIsHalf<T>) {                                                                     \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " operands : __VA_ARGS__);   \
  } else {                                                                                        \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 " operands : __VA_ARGS__); \
  }

/// The address, the distances between panels and between groups of 8 rows, and the swizzle.
__device__ uint64_t descriptor(uint32_t address, int ahead) {
  constexpr uint32_t kHigh = 8 * kRowBytes / 16 | 1U << 30;
  return bits_as<uint64_t>(uint2{address / 16 + (ahead / 16 | kPanelBytes / 16 << 16), kHigh});
}

struct Warpgroups {
  static constexpr bool kOverlaps = true;
  static constexpr int kArrivals = 1;

  __device__ static void begin_loads(uint32_t barrier, int bytes) {
    if (lane() != 0) return;
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
  }
  __device__ static void load(uint32_t to, const void* from, int bytes, uint32_t barrier) {
    if (lane() != 0) return;
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
        "l"(from), "r"(bytes), "r"(barrier)
        : "memory");
  }
  __device__ static void end_loads(uint32_t /*barrier*/) { __syncwarp(); }
  __device__ static void publish_barriers() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

  __device__ static void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
  __device__ static void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
  template <int kPending>
  __device__ static void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  }

  template <class T, int kWidth>
  __device__ __forceinline__ static void multiply_rows(Fragment<kTile>& c, uint32_t owners, uint32_t others) {
#pragma unroll
    for (int step = 0; step < kWidth / 16; ++step) {
      const int ahead = piece_offset(0, 2 * step);
      if (step == 0) {
        rows_step<T, 0>(c, descriptor(owners, 0), descriptor(others, 0));
      } else {
        rows_step<T, 1>(c, descriptor(owners, ahead), descriptor(others, ahead));
      }
    }
  }

  template <class T, int kWidth>
  __device__ __forceinline__ static void multiply_weights(Fragment<kWidth>& c, const Weights& weights,
                                                          uint32_t operand, bool adds) {
#pragma unroll
    for (int step = 0; step < kTile / 16; ++step) {
      const uint64_t b = descriptor(operand, 16 * step * kRowBytes);
      if (adds || step > 0) {
        weights_step<T, 1>(c, &weights[4 * step], b);
      } else {
        weights_step<T, 0>(c, &weights[4 * step], b);
      }
    }
  }

 private:
  template <class T, int kAdds>
  __device__ __forceinline__ static void rows_step(Fragment<kTile>& c, uint64_t a, uint64_t b) {
    ATTN_WGMMA("m64n64k16", "{" ATTN_LOW "}, %32, %33, %34, 1, 1, 0, 0;", ATTN_32(0) : "l"(a), "l"(b),
               "n"(kAdds))
  }

  template <class T, int kAdds, int kWidth>
  __device__ __forceinline__ static void weights_step(Fragment<kWidth>& c, const uint32_t* a, uint64_t b) {
    if constexpr (kWidth == 64) {
      ATTN_WGMMA("m64n64k16", "{" ATTN_LOW "}, {%32,%33,%34,%35}, %36, %37, 1, 1, 1;", ATTN_32(0) : "r"(a[0]),
                 "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(kAdds))
    } else {
      ATTN_WGMMA("m64n128k16", "{" ATTN_LOW "," ATTN_HIGH "}, {%64,%65,%66,%67}, %68, %69, 1, 1, 1;",
                 ATTN_32(0), ATTN_32(32) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(kAdds))
    }
  }
};

}  // namespace

void sweep_with_warpgroups(Target pass, const Call& call, const Job& job, const Card& card) {
  launch_sweep<Warpgroups>(pass, call, job, card);
}

}  // namespace attn::screening
