#include "device/driver.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include <optional>

#include "core/error.hpp"

namespace attn {
namespace {

// Values of CUresult.
constexpr int kSuccess = 0;
constexpr int kStubLibrary = 34;
constexpr int kNoDevice = 100;

/// What cuInit answers, if a driver is installed.
std::optional<int> start_driver() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  if (driver == nullptr) return std::nullopt;
  const auto initialise = reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit"));
  const int status = initialise == nullptr ? kStubLibrary : initialise(0);
  return status == kStubLibrary ? std::nullopt : std::optional(status);
}

std::string failure_of(int status) {
  return fmt::format("no usable GPU: the NVIDIA driver fails to start, with CUDA error {}", status);
}

}  // namespace

void require_sound_driver() {
  if (const int status = start_driver().value_or(kNoDevice); status != kSuccess && status != kNoDevice)
    throw Inconclusive(failure_of(status) + "; --device cpu runs the kernel on the CPU");
}

void require_gpu() {
  const std::optional<int> status = start_driver();
  if (!status) throw Inconclusive("no usable GPU: no NVIDIA driver is installed");
  if (*status == kNoDevice) throw Inconclusive("no usable GPU: the NVIDIA driver finds none");
  if (*status != kSuccess) throw Inconclusive(failure_of(*status));
}

}  // namespace attn
