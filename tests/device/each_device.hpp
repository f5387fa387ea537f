#pragma once

#include <gtest/gtest.h>

#include "device/device.hpp"
#include "tests/gpu.hpp"

namespace attn {

/// Runs a test on the device that the parameter names.
class OnDevice : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    const DeviceId id = parse_device(GetParam());
    if (id.is_cuda() && cuda_device_count() == 0) return skip_for_lack_of_gpu();
    device = open_device(id);
  }

  /// A dense copy of a host tensor on the device.
  Tensor place(const Tensor& host) {
    Tensor tensor = device->make_tensor(host.view.dtype, host.view.size);
    device->copy_from_host(tensor.view, host.view);
    return tensor;
  }

  std::unique_ptr<Device> cpu = open_device({});
  std::unique_ptr<Device> device;
};

inline std::string device_name(const testing::TestParamInfo<const char*>& info) { return info.param; }

}  // namespace attn
