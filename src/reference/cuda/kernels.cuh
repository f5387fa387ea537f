#pragma once

// The kernels that sweep, and their launches. Each variant is compiled in a file of its own.

#include "reference/cuda/sweep.cuh"

namespace attn::reference::cuda {

template <class Walk>
__device__ typename Walk::Memory& memory_of() {
  extern __shared__ uint4 memory[];
  return *reinterpret_cast<typename Walk::Memory*>(memory);
}

/// Eight warps fill a processor's registers.
template <Variant kVariant>
inline constexpr int kBlockSize = WalkOf<kVariant, Target::out>::Seat::kThreads;
template <Variant kVariant>
inline constexpr int kBlocksTogether = 256 / kBlockSize<kVariant>;

/// The largest score of each row and its sum of p. The grid is (tiles of queries, splits, layers).
template <Variant kVariant>
__global__ void __launch_bounds__(kBlockSize<kVariant>, kBlocksTogether<kVariant>)
    normaliser_kernel(const __grid_constant__ Call call, const __grid_constant__ Plan plan) {
  using Walk = WalkOf<kVariant, Target::out, false>;
  auto& shared = memory_of<Walk>();
  RowSums sums[2];
  Walk walk(call, plan, shared, blockIdx.y, plan.splits, blockIdx.z);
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
    walk.advance();
  }
  const RowSums total = gather_row_sums(shared.weights, sums);
  const Task& task = shared.task;
  if (threadIdx.x < task.owners.size()) {
    plan.normalisers[blockIdx.y * plan.total.row[0] + task.first_row[0] + task.owners.begin + threadIdx.x] =
        total;
  }
}

/// The grid is (tiles of queries, splits, layers).
template <Variant kVariant>
__global__ void __launch_bounds__(kBlockSize<kVariant>, kBlocksTogether<kVariant>)
    out_kernel(const __grid_constant__ Call call, const __grid_constant__ Plan plan) {
  Sweep<kVariant, Target::out>(call, plan, memory_of<WalkOf<kVariant, Target::out>>(), blockIdx.y, blockIdx.z)
      .run();
}

/// The grid is (tiles of queries, 1, chunks of columns).
template <Variant kVariant>
__global__ void __launch_bounds__(kThreads, 2)
    dq_kernel(const __grid_constant__ Call call, const __grid_constant__ Plan plan) {
  Sweep<kVariant, Target::dq>(call, plan, memory_of<WalkOf<kVariant, Target::dq>>(), 0, blockIdx.z).run();
}

/// The grid is (tiles of keys, dk and dv, chunks of columns).
template <Variant kVariant>
__global__ void __launch_bounds__(kThreads, 2)
    dk_dv_kernel(const __grid_constant__ Call call, const __grid_constant__ Plan plan) {
  constexpr bool kLinked = kHasClusters && !runs_programs(kVariant);
  using Walk = WalkOf<kVariant, Target::dk>;
  if (blockIdx.z >= Walk::layers_for(blockIdx.y == 0 ? call.head_dim : call.v_dim)) return;
  auto& shared = memory_of<Walk>();
  if (blockIdx.y == 0) {
    Sweep<kVariant, Target::dk, kLinked ? LinkEnd::receiver : LinkEnd::none>(call, plan, shared, 0,
                                                                             blockIdx.z)
        .run();
  } else {
    Sweep<kVariant, Target::dv, kLinked ? LinkEnd::sender : LinkEnd::none>(call, plan, shared, 0, blockIdx.z)
        .run();
  }
}

template <Variant kVariant, Target kTarget>
void launch_sweep(Kernel kernel, int side_by_side, int columns, const Call& call, const Plan& plan,
                  cudaStream_t stream, bool clustered = false) {
  using Walk = WalkOf<kVariant, kTarget>;
  static_assert(sizeof(typename Walk::Memory) <= kMostSharedBytes);
  const dim3 grid(plan.total.tile[keys_own(kTarget)], side_by_side, Walk::layers_for(columns));
  launch(kernel, grid, sizeof(typename Walk::Memory), call, plan, stream, kBlockSize<kVariant>, clustered);
}

template <Variant kVariant>
void Sweeps<kVariant>::find_normalisers(const Call& call, const Plan& plan, cudaStream_t stream) {
  launch_sweep<kVariant, Target::out>(normaliser_kernel<kVariant>, plan.splits, 1, call, plan, stream);
}

template <Variant kVariant>
void Sweeps<kVariant>::sum_out(const Call& call, const Plan& plan, cudaStream_t stream) {
  launch_sweep<kVariant, Target::out>(out_kernel<kVariant>, plan.splits, call.v_dim, call, plan, stream);
}

template <Variant kVariant>
void Sweeps<kVariant>::find_gradients(const Call& call, const Plan& plan, cudaStream_t stream) {
  launch_sweep<kVariant, Target::dq>(dq_kernel<kVariant>, 1, call.head_dim, call, plan, stream);
  launch_sweep<kVariant, Target::dk>(
      dk_dv_kernel<kVariant>, 2, greater(call.head_dim, call.v_dim), call, plan, stream,
      !runs_programs(kVariant) && was_built_with_clusters(dk_dv_kernel<kVariant>));
}

}  // namespace attn::reference::cuda
