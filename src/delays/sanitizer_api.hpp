#pragma once

// The part of NVIDIA's Sanitizer API that delays need. It is declared here, since many toolkits come without
// its headers. The numbers and layouts are the same from CUDA 12.3 to 13.

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

namespace attn::delays {

inline constexpr int kResourceDomain = 3;
inline constexpr uint32_t kModuleLoaded = 9;
inline constexpr uint32_t kModuleUnloading = 10;
inline constexpr int kLaunchDomain = 5;
inline constexpr uint32_t kLaunchBegins = 1;

/// These two end in fields that are not needed.
struct ModuleEvent {
  void* context;
  void* module;
  size_t code_size;
  const char* code;
};
struct LaunchEvent {
  void* context;
  void* stream;
  void* stream_handle;
  void* module;
  void* function;
  const char* name;
  std::array<uint32_t, 9> grid_block_and_cluster;
  uint64_t grid_number;
  void* launch;
};

/// Each function returns 0 on success.
struct SanitizerApi {
  using Callback = void (*)(void* self, int domain, uint32_t event, const void* data);
  int (*subscribe)(void** subscriber, Callback callback, void* self);
  int (*enable)(uint32_t on, void* subscriber, int domain, uint32_t event);
  int (*add_patches)(const char* file, void* context);
  int (*patch_instructions)(int kind, void* module, const char* patch);
  int (*patch_module)(void* module);
  int (*set_launch_data)(void* launch, void* function, void* stream_handle, const void* data);
  int (*function_range)(void* module, const char* name, uint64_t* address, uint64_t* size);
  int (*result_name)(int result, const char** name);
};

/// The library stays loaded. Throws Inconclusive.
SanitizerApi load_sanitizer_api(const std::string& library);

}  // namespace attn::delays
