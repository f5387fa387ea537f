#include "delays/tools.hpp"

#include <glob.h>

#include "core/environment.hpp"
#include "io/process.hpp"

namespace attn::delays {
namespace {

namespace fs = std::filesystem;

/// A pattern that matches just this folder.
std::string literally(const fs::path& folder) {
  std::string pattern;
  for (const char letter : folder.string()) pattern += letter == '/' ? "/" : std::string{'\\', letter};
  return pattern;
}

std::string first_match(const std::vector<std::string>& folders, std::initializer_list<const char*> files) {
  for (const std::string& folder : folders) {
    for (const char* file : files) {
      glob_t found{};
      const bool exists = glob((folder + "/" + file).c_str(), 0, nullptr, &found) == 0;
      std::string path = exists ? found.gl_pathv[0] : "";
      globfree(&found);
      if (exists) return path;
    }
  }
  return {};
}

}  // namespace

Tools find_tools(const std::string& python) {
  std::vector<std::string> folders{literally(package_folder().parent_path())};
  if (const auto interpreter = find_program(python_interpreter(python)))
    folders.push_back(literally(interpreter->parent_path().parent_path()) + "/lib/python3*/site-packages");
  if (const std::string home = variable("CUDA_HOME"); !home.empty()) folders.push_back(literally(home));
  if (const auto program = find_program("compute-sanitizer"))
    folders.push_back(literally(fs::canonical(*program).parent_path().parent_path()));
  folders.emplace_back("/usr/local/cuda");
  return {
      first_match(folders, {"nvidia/*/lib/libsanitizer-public.so", "compute-sanitizer/libsanitizer-public.so",
                            "lib/*/libsanitizer-public.so"}),
      first_match(folders, {"nvidia/*/bin/nvdisasm", "bin/nvdisasm", "triton/backends/nvidia/bin/nvdisasm"})};
}

}  // namespace attn::delays
