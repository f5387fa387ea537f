#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "core/distribution.hpp"
#include "device/measures.hpp"

namespace attn {

struct DeviceId {
  enum class Kind { cpu, cuda };  ///< The values are those of the plug-in header.
  Kind kind = Kind::cpu;
  int index = 0;

  bool operator==(const DeviceId&) const = default;
  bool is_cuda() const { return kind == Kind::cuda; }
};

/// "cpu", "cuda" or "cuda:N". Throws InputError.
DeviceId parse_device(std::string_view text);
std::string name_of(DeviceId device);

/// Device memory, aligned to 256 bytes. It must not outlive its Device.
using Buffer = std::shared_ptr<std::byte>;

/// A tensor that owns its memory.
struct Tensor {
  Buffer memory;
  TensorView view;
};

/// Reserved addresses, in which any access faults until its page is mapped. Offsets and sizes are multiples
/// of Device::page_size(). Destroy it only when no queued work uses it.
class AddressRange {
 public:
  virtual ~AddressRange() = default;
  virtual std::byte* base() const = 0;
  virtual void map(int64_t offset, int64_t bytes) = 0;
  /// Applies to all that is mapped.
  virtual void set_read_only(bool read_only) = 0;
};

/// Ways to change the timing of the launch that follows.
enum class Disturbance {
  none,
  competitor,  ///< Other work runs beside it, taking memory bandwidth and some of the processors.
  cold_cache,
};

/// Memory, a stream and whole-tensor operations, the same on the CPU and on a GPU. Operations are queued on
/// the current stream; those that return a measure wait for it. Views may have any dtype and strides, and may
/// be empty. Full memory throws Inconclusive, and a lost context DeviceFault.
class Device {
 public:
  virtual ~Device() = default;
  virtual DeviceId id() const = 0;
  /// "NVIDIA H100 80GB HBM3 (sm_90, driver 13.0)"
  virtual std::string description() const = 0;
  virtual int64_t free_memory() = 0;

  /// Cheap: released memory is reused, in stream order.
  virtual Buffer allocate(int64_t bytes) = 0;
  /// An allocation of its own, of just that size and never written, as a sanitizer needs.
  virtual Buffer allocate_exact(int64_t bytes) = 0;
  virtual int64_t page_size() const = 0;
  virtual std::unique_ptr<AddressRange> reserve(int64_t bytes) = 0;
  /// Whether all these addresses are mapped memory of this device, whoever allocated it. Never faults.
  virtual bool is_mapped(const void* data, int64_t bytes) = 0;

  /// These two have finished with the host memory when they return.
  virtual void upload(void* to, const void* host, int64_t bytes) = 0;
  virtual void download(void* host, const void* from, int64_t bytes) = 0;
  virtual void fill(std::span<std::byte> bytes, uint8_t value) = 0;
  /// For each range. One wait serves them all.
  virtual std::vector<ChangedBytes> find_changed_in(std::span<const FilledBytes> ranges) = 0;
  ChangedBytes find_changed(std::span<const std::byte> bytes, uint8_t value) {
    return find_changed_in(std::array{FilledBytes{bytes, value}})[0];
  }

  /// Between views of one size. Keeps the bits when the dtypes are equal; otherwise rounds.
  virtual void copy(const TensorView& to, const TensorView& from) = 0;
  /// to = from * factor, computed in fp32 and rounded to `to`'s dtype.
  virtual void copy_scaled(const TensorView& to, const TensorView& from, float factor) = 0;
  /// An axis of stride 0 gets the values of its position 0.
  virtual void generate(const TensorView& to, const Distribution& distribution) = 0;
  /// Sets every byte of every element, and none in the gaps.
  virtual void fill_elements(const TensorView& to, uint8_t value) = 0;
  /// The elements whose every byte is `value`.
  virtual Hits find_filled(const TensorView& tensor, uint8_t value) = 0;
  virtual NonFinite scan(const TensorView& tensor, Tolerate tolerate) = 0;
  /// Of the elements' bits and positions: the same for any strides, and on any device. 0 for a tensor that is
  /// absent or empty.
  virtual std::vector<uint64_t> hashes(std::span<const TensorView> tensors) = 0;
  uint64_t hash(const TensorView& tensor) { return hashes({&tensor, 1})[0]; }
  /// The largest absolute value. NaN does not count.
  virtual double largest(const TensorView& tensor) = 0;
  /// `range` is the largest finite value of the dtype that the result was computed in.
  virtual Comparison compare(const TensorView& actual, const Expected& expected, double range) = 0;
  virtual Difference difference(const TensorView& a, const TensorView& b) = 0;

  /// The current cudaStream_t; null on the CPU. By default it is one that synchronises with the legacy
  /// default stream, so that a kernel which ignores its stream is still ordered.
  virtual void* stream() const = 0;
  /// Waits for all streams of the device, a kernel's own included.
  virtual void synchronize() = 0;
  /// Runs `work` with a current stream that is ordered with no other. The CPU just runs it.
  virtual void on_side_stream(const std::function<void()>& work) = 0;
  /// Keeps the current stream busy for so long.
  virtual void delay(double seconds) = 0;
  /// Records what `work` queues on the current stream as a graph, and returns a function that replays it.
  /// Returns an empty one, with the device still usable, if the work cannot be recorded; the CPU never can.
  virtual std::function<void()> record_graph(const std::function<void()>& work) = 0;
  /// Fills all on-chip shared memory, which the next kernel inherits. Does nothing on the CPU.
  virtual void poison_shared_memory(uint8_t value) = 0;
  /// A competitor starts now, and ends by itself after `seconds`; `seed` varies how much it takes.
  virtual void disturb(Disturbance disturbance, double seconds, uint64_t seed) = 0;

  /// A dense tensor, not initialised.
  Tensor make_tensor(DType dtype, const Dims& size);
  /// Copies a host view into a device view of the same size, in bounded pieces, rounding if the dtypes
  /// differ.
  void copy_from_host(const TensorView& to, const TensorView& host);
  /// A dense copy in host memory.
  Tensor to_host(const TensorView& from);
};

/// Throws Inconclusive, with the reason, if there is no such GPU or the build has no CUDA. `stream` makes a
/// caller's stream the current one, for work inside the caller's process.
std::unique_ptr<Device> open_device(DeviceId id, std::optional<void*> stream = std::nullopt);
/// The GPUs of sm_80 or later; 0 without a driver. Initialises the driver, so a process must not fork after
/// it.
int cuda_device_count();
/// Runs body(i) for i in [0, count) on all the cores that this process may use, and rethrows a failure.
void parallel_for(int64_t count, const std::function<void(int64_t)>& body);

}  // namespace attn
