#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "delays/sanitizer_api.hpp"

namespace attn::delays {

/// A GPU kernel of the code under test, where the driver has put it.
struct Function {
  std::string name;
  uint64_t address = 0;
  uint64_t size = 0;
  std::shared_ptr<const std::string> cubin;
};

/// Patches each module that the code under test loads, and hands its launches the board.
class Patcher {
 public:
  /// Must come before the process has a context, and last as long as the process. Throws Inconclusive.
  Patcher(const SanitizerApi& api, std::string patches_file);
  Patcher(const Patcher&) = delete;
  Patcher& operator=(const Patcher&) = delete;

  /// Whether the code under test has control, as it has at first. Our own modules load while it has not.
  void set_inside(bool inside);
  /// For the launches from now on. With null they are left alone.
  void set_board(const void* board);
  /// Those that were launched since this was last asked. Throws Inconclusive if patching has failed.
  std::vector<Function> take_launched();

 private:
  void on_event(int domain, uint32_t event, const void* data);
  void patch(const ModuleEvent& loaded);
  bool succeeds(int result, const char* doing);

  SanitizerApi api_;
  std::string patches_file_;
  /// Events come from any thread, and also from within the API's own functions.
  std::recursive_mutex mutex_;
  bool inside_ = true;
  const void* board_ = nullptr;
  std::set<void*> contexts_;
  std::map<void*, std::shared_ptr<const std::string>> cubins_;  ///< Of the patched modules.
  std::set<std::pair<void*, std::string>> launched_;
  std::string failure_;
};

}  // namespace attn::delays
