#include "plugin/loader.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "core/error.hpp"

namespace attn {
namespace {

namespace fs = std::filesystem;

fs::path library_of(const std::string& name, const fs::path& shipped) {
  if (is_shipped(name)) {
    fs::path library = shipped / (name + ".so");
    if (fs::exists(library)) return library;
    throw Inconclusive(
        fmt::format("this build has no {} kernel: build it again with nvcc on the PATH", name));
  }
  if (fs::is_regular_file(name)) return fs::absolute(name);
  throw InputError(
      fmt::format("{}: no such kernel or file; `attn-check kernels` lists the shipped ones", name));
}

}  // namespace

bool is_shipped(const std::string& name) {
  const std::string base = name.substr(0, name.find('+'));
  return base == "cpu" || base == "cuda" || base == "hopper" || base == "ring";
}

bool needs_python(const std::string& name) {
  return name.starts_with("torch:") || name.starts_with("py:") || name.find(".py:") != std::string::npos ||
         name.ends_with(".py") || name.ends_with(".json");
}

AttnKernel load_kernel(const std::string& name, const fs::path& shipped) {
  // A path may hold a plus of its own.
  const size_t plus = fs::is_regular_file(name) ? std::string::npos : name.rfind('+');
  const std::string base = name.substr(0, plus);
  const std::string variant = plus == std::string::npos ? "" : name.substr(plus + 1);
  void* library = dlopen(library_of(base, shipped).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw InputError(fmt::format("{}: cannot be loaded: {}", base, dlerror()));
  const auto entry = reinterpret_cast<decltype(&attn_check_kernel)>(dlsym(library, "attn_check_kernel"));
  if (entry == nullptr) throw InputError(fmt::format("{}: it does not export attn_check_kernel", base));
  const AttnKernel* table = entry(variant.c_str());
  if (table == nullptr) {
    throw InputError(
        fmt::format("{}: it has no variant '{}'; `attn-check kernels` lists them", base, variant));
  }
  return checked_table(*table, base);
}

std::vector<std::string> shipped_kernels(const fs::path& shipped) {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(shipped)) {
    if (entry.path().extension() == ".so") names.push_back(entry.path().stem());
  }
  std::ranges::sort(names);
  return names;
}

AttnKernel checked_table(const AttnKernel& table, const std::string& name) {
  AttnKernel kernel{};
  std::memcpy(&kernel, &table, std::min(table.struct_size, sizeof kernel));
  if (kernel.describe == nullptr || kernel.forward == nullptr) {
    throw InputError(fmt::format("{}: its table must set struct_size, describe and forward", name));
  }
  return kernel;
}

}  // namespace attn
