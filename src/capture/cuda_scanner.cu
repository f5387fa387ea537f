// The scanner of a GPU. A pass costs three launches on the program's stream: inputs, results and the
// decision.

#include <map>

#include "capture/scanner.hpp"
#include "core/error.hpp"
#include "device/cuda_api.hpp"

namespace attn::capture {
namespace {

using gpu::InContext;
using gpu::require;

constexpr int kThreads = 256;
constexpr int kBlocksPerProcessor = 4;
constexpr int kMostTargets = 14;
constexpr int kSettleThreads = 1024;

/// Each target has a run of blocks to itself, so that one launch reads them all at once.
struct ScanPlan {
  Target targets[kMostTargets];
  rules::Place steps[kMostTargets];
  int first_block[kMostTargets + 1];
};

// Older toolkits take no more than this as a kernel's parameters.
static_assert(sizeof(ScanPlan) <= 4080 && sizeof(Briefing) <= 4080);

__device__ void add_bad_elements(Sight& total, const Sight& own) {
  if (!own.is_bad()) return;
  atomicAdd(&total.nans, own.nans);
  atomicAdd(&total.infinities, own.infinities);
  atomicMax(&total.inverted_first, own.inverted_first);
}

__global__ void __launch_bounds__(kThreads, kBlocksPerProcessor)
    scan_targets(const __grid_constant__ ScanPlan plan, Sights* sights) {
  int i = 0;
  while (blockIdx.x >= plan.first_block[i + 1]) ++i;
  const Target& target = plan.targets[i];
  const int blocks = plan.first_block[i + 1] - plan.first_block[i];
  const int first = (blockIdx.x - plan.first_block[i]) * kThreads + threadIdx.x;
  const Sight own = scan_share(target, {first, target.walk.packets, blocks * kThreads, plan.steps[i]});

  Sight& total = (*sights)[target.role];
  unsigned long long hash = own.hash;
  for (int distance = 16; distance > 0; distance /= 2) hash += __shfl_down_sync(~0U, hash, distance);
  const unsigned peak = __reduce_max_sync(~0U, own.peak_bits);
  __shared__ unsigned long long hashes[kThreads / 32];
  __shared__ unsigned peaks[kThreads / 32];
  if (threadIdx.x % 32 == 0) {
    hashes[threadIdx.x / 32] = hash;
    peaks[threadIdx.x / 32] = peak;
  }
  __syncthreads();  // Thread 0 reads what the other warps wrote.
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < kThreads / 32; ++warp) {
      hash += hashes[warp];
      peaks[0] = max(peaks[0], peaks[warp]);
    }
    atomicAdd(&total.hash, hash);
    atomicMax(&total.peak_bits, peaks[0]);
  }
  add_bad_elements(total, own);
}

__device__ void post(uint64_t status, const Briefing& call, Mailbox& mailbox) {
  if (!call.is_recorded) return void(*static_cast<volatile uint64_t*>(&mailbox.status[call.slot]) = status);
  const Trouble trouble = trouble_in(status);
  if ((status & Mailbox::kHasEvidence) != 0) {
    *static_cast<volatile uint32_t*>(&mailbox.replayed[static_cast<int>(trouble)]) = call.slot + 1;
  } else if (trouble != Trouble::none && trouble < Trouble::scaled_input) {
    atomicAdd(&mailbox.replays.later, 1);
  }
  atomicAdd(&mailbox.replays.passes[call.backward ? 1 : 0], 1);
}

