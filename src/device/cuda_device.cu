#include <map>
#include <utility>

#include "core/error.hpp"
#include "device/backends.hpp"
#include "device/cuda_kernels.cuh"
#include "device/cuda_memory.hpp"
#include "device/tensor_operations.hpp"

namespace attn {
namespace gpu {
namespace {

constexpr int kOldestMajor = 8;
constexpr int kMostBlocksPerProcessor = 2048 / kThreads;
constexpr int64_t kLargestState = sizeof(rules::CompareState);

uint64_t to_nanoseconds(double seconds) { return static_cast<uint64_t>(std::max(seconds, 0.0) * 1e9); }

class CudaDevice final : public rules::TensorOperations<CudaDevice> {
 public:
  // Inside a caller's process, memory that we keep is memory that its model lacks.
  CudaDevice(int index, std::optional<void*> callers_stream)
      : index_(index),
        context_(primary_context(index)),
        processors_(attribute(cudaDevAttrMultiProcessorCount, index)),
        memory_(index, context_, callers_stream ? int64_t{256} << 20 : int64_t{4} << 30) {
    if (!callers_stream) require(cudaSetDevice(index), "opening the GPU");
    const InContext scope(context_);
    current_ = callers_stream ? static_cast<cudaStream_t>(*callers_stream) : ensure(own_, cudaStreamDefault);
    void* states = nullptr;
    require(cudaHostAlloc(&states, states_bytes(), cudaHostAllocMapped), "allocating pinned memory");
    states_ = PinnedMemory(states, {context_});
  }

  template <class Rule>
  typename Rule::State run(const rules::Walk& walk, const Rule& rule) {
    using State = typename Rule::State;
    static_assert(sizeof(State) <= kLargestState);
    const InContext scope(context_);
    const auto kernel = walk.whole ? apply_rule<true, Rule> : apply_rule<false, Rule>;
    int64_t blocks = ceil_div(walk.packets, kThreads);
    if (blocks > processors_)
      blocks = std::min(blocks, resident_blocks(reinterpret_cast<const void*>(kernel)));
    auto* states = static_cast<State*>(states_.get());
    kernel<<<blocks, kThreads, 0, current_>>>(walk, rule, walk.place_of(blocks * kThreads), states);
    require(cudaGetLastError(), "launching a tensor operation");
    State total;
    if constexpr (!std::is_empty_v<State>) {
      wait();
      for (int64_t block = 0; block < blocks; ++block) total.merge(states[block]);
    }
    return total;
  }

  template <class Rule>
  std::vector<typename Rule::State> run_each(const std::vector<rules::Errand<Rule>>& errands) {
    using State = typename Rule::State;
    using Item = typename Errands<Rule>::Item;
    constexpr size_t kBlocks = 8;
    if (errands.size() * kBlocks * sizeof(State) > states_bytes()) return run_in_turn(errands);
    const InContext scope(context_);
    auto* states = static_cast<State*>(states_.get());
    for (size_t first = 0; first < errands.size(); first += Errands<Rule>::kMost) {
      const size_t count = std::min<size_t>(errands.size() - first, Errands<Rule>::kMost);
      Errands<Rule> some{};
      for (size_t i = 0; i < count; ++i) {
        const rules::Errand<Rule>& errand = errands[first + i];
        new (some.items + i * sizeof(Item)) Item{errand, errand.walk.place_of(kBlocks * kThreads)};
      }
      apply_rules<<<dim3(kBlocks, count), kThreads, 0, current_>>>(some, states + first * kBlocks);
      require(cudaGetLastError(), "launching a tensor operation");
    }
    wait();
    std::vector<State> totals(errands.size());
    for (size_t i = 0; i < errands.size() * kBlocks; ++i) totals[i / kBlocks].merge(states[i]);
    return totals;
  }

  DeviceId id() const override { return {DeviceId::Kind::cuda, index_}; }
  std::string description() const override {
    cudaDeviceProp properties{};
    int version = 0;
    require(cudaGetDeviceProperties(&properties, index_), "asking about the GPU");
    require(cudaDriverGetVersion(&version), "asking about the driver");
    return std::string(properties.name) + " (sm_" + std::to_string(properties.major * 10 + properties.minor) +
           ", driver " + std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10) + ")";
  }
  int64_t free_memory() override {
    const InContext scope(context_);
    return memory_.free_bytes();
  }

