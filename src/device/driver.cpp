#include "device/driver.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <regex>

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
  if (status == kNoDevice) return "no usable GPU: the NVIDIA driver finds none that answers";
  return fmt::format("no usable GPU: the NVIDIA driver fails to start, with CUDA error {}", status);
}

}  // namespace

bool has_visible_card(const std::filesystem::path& devices, const char* visible) {
  // The driver reads the list up to its first entry that names no card.
  if (visible != nullptr && !std::regex_search(visible, std::regex("^([0-9]|GPU-|MIG-)"))) return false;
  std::error_code ignored;
  return std::ranges::any_of(std::filesystem::directory_iterator(devices, ignored), [](const auto& node) {
    return std::regex_match(node.path().filename().string(), std::regex("nvidia[0-9]+")) &&
           access(node.path().c_str(), R_OK | W_OK) == 0;
  });
}

void require_sound_driver() {
  const int status = start_driver().value_or(kSuccess);
  if (status == kSuccess ||
      (status == kNoDevice && !has_visible_card("/dev", std::getenv("CUDA_VISIBLE_DEVICES"))))
    return;
  throw Inconclusive(failure_of(status) + "; --device cpu runs the kernel on the CPU");
}

void require_gpu() {
  const std::optional<int> status = start_driver();
  if (!status) throw Inconclusive("no usable GPU: no NVIDIA driver is installed");
  if (*status != kSuccess) throw Inconclusive(failure_of(*status));
}

}  // namespace attn
