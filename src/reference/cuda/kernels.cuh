#pragma once

// The kernels that sweep, and their launches. Each variant is compiled in a file of its own.

#include "reference/cuda/sweep.cuh"

namespace attn::reference::cuda {

template <bool kKeysOwn>
__device__ Shared<kKeysOwn>& shared_memory() {
  extern __shared__ uint4 memory[];
  return *reinterpret_cast<Shared<kKeysOwn>*>(memory);
}

ATTN_HD inline int chunks_of(int columns) { return (columns + kChunk - 1) / kChunk; }

/// The largest score of each row and its sum of p. The grid is (tiles of queries, splits).
template <Variant kVariant>
__global__ void __launch_bounds__(kThreads, 2)
    normaliser_kernel(const __grid_constant__ Call call, const __grid_constant__ Plan plan) {
  Shared<false>& shared = shared_memory<false>();
  RowSums sums[2];
  Scorer<kVariant, Target::out, false> walk(call, plan, shared, blockIdx.y, plan.splits, 0);
  __syncthreads();  // All read the first tiles.
  while (!walk.done()) {
    PerPair<Score> scores;
    PerPair<double> unused;
    walk.find(scores, unused);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      double top = sums[h].top;
#pragma unroll
      for (int i = 0; i < 4; ++i) top = greater(scores[i / 2][2 * h + i % 2].value, top);
      sums[h] = {top, sums[h].p * shared.exp(sums[h].top - shift_for(top))};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sums[h].p += shared.exp(scores[i / 2][2 * h + i % 2].value - shift_for(top));
    }
    __syncthreads();  // The next tile overwrites this one.
    walk.advance([](auto strips, const auto& alongside) {
#pragma unroll
      for (int strip = 0; strip < strips; ++strip) alongside(strip);
    });
  }
  const RowSums total = gather_row_sums(shared.weights, Seat{}, sums);
  const Task& task = shared.task;
  if (threadIdx.x < task.owners.size()) {
    plan.normalisers[blockIdx.y * plan.total.row[0] + task.first_row[0] + task.owners.begin + threadIdx.x] =
        total;
  }
}

/// The grid is (tiles of queries, splits, chunks of columns).
template <Variant kVariant>
__global__ void __launch_bounds__(kThreads, 2)
    out_kernel(const __grid_constant__ Call call, const __grid_constant__ Plan plan) {
  Sweep<kVariant, Target::out>(call, plan, shared_memory<false>(), blockIdx.y, blockIdx.z).run();
}

/// The grid is (tiles of queries, 1, chunks of columns).
template <Variant kVariant>
__global__ void __launch_bounds__(kThreads, 2)
    dq_kernel(const __grid_constant__ Call call, const __grid_constant__ Plan plan) {
  Sweep<kVariant, Target::dq>(call, plan, shared_memory<false>(), 0, blockIdx.z).run();
}

/// The grid is (tiles of keys, dk and dv, chunks of columns).
template <Variant kVariant>
__global__ void __launch_bounds__(kThreads, 2)
    dk_dv_kernel(const __grid_constant__ Call call, const __grid_constant__ Plan plan) {
  constexpr bool kLinked = kHasClusters && !runs_programs(kVariant);
  if (blockIdx.z >= chunks_of(blockIdx.y == 0 ? call.head_dim : call.v_dim)) return;
  Shared<true>& shared = shared_memory<true>();
  if (blockIdx.y == 0) {
    Sweep<kVariant, Target::dk, kLinked ? LinkEnd::receiver : LinkEnd::none>(call, plan, shared, 0,
                                                                             blockIdx.z)
        .run();
  } else {
    Sweep<kVariant, Target::dv, kLinked ? LinkEnd::sender : LinkEnd::none>(call, plan, shared, 0, blockIdx.z)
        .run();
  }
}

inline void launch_sweep(Kernel kernel, int64_t tiles, int layers, int columns, const Call& call,
                         const Plan& plan, cudaStream_t stream, bool clustered = false) {
  constexpr int kBytes = greater(sizeof(Shared<false>), sizeof(Shared<true>));
  launch(kernel, dim3(tiles, layers, chunks_of(columns)), kBytes, call, plan, stream, clustered);
}

template <Variant kVariant>
void Sweeps<kVariant>::find_normalisers(const Call& call, const Plan& plan, cudaStream_t stream) {
  launch_sweep(normaliser_kernel<kVariant>, plan.total.tile[0], plan.splits, 1, call, plan, stream);
}

template <Variant kVariant>
void Sweeps<kVariant>::sum_out(const Call& call, const Plan& plan, cudaStream_t stream) {
  launch_sweep(out_kernel<kVariant>, plan.total.tile[0], plan.splits, call.v_dim, call, plan, stream);
}

template <Variant kVariant>
void Sweeps<kVariant>::find_gradients(const Call& call, const Plan& plan, cudaStream_t stream) {
  launch_sweep(dq_kernel<kVariant>, plan.total.tile[0], 1, call.head_dim, call, plan, stream);
  launch_sweep(dk_dv_kernel<kVariant>, plan.total.tile[1], 2, greater(call.head_dim, call.v_dim), call, plan,
               stream, !runs_programs(kVariant) && was_built_with_clusters(dk_dv_kernel<kVariant>));
}

}  // namespace attn::reference::cuda