  Buffer allocate(int64_t bytes) override {
    const InContext scope(context_);
    void* memory = memory_.take(bytes, recording_ != nullptr ? recording_->outer_stream : current_);
    return {static_cast<std::byte*>(memory), [this, bytes](std::byte* data) { release(data, bytes); }};
  }
  Buffer allocate_exact(int64_t bytes) override {
    const InContext scope(context_);
    const std::shared_ptr<void> memory = memory_.allocate_exact(bytes);
    return std::static_pointer_cast<std::byte>(memory);
  }
  int64_t page_size() const override { return memory_.page_size(); }
  std::unique_ptr<AddressRange> reserve(int64_t bytes) override {
    const InContext scope(context_);
    return memory_.reserve(bytes);
  }
  bool is_mapped(const void* data, int64_t bytes) override {
    const InContext scope(context_);
    return memory_.is_mapped(data, bytes);
  }

  void upload(void* to, const void* host, int64_t bytes) override {
    transfer(to, host, bytes, cudaMemcpyHostToDevice);
  }
  void download(void* host, const void* from, int64_t bytes) override {
    transfer(host, from, bytes, cudaMemcpyDeviceToHost);
  }
  void fill(std::span<std::byte> bytes, uint8_t value) override {
    if (bytes.empty()) return;
    const InContext scope(context_);
    require(cudaMemsetAsync(bytes.data(), value, bytes.size(), current_), "filling memory");
  }

  void* stream() const override { return current_; }
  void synchronize() override {
    const InContext scope(context_);
    require(cudaDeviceSynchronize(), "waiting for the GPU");
  }

  // Waiting before and after keeps our own work, and the reuse of memory, in order across the change.
  void on_side_stream(const std::function<void()>& work) override {
    const InContext scope(context_);
    wait();
    const cudaStream_t outer = std::exchange(current_, ensure(side_, cudaStreamNonBlocking));
    const std::exception_ptr failure = attempt(work);
    const cudaError_t status = cudaStreamSynchronize(std::exchange(current_, outer));
    if (failure) std::rethrow_exception(failure);
    require(status, "waiting for the GPU");
  }

  void delay(double seconds) override {
    const InContext scope(context_);
    wait_for<<<1, 1, 0, current_>>>(to_nanoseconds(seconds));
    require(cudaGetLastError(), "launching a delay");
  }

  std::function<void()> record_graph(const std::function<void()>& work) override {
    const InContext scope(context_);
    const auto recording = std::make_shared<Recording>(current_);
    // A stream of its own, since a failed recording may leave the streams that took part unusable.
    Stream stream;
    require(cudaStreamBeginCapture(ensure(stream, cudaStreamNonBlocking), cudaStreamCaptureModeRelaxed),
            "recording a graph");
    current_ = stream.get();
    recording_ = recording.get();
    const std::exception_ptr failure = attempt(work);
    recording_ = nullptr;
    current_ = recording->outer_stream;

    cudaGraph_t recorded = nullptr;
    const bool valid = cudaStreamEndCapture(stream.get(), &recorded) == cudaSuccess;
    const Graph graph(recorded, {context_});
    if (valid && failure) std::rethrow_exception(failure);
    cudaGraphExec_t runnable = nullptr;
    if (!valid || cudaGraphInstantiate(&runnable, graph.get(), 0) != cudaSuccess) {
      cudaGetLastError();
      synchronize();  // Tells a lost context from work that cannot be recorded.
      return {};
    }
    recording->graph = RunnableGraph(runnable, {context_});
    return [this, recording] {
      const InContext replay_scope(context_);
      require(cudaGraphLaunch(recording->graph.get(), current_), "replaying a graph");
    };
  }

  void poison_shared_memory(uint8_t value) override {
    const InContext scope(context_);
    if (shared_bytes_ == 0) {
      shared_bytes_ = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, index_);
      require(cudaFuncSetAttribute(fill_shared_memory, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                   shared_bytes_),
              "asking for all shared memory");
    }
    // Two blocks for each processor, in case one is still busy when the first are dealt out.
    fill_shared_memory<<<2 * processors_, 1024, shared_bytes_, current_>>>(value * 0x01010101U,
                                                                           shared_bytes_ / 4);
    require(cudaGetLastError(), "filling shared memory");
  }

