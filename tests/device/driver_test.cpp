#include "device/driver.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

namespace attn {
namespace {

TEST(Driver, ACardIsThereIfItsNodeIsAndNothingHidesIt) {
  const std::filesystem::path devices = testing::TempDir() + "devices-" + std::to_string(getpid());
  EXPECT_FALSE(has_visible_card(devices, nullptr));
  std::filesystem::create_directory(devices);
  for (const char* node : {"nvidiactl", "nvidia-uvm"}) std::ofstream(devices / node) << "";
  EXPECT_FALSE(has_visible_card(devices, nullptr));

  std::ofstream(devices / "nvidia3") << "";
  EXPECT_TRUE(has_visible_card(devices, nullptr));
  for (const char* visible : {"0", "1,-1", "GPU-8932f937", "MIG-1"})
    EXPECT_TRUE(has_visible_card(devices, visible)) << visible;
  for (const char* visible : {"", "-1", "-1,0", "NoDevFiles"})
    EXPECT_FALSE(has_visible_card(devices, visible)) << visible;
  std::filesystem::remove_all(devices);
}

}  // namespace
}  // namespace attn
