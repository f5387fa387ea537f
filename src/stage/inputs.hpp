#pragma once

#include "core/trial.hpp"
#include "device/device.hpp"
#include "io/saved_case.hpp"

namespace attn {

/// Writes the values of cases. It keeps the last saved tensors that it read.
class InputWriter {
 public:
  /// Fills those of `tensors` that are inputs, index tables included.
  void write(Device& device, const Case& subject, const Tensors& tensors);

 private:
  const SavedCase& read(const Source& source);

  std::optional<Source> source_;
  SavedCase saved_;
};

/// A copy of some tensors, to write back after they were overwritten.
class Snapshot {
 public:
  Snapshot(Device& device, const Tensors& tensors, std::span<const Role> roles);
  /// Both are queued on the current stream.
  void take() const;
  void restore() const;

 private:
  Device& device_;
  std::vector<std::pair<TensorView, Tensor>> copies_;
};

/// A dense tensor that stores each broadcast axis of `like` once, and has its size.
Tensor make_like(Device& device, const TensorView& like, DType dtype);

}  // namespace attn