/// One block, so that deciding and copying need no second launch. A copy is slow, but a run makes only a few.
__global__ void __launch_bounds__(kSettleThreads)
    settle_call(const __grid_constant__ Briefing call, Ledger* ledger, Mailbox* mailbox) {
  __shared__ Sight sights[kRoleCount];
  __shared__ uint64_t status;
  const Sights& all = *reinterpret_cast<const Sights*>(sights);
  if (threadIdx.x < kRoleCount) {
    Sight& sight = ledger->sights[call.slot].items[threadIdx.x];
    sights[threadIdx.x] = sight;
    sight = {};
  }
  __syncthreads();  // Thread 0 reads all the sights.
  if (__syncthreads_or(threadIdx.x == 0 && is_troubled(all, call, *ledger))) {
    call.look.take(call.extract.tensors, all[Role::out], true, threadIdx.x, kSettleThreads,
                   [&](Role role, const Sight& own) {
                     Sight& total = sights[static_cast<int>(role)];
                     atomicMax(&total.peak_bits, own.peak_bits);
                     add_bad_elements(total, own);
                   });
    __syncthreads();  // And does so again.
  }
  if (threadIdx.x == 0) status = decide(all, call, *ledger, *mailbox);
  __syncthreads();  // All read the status and the evidence.
  if ((status & Mailbox::kHasEvidence) != 0) {
    const Evidence& evidence = mailbox->evidence[static_cast<int>(trouble_in(status))];
    const Selection selection = evidence.selection;
    if (selection.extent != Extent::nothing) {
      call.extract.copy(selection, mailbox->arena() + evidence.offset, threadIdx.x / 32, kSettleThreads / 32,
                        threadIdx.x % 32, 32);
    }
    __threadfence_system();
    __syncthreads();  // The host must find the copy whole when it sees the status.
  }
  if (threadIdx.x == 0) post(status, call, *mailbox);
}

/// While another thread records a graph, allocating or waiting would otherwise spoil its recording.
class BesideRecordings {
 public:
  BesideRecordings() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  BesideRecordings(const BesideRecordings&) = delete;
  BesideRecordings& operator=(const BesideRecordings&) = delete;
  ~BesideRecordings() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

CUcontext context_of(int index) {
  static std::mutex mutex;
  static auto& contexts = *new std::map<int, CUcontext>;
  const std::lock_guard lock(mutex);
  CUcontext& context = contexts[index];
  if (context == nullptr) context = gpu::primary_context(index);
  return context;
}

class CudaScanner final : public AsyncScanner {
 public:
  CudaScanner(int index, int64_t cap) : AsyncScanner(cap), context_(context_of(index)) {
    const InContext scope(context_);
    const BesideRecordings beside;
    int major = 0;
    require(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, index), "asking about the GPU");
    if (major < 8) throw Inconclusive("the GPU is older than sm_80, which the GPU code needs");
    require(cudaDeviceGetAttribute(&processors_, cudaDevAttrMultiProcessorCount, index),
            "asking about the GPU");
    cudaStream_t stream = nullptr;
    require(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "making a stream");
    own_stream_ = gpu::Stream(stream, {context_});
    void* ledger = nullptr;
    require(cudaMalloc(&ledger, sizeof(Ledger)), "allocating the scans' records");
    ledger_ = gpu::DeviceMemory(ledger, {context_});
    require(cudaMemsetAsync(ledger, 0, sizeof(Ledger), stream), "clearing the scans' records");
    require(cudaStreamSynchronize(stream), "clearing the scans' records");
    if (!expose(reinterpret_cast<std::byte*>(mailbox()), sizeof(Mailbox))) {
      throw Inconclusive("the GPU cannot write to host memory");
    }
  }

  ~CudaScanner() override {
    const InContext scope(context_);
    const BesideRecordings beside;
    ledger_.reset();  // Waits for the kernels that still use the pinned pages.
    pinned_.clear();
  }

  bool is_alive() override {
    const InContext scope(context_);
    const BesideRecordings beside;
    const cudaError_t status = cudaStreamSynchronize(own_stream_.get());
    cudaGetLastError();
    return status == cudaSuccess;
  }

