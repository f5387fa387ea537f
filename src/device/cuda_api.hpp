#pragma once

// The CUDA runtime and driver, with errors as exceptions and handles that release themselves.

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <memory>
#include <type_traits>

namespace attn::gpu {

/// Throws DeviceFault if the context is lost, and Inconclusive for any other error. `doing` ends the phrase
/// "while ...".
void require(cudaError_t status, const char* doing);
void require(CUresult status, const char* doing);

/// The driver's functions, found at run time so that the program starts without one.
struct Driver {
  decltype(&cuDeviceGet) get_device;
  decltype(&cuDevicePrimaryCtxRetain) retain_primary_context;
  decltype(&cuCtxPushCurrent) push_context;
  decltype(&cuCtxPopCurrent) pop_context;
  decltype(&cuMemGetAllocationGranularity) granularity;
  decltype(&cuMemAddressReserve) reserve_addresses;
  decltype(&cuMemAddressFree) free_addresses;
  decltype(&cuMemCreate) create_memory;
  decltype(&cuMemRelease) release_memory;
  decltype(&cuMemMap) map;
  decltype(&cuMemUnmap) unmap;
  decltype(&cuMemSetAccess) set_access;
  decltype(&cuMemGetAddressRange) address_range;
  decltype(&cuPointerGetAttributes) pointer_attributes;
};
const Driver& driver();

int attribute(cudaDeviceAttr name, int index);

/// The primary context of a GPU, which the runtime and PyTorch use too. It lasts as long as the process.
CUcontext primary_context(int index);

/// Makes a context current, and afterwards puts back just what was there. Switching back with cudaSetDevice
/// would create a context on GPU 0 in a thread that had none.
class InContext {
 public:
  explicit InContext(CUcontext context) : pushed_(driver().push_context(context) == CUDA_SUCCESS) {}
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;
  ~InContext() {
    CUcontext popped = nullptr;
    if (pushed_) driver().pop_context(&popped);
  }

 private:
  bool pushed_;
};

/// Releasing ignores errors: after a fault every call fails, and nothing is left to release.
template <class Pointer, cudaError_t (*kRelease)(Pointer)>
struct Releaser {
  CUcontext context = nullptr;
  void operator()(Pointer handle) const {
    const InContext scope(context);
    if (kRelease(handle) != cudaSuccess) cudaGetLastError();
  }
};
template <class Pointer, cudaError_t (*kRelease)(Pointer)>
using Handle = std::unique_ptr<std::remove_pointer_t<Pointer>, Releaser<Pointer, kRelease>>;

using Stream = Handle<cudaStream_t, cudaStreamDestroy>;
using Graph = Handle<cudaGraph_t, cudaGraphDestroy>;
using RunnableGraph = Handle<cudaGraphExec_t, cudaGraphExecDestroy>;
using MemoryPool = Handle<cudaMemPool_t, cudaMemPoolDestroy>;
using PinnedMemory = Handle<void*, cudaFreeHost>;
using DeviceMemory = Handle<void*, cudaFree>;

}  // namespace attn::gpu
