#pragma once

#include <cuda_runtime_api.h>

#include <limits>

#include "kernels/common/geometry.hpp"
#include "kernels/common/variants.hpp"

namespace attn::kernels {

/// Bytes in one vector access.
inline constexpr int kVectorBytes = 16;

/// A tensor whose columns are adjacent. Strides count elements.
struct View {
  void* data = nullptr;
  int64_t batch_stride = 0, head_stride = 0, row_stride = 0;

  static View of(const AttnTensor* tensor) {
    if (tensor == nullptr) return {};
    return {tensor->data, tensor->stride[0], tensor->stride[1], tensor->stride[2]};
  }
  ATTN_HD int64_t offset(int64_t batch, int64_t head, int64_t row) const {
    return batch * batch_stride + head * head_stride + row * row_stride;
  }
  template <class T>
  ATTN_HD T* at(int64_t batch, int64_t head, int64_t row) const {
    return static_cast<T*>(data) + offset(batch, head, row);
  }
};

inline void check_cuda(cudaError_t error) {
  if (error == cudaSuccess) return;
  const AttnStatus status = error == cudaErrorMemoryAllocation         ? ATTN_UNDECIDED
                            : error == cudaErrorNoKernelImageForDevice ? ATTN_REFUSED
                                                                       : ATTN_ERROR;
  throw Stop(status, cudaGetErrorString(error));
}

inline int compute_major(const AttnCall& call) {
  int major = 0;
  check_cuda(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, call.device_index));
  return major;
}

/// Refuses a 16-bit tensor whose rows cannot be read as whole, aligned vectors.
inline void require_vector_rows(const AttnTensor* tensor) {
  if (tensor == nullptr || std::count(tensor->size, tensor->size + 4, 0) != 0) return;
  refuse_unless(tensor->stride[3] == 1, "the column stride must be 1");
  auto bytes = reinterpret_cast<uintptr_t>(tensor->data);
  for (int axis = 0; axis < 3; ++axis) bytes |= tensor->size[axis] > 1 ? tensor->stride[axis] * 2 : 0;
  refuse_unless(bytes % kVectorBytes == 0, "every row must be aligned to 16 bytes");
}

/// What the GPU kernels need alike.
inline void require_16_bit_call(const AttnCall& call) {
  refuse_unless(call.q->dtype == ATTN_F16 || call.q->dtype == ATTN_BF16, "the dtype must be fp16 or bf16");
  refuse_unless(call.v_dim == call.head_dim, "V must have the head size of Q and K");
  // Sums of a few lengths are taken in 32 bits.
  refuse_unless(std::max({call.q_len, call.kv_len, call.heads}) <= 1 << 28,
                "lengths and head counts must be at most 2^28");
  for (const AttnTensor* tensor : {call.q, call.k, call.v, call.out}) require_vector_rows(tensor);
}

/// Launches on a one-dimensional grid, since the other two dimensions end at 65,535.
template <class Params>
void launch(void (*kernel)(Params), int64_t blocks, int threads, int shared_bytes, void* stream,
            Params params) {
  if (blocks == 0) return;
  refuse_unless(blocks <= std::numeric_limits<int32_t>::max(), "the call needs 2^31 or more thread blocks");
  const auto* function = reinterpret_cast<const void*>(kernel);
  check_cuda(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  void* arguments[] = {&params};
  check_cuda(cudaLaunchKernel(function, dim3(blocks), dim3(threads), arguments, shared_bytes,
                              static_cast<cudaStream_t>(stream)));
}

}  // namespace attn::kernels
