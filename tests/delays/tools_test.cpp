#include "delays/tools.hpp"

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

namespace attn::delays {
namespace {

namespace fs = std::filesystem;

std::string touch(const fs::path& file) {
  fs::create_directories(file.parent_path());
  std::ofstream(file).put('\n');
  fs::permissions(file, fs::perms::owner_all);
  return file;
}

TEST(Tools, PythonsPackagesComeBeforeTheToolkitWhateverTheFolderIsCalled) {
  const fs::path root = fs::path(testing::TempDir()) / "delay tools [1]*";
  fs::remove_all(root);
  const std::string python = touch(root / "env/bin/python");
  const std::string of_toolkit = touch(root / "cuda/compute-sanitizer/libsanitizer-public.so");
  const std::string disassembler = touch(root / "cuda/bin/nvdisasm");
  setenv("CUDA_HOME", (root / "cuda").c_str(), 1);
  EXPECT_EQ(find_tools(python).library, of_toolkit);

  const std::string of_pip =
      touch(root / "env/lib/python3.12/site-packages/nvidia/cu13/lib/libsanitizer-public.so");
  EXPECT_EQ(find_tools(python).library, of_pip);
  EXPECT_EQ(find_tools(python).disassembler, disassembler);
  fs::remove_all(root);
}

}  // namespace
}  // namespace attn::delays
