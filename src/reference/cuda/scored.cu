#include "reference/cuda/kernels.cuh"

namespace attn::reference::cuda {

template struct Sweeps<Variant::scored>;

}  // namespace attn::reference::cuda