  std::weak_ptr<void> life_of_graph(void* stream) override {
    const InContext scope(context_);
    const BesideRecordings beside;
    cudaStreamCaptureStatus status{};
    cudaGraph_t graph = nullptr;
    require(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(stream), &status, nullptr, &graph),
            "asking about a graph");
    using Life = std::shared_ptr<void>;
    auto life = std::make_unique<Life>(std::make_shared<char>());
    const std::weak_ptr<void> watcher = *life;
    cudaUserObject_t object = nullptr;
    require(cudaUserObjectCreate(
                &object, life.get(), [](void* kept) { delete static_cast<Life*>(kept); }, 1,
                cudaUserObjectNoDestructorSync),
            "following a graph");
    std::ignore = life.release();
    require(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove), "following a graph");
    return watcher;
  }

  void drain() override {
    const InContext scope(context_);
    const BesideRecordings beside;
    cudaDeviceSynchronize();
    cudaGetLastError();
  }

 private:
  Ledger* ledger() const { return static_cast<Ledger*>(ledger_.get()); }

  void scan(std::span<const Target> targets, int slot, void* stream) override {
    // Other packets are read element by element.
    const auto work = [](const Target& target) {
      return target.walk.packets * (target.is_plain() ? size_of(target.view.dtype) : 8);
    };
    if (targets.size() > kMostTargets) throw Inconclusive("a call has more tensors than one scan takes");
    int64_t total = 0;
    for (const Target& target : targets) total += work(target);
    // One wave: all blocks run at once, and end together.
    const int64_t spare = processors_ * kBlocksPerProcessor - std::ssize(targets);
    ScanPlan plan{};
    for (size_t i = 0; i < targets.size(); ++i) {
      const rules::Walk& walk = targets[i].walk;
      const int64_t blocks = std::min(1 + std::max<int64_t>(spare, 0) * work(targets[i]) / total,
                                      ceil_div(walk.packets, kThreads));
      plan.targets[i] = targets[i];
      plan.steps[i] = walk.place_of(blocks * kThreads);
      plan.first_block[i + 1] = plan.first_block[i] + static_cast<int>(blocks);
    }
    const InContext scope(context_);
    scan_targets<<<plan.first_block[targets.size()], kThreads, 0, static_cast<cudaStream_t>(stream)>>>(
        plan, ledger()->sights + slot);
    require(cudaGetLastError(), "launching a scan");
  }

  void settle(const Briefing& briefing, void* stream) override {
    const InContext scope(context_);
    settle_call<<<1, kSettleThreads, 0, static_cast<cudaStream_t>(stream)>>>(briefing, ledger(), mailbox());
    require(cudaGetLastError(), "launching a scan");
  }

  bool expose(std::byte* pages, int64_t bytes) override {
    const InContext scope(context_);
    const BesideRecordings beside;
    void* on_device = nullptr;
    if (cudaHostRegister(pages, bytes, cudaHostRegisterMapped) == cudaSuccess) {
      pinned_.emplace_back(pages, Pinned::deleter_type{context_});
      cudaHostGetDevicePointer(&on_device, pages, 0);
    }
    cudaGetLastError();
    return on_device == pages;
  }

  using Pinned = gpu::Handle<void*, cudaHostUnregister>;
  CUcontext context_;
  int processors_ = 0;
  gpu::Stream own_stream_;
  gpu::DeviceMemory ledger_;
  std::vector<Pinned> pinned_;
};

}  // namespace

std::unique_ptr<AsyncScanner> make_cuda_scanner(int index, int64_t cap) {
  return std::make_unique<CudaScanner>(index, cap);
}

bool is_cuda_recording(int index, void* stream) {
  const InContext scope(context_of(index));
  cudaStreamCaptureStatus recording = cudaStreamCaptureStatusNone;
  const cudaError_t status = cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &recording);
  cudaGetLastError();
  // The error means that this is the legacy stream, and that one which it waits for is recording.
  return status == cudaErrorStreamCaptureImplicit ||
         (status == cudaSuccess && recording != cudaStreamCaptureStatusNone);
}

}  // namespace attn::capture
