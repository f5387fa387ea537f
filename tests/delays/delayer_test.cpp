// The patcher and the board, with a stand-in for the Sanitizer API and the host's memory for the card's.

#include "delays/delayer.hpp"

#include <gtest/gtest.h>

#include "core/error.hpp"
#include "delays/board.hpp"

namespace attn::delays {
namespace {

constexpr uint64_t kCodeSize = 0x1000;

/// A module is a number, and its one function lies at so many times kCodeSize.
struct Driver {
  SanitizerApi::Callback callback = nullptr;
  void* self = nullptr;
  int patching_result = 0;
  std::set<void*> patched;
  const void* launch_data = nullptr;
};
Driver driver;

constexpr SanitizerApi kApi{
    .subscribe = [](void**, SanitizerApi::Callback callback,
                    void* self) { return driver = {callback, self}, 0; },
    .enable = [](uint32_t, void*, int, uint32_t) { return 0; },
    .add_patches = [](const char*, void*) { return 0; },
    .patch_instructions = [](int, void*, const char*) { return 0; },
    .patch_module = [](void* module) { return driver.patched.insert(module), driver.patching_result; },
    .set_launch_data = [](void*, void*, void*, const void* data) { return driver.launch_data = data, 0; },
    .function_range =
        [](void* module, const char*, uint64_t* address, uint64_t* size) {
          *address = *static_cast<uint64_t*>(module) * kCodeSize;
          *size = kCodeSize;
          return 0;
        },
    .result_name = [](int, const char** name) { return *name = "NOT_SUPPORTED", 0; }};

class Delaying : public testing::Test {
 protected:
  static void load(uint64_t& module) {
    const ModuleEvent event{.module = &module, .code_size = 4, .code = "code"};
    driver.callback(driver.self, kResourceDomain, kModuleLoaded, &event);
  }

  /// The slot of a barrier that the launch passes, or null if it got no board.
  static Slot* launch(uint64_t& module, const char* name, uint64_t offset) {
    const LaunchEvent event{.module = &module, .name = name};
    driver.launch_data = nullptr;
    driver.callback(driver.self, kLaunchDomain, kLaunchBegins, &event);
    if (driver.launch_data == nullptr) return nullptr;
    const uint64_t key = key_of(module * kCodeSize + offset, HoldPoint::barrier);
    Slot* slot = &static_cast<Board*>(const_cast<void*>(driver.launch_data))->slots.at(slot_for(key, 0));
    slot->key = key;
    slot->seen_warps = 3;
    slot->visits += 2;
    return slot;
  }

  uint64_t theirs_ = 7;
  uint64_t ours_ = 9;
  std::unique_ptr<Device> device_ = open_device({});
  Patcher patcher_{kApi, "patches"};
  Delayer delayer_{patcher_, *device_, ""};
};

TEST_F(Delaying, OnlyTheKernelUnderTestIsPatchedAndHeld) {
  load(theirs_);
  patcher_.set_inside(false);
  load(ours_);
  EXPECT_EQ(driver.patched, std::set<void*>{&theirs_});

  patcher_.set_inside(true);
  EXPECT_EQ(launch(theirs_, "forward", 0x40), nullptr) << "the first call is left alone";
  delayer_.hold(
      {{{"forward", 0x40, HoldPoint::barrier}, 2, 5, 20}, {{"other", 0x80, HoldPoint::barrier}, 1, 1, 1}});
  const Slot* held = launch(theirs_, "forward", 0x40);
  ASSERT_NE(held, nullptr);
  EXPECT_TRUE(held->held_warps == 2 && held->held_blocks == 5 && held->nanoseconds == 20'000);
  EXPECT_EQ(launch(theirs_, "forward", 0x80)->held_warps, 0);
  EXPECT_EQ(launch(ours_, "forward", 0x40), nullptr);
  patcher_.set_inside(false);
  EXPECT_EQ(launch(theirs_, "forward", 0x40), nullptr);
}

TEST_F(Delaying, SitesAreNamedByKernelAndOffsetWhereverTheCodeLies) {
  load(theirs_);
  launch(theirs_, "forward", 0);
  delayer_.hold({});
  for (const uint64_t offset : {0x80, 0x40, 0x80, 0x40}) launch(theirs_, "forward", offset);
  const std::vector<Visited> visited = delayer_.visited(2);
  ASSERT_EQ(visited.size(), 2);
  EXPECT_EQ(visited[0].site, (HoldSite{"forward", 0x40, HoldPoint::barrier}));
  EXPECT_TRUE(visited[0].warps == 3 && visited[0].visits == 2);
  EXPECT_NE(delayer_.locate(visited[0].site, visited).obstacle.find("nvdisasm"), std::string::npos);
}

TEST_F(Delaying, ACardThatRefusesIsNeverTakenForDelayed) {
  driver.patching_result = 14;
  load(theirs_);
  launch(theirs_, "forward", 0);
  EXPECT_THROW(delayer_.hold({}), Inconclusive);
  EXPECT_THROW(load_sanitizer_api("libm.so.6"), Inconclusive);
}

}  // namespace
}  // namespace attn::delays