  void disturb(Disturbance disturbance, double seconds, uint64_t seed) override {
    if (disturbance == Disturbance::none) return;
    const InContext scope(context_);
    const int64_t bytes = std::max<int64_t>(2LL * attribute(cudaDevAttrL2CacheSize, index_), 32 << 20);
    if (!ballast_) ballast_ = memory_.allocate_exact(bytes);
    if (disturbance == Disturbance::cold_cache) {
      return fill({static_cast<std::byte*>(ballast_.get()), static_cast<size_t>(bytes)},
                  static_cast<uint8_t>(seed));
    }
    // Blocks of 1 to 16 warps: small ones fit beside a kernel that fills a processor, and large ones displace
    // it.
    const int blocks = 1 + processors_ / 8 + static_cast<int>(mix(seed, 0) % (processors_ * 3 / 4 + 1));
    const int threads = 32 << (mix(seed, 1) % 5);
    compete<<<blocks, threads, 0, ensure(rival_, cudaStreamNonBlocking)>>>(
        static_cast<uint4*>(ballast_.get()), bytes / sizeof(uint4), to_nanoseconds(seconds));
    require(cudaGetLastError(), "launching a competitor");
  }

 private:
  struct Recording {
    explicit Recording(cudaStream_t outer) : outer_stream(outer) {}
    cudaStream_t outer_stream;
    std::vector<Buffer> temporaries;  ///< Released while recording, and needed at each replay.
    RunnableGraph graph;
  };

  static std::exception_ptr attempt(const std::function<void()>& work) {
    try {
      work();
      return nullptr;
    } catch (...) {
      return std::current_exception();
    }
  }

  cudaStream_t ensure(Stream& stream, unsigned flags) {
    if (!stream) {
      cudaStream_t made = nullptr;
      require(cudaStreamCreateWithFlags(&made, flags), "making a stream");
      stream = Stream(made, {context_});
    }
    return stream.get();
  }

  size_t states_bytes() const { return processors_ * kMostBlocksPerProcessor * kLargestState; }
  void wait() { require(cudaStreamSynchronize(current_), "waiting for the GPU"); }

  void transfer(void* to, const void* from, int64_t bytes, cudaMemcpyKind direction) {
    if (bytes == 0) return;
    const InContext scope(context_);
    require(cudaMemcpyAsync(to, from, bytes, direction, current_), "copying memory");
    wait();
  }

  void release(std::byte* data, int64_t bytes) {
    if (recording_ != nullptr) {
      recording_->temporaries.emplace_back(data, [this, bytes](std::byte* same) { release(same, bytes); });
      return;
    }
    const InContext scope(context_);
    memory_.give_back(data, bytes, current_);
  }

  /// One full wave: every block then does the same share, and none waits for a place.
  int64_t resident_blocks(const void* kernel) {
    int& each = blocks_per_processor_[kernel];
    if (each == 0) {
      require(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, kThreads, 0), "sizing a launch");
    }
    return int64_t{std::clamp(each, 1, kMostBlocksPerProcessor)} * processors_;
  }

  int index_;
  CUcontext context_;
  int processors_;
  int shared_bytes_ = 0;
  Memory memory_;
  Stream own_;
  Stream side_;
  Stream rival_;
  cudaStream_t current_ = nullptr;
  PinnedMemory states_;
  DeviceMemory ballast_;
  Recording* recording_ = nullptr;
  std::map<const void*, int> blocks_per_processor_;
};

}  // namespace
}  // namespace gpu

int cuda_device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess) {
    cudaGetLastError();
    return 0;
  }
  int usable = 0;
  for (int index = 0; index < count; ++index) {
    usable += gpu::attribute(cudaDevAttrComputeCapabilityMajor, index) >= gpu::kOldestMajor ? 1 : 0;
  }
  return usable;
}

std::unique_ptr<Device> open_cuda_device(int index, std::optional<void*> stream) {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    cudaGetLastError();
    int version = 0;
    cudaDriverGetVersion(&version);
    throw Inconclusive(std::string("no usable GPU: ") +
                       (version == 0 ? "no NVIDIA driver is installed" : cudaGetErrorString(status)));
  }
  const std::string name = name_of(DeviceId{DeviceId::Kind::cuda, index});
  if (index >= count) {
    throw Inconclusive("there is no GPU " + name + ": the last is cuda:" + std::to_string(count - 1));
  }
  if (gpu::attribute(cudaDevAttrComputeCapabilityMajor, index) < gpu::kOldestMajor) {
    throw Inconclusive(name + " is older than sm_80, which the GPU code needs");
  }
  return std::make_unique<gpu::CudaDevice>(index, stream);
}

}  // namespace attn
