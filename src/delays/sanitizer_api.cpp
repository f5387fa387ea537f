#include "delays/sanitizer_api.hpp"

#include <dlfcn.h>

#include "core/error.hpp"

namespace attn::delays {

SanitizerApi load_sanitizer_api(const std::string& library) {
  void* handle = dlopen(library.c_str(), RTLD_NOW);
  if (handle == nullptr) throw Inconclusive(dlerror());
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(handle, name));
    if (function == nullptr) throw Inconclusive(library + " lacks " + name);
  };
  SanitizerApi api{};
  find(api.subscribe, "sanitizerSubscribe");
  find(api.enable, "sanitizerEnableCallback");
  find(api.add_patches, "sanitizerAddPatchesFromFile");
  find(api.patch_instructions, "sanitizerPatchInstructions");
  find(api.patch_module, "sanitizerPatchModule");
  find(api.set_launch_data, "sanitizerSetLaunchCallbackData");
  find(api.function_range, "sanitizerGetFunctionPcAndSize");
  find(api.result_name, "sanitizerGetResultString");
  return api;
}

}  // namespace attn::delays
