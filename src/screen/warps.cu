// The sweeps for sm_80 and later: cp.async loads, and each warp multiplies by mma.sync.

#include "screen/sweep.cuh"

namespace attn::screening {
namespace {

struct Warps {
  static constexpr bool kOverlaps = false;
  static constexpr int kArrivals = 32;

  __device__ static void begin_loads(uint32_t /*barrier*/, int /*bytes*/) {}
  __device__ static void load(uint32_t to, const void* from, int bytes, uint32_t /*barrier*/) {
#pragma unroll 4
    for (int done = lane() * kPieceBytes; done < bytes; done += 32 * kPieceBytes) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to + done),
                   "l"(static_cast<const std::byte*>(from) + done)
                   : "memory");
    }
  }
  __device__ static void end_loads(uint32_t barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
  }
  __device__ static void publish_barriers() {}

  __device__ static void begin_products() {}
  __device__ static void commit_products() {}
  template <int kPending>
  __device__ static void await_products() {}

  template <class T, int kWidth>
  __device__ __forceinline__ static void multiply_rows(Fragment<kTile>& c, uint32_t owners, uint32_t others) {
    const int owner = static_cast<int>(threadIdx.x) / 32 % 4 * 16 + lane() % 16;
    c = {};
#pragma unroll 2
    for (int step = 0; step < kWidth / 16; ++step) {
      uint32_t a[4];
      load_matrices<false>(a, owners + piece_offset(owner, 2 * step + lane() / 16));
#pragma unroll
      for (int n = 0; n < kTile / 16; ++n) {
        uint32_t b[4];
        load_matrices<false>(
            b, others + piece_offset(16 * n + lane() / 16 * 8 + lane() % 8, 2 * step + lane() / 8 % 2));
        multiply_add<T>(&c.at[8 * n], a, b);
      }
    }
  }

  template <class T, int kWidth>
  __device__ __forceinline__ static void multiply_weights(Fragment<kWidth>& c, const Weights& weights,
                                                          uint32_t operand, bool adds) {
    if (!adds) c = {};
#pragma unroll
    for (int step = 0; step < kTile / 16; ++step) {
#pragma unroll
      for (int n = 0; n < kWidth / 16; ++n) {
        uint32_t b[4];
        load_matrices<true>(b, operand + piece_offset(16 * step + lane() % 16, 2 * n + lane() / 16));
        multiply_add<T>(&c.at[8 * n], &weights[4 * step], b);
      }
    }
  }

 private:
  template <bool kTransposed>
  __device__ __forceinline__ static void load_matrices(uint32_t (&x)[4], uint32_t row) {
#define ATTN_LOAD(how)                                                                \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])                       \
               : "r"(row)                                                             \
               : "memory")
    if constexpr (kTransposed) {
      ATTN_LOAD(".trans");
    } else {
      ATTN_LOAD("");
    }
#undef ATTN_LOAD
  }

  /// 16 x 16 by 16 x 16.
  template <class T>
  __device__ __forceinline__ static void multiply_add(float* c, const uint32_t* a, const uint32_t (&b)[4]) {
#define ATTN_MMA(type)                                                             \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                 \
      : "+f"(c[4 * n]), "+f"(c[4 * n + 1]), "+f"(c[4 * n + 2]), "+f"(c[4 * n + 3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * n]), "r"(b[2 * n + 1]))
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      if constexpr (kIsHalf<T>) {
        ATTN_MMA("f16");
      } else {
        ATTN_MMA("bf16");
      }
    }
#undef ATTN_MMA
  }
};

}  // namespace

void sweep_with_warps(Target pass, const Call& call, const Job& job, const Card& card) {
  launch_sweep<Warps>(pass, call, job, card);
}

}  // namespace attn::screening
