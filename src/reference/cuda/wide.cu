#include "reference/cuda/kernels.cuh"

namespace attn::reference::cuda {

template void Sweeps<Variant::wide>::find_normalisers(const Call&, const Plan&, cudaStream_t);
template void Sweeps<Variant::wide>::sum_out(const Call&, const Plan&, cudaStream_t);

}  // namespace attn::reference::cuda
