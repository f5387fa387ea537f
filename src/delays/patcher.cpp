#include "delays/patcher.hpp"

#include <fmt/format.h>

#include <utility>

#include "core/error.hpp"

namespace attn::delays {
namespace {

struct Patch {
  int instruction;  ///< A Sanitizer_InstructionId.
  const char* function;
};

constexpr auto kPatches = std::to_array<Patch>({{1, "attn_block_entry"},
                                                {3, "attn_global_access"},
                                                {13, "attn_mbarrier"},
                                                {14, "attn_copy"},
                                                {16, "attn_copy_wait"},
                                                {21, "attn_cluster_arrive"},
                                                {22, "attn_cluster_wait"},
                                                {24, "attn_product_wait"},
                                                {25, "attn_product_start"},
                                                {29, "attn_barrier"}});
/// Libraries before CUDA 12.8 know only the first, or none. Copies are held back at their commit, and only if
/// every way to wait for them is seen, so that comes last.
constexpr auto kLaterPatches = std::to_array<Patch>(
    {{30, "attn_bulk_copy"}, {34, "attn_copy_arrive"}, {2, "attn_block_exit"}, {15, "attn_copy_commit"}});

}  // namespace

Patcher::Patcher(const SanitizerApi& api, std::string patches_file)
    : api_(api), patches_file_(std::move(patches_file)) {
  const auto forward = [](void* self, int domain, uint32_t event, const void* data) {
    static_cast<Patcher*>(self)->on_event(domain, event, data);
  };
  void* subscriber = nullptr;
  if (!succeeds(api_.subscribe(&subscriber, forward, this), "subscribing")) throw Inconclusive(failure_);
  for (const auto& [domain, event] : {std::pair{kResourceDomain, kModuleLoaded},
                                      {kResourceDomain, kModuleUnloading},
                                      {kLaunchDomain, kLaunchBegins}})
    succeeds(api_.enable(1, subscriber, domain, event), "subscribing");
}

void Patcher::set_inside(bool inside) {
  const std::scoped_lock lock(mutex_);
  inside_ = inside;
}

void Patcher::set_board(const void* board) {
  const std::scoped_lock lock(mutex_);
  board_ = board;
}

std::vector<Function> Patcher::take_launched() {
  const std::scoped_lock lock(mutex_);
  std::vector<Function> functions;
  for (const auto& [module, name] : std::exchange(launched_, {})) {
    const auto cubin = cubins_.find(module);
    Function function{name};
    if (cubin == cubins_.end() ||
        !succeeds(api_.function_range(module, name.c_str(), &function.address, &function.size),
                  "looking up a kernel"))
      continue;
    function.cubin = cubin->second;
    functions.push_back(function);
  }
  if (!failure_.empty()) throw Inconclusive(failure_);
  return functions;
}

void Patcher::on_event(int domain, uint32_t event, const void* data) {
  const std::scoped_lock lock(mutex_);
  if (domain == kResourceDomain) {
    const auto& changed = *static_cast<const ModuleEvent*>(data);
    if (event == kModuleUnloading) cubins_.erase(changed.module);
    // Patching from the launch's event instead can deadlock in the driver.
    if (event == kModuleLoaded && inside_ && failure_.empty()) patch(changed);
    return;
  }
  const auto& launch = *static_cast<const LaunchEvent*>(data);
  if (!cubins_.contains(launch.module)) return;
  if (inside_) launched_.emplace(launch.module, launch.name);
  succeeds(
      api_.set_launch_data(launch.launch, launch.function, launch.stream_handle, inside_ ? board_ : nullptr),
      "preparing a launch");
}

void Patcher::patch(const ModuleEvent& loaded) {
  if (contexts_.insert(loaded.context).second &&
      !succeeds(api_.add_patches(patches_file_.c_str(), loaded.context), "loading the patches"))
    return;
  for (const auto& [instruction, function] : kPatches) {
    if (!succeeds(api_.patch_instructions(instruction, loaded.module, function), "patching")) return;
  }
  for (const auto& [instruction, function] : kLaterPatches) {
    if (api_.patch_instructions(instruction, loaded.module, function) != 0) break;
  }
  if (!succeeds(api_.patch_module(loaded.module), "patching")) return;
  cubins_[loaded.module] = std::make_shared<std::string>(loaded.code, loaded.code_size);
}

bool Patcher::succeeds(int result, const char* doing) {
  if (result == 0) return true;
  const char* name = "an unknown error";
  api_.result_name(result, &name);
  if (failure_.empty()) failure_ = fmt::format("the Sanitizer API gives {} while {}", name, doing);
  return false;
}

}  // namespace attn::delays
