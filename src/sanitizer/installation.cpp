#include "sanitizer/installation.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <regex>

#include "core/environment.hpp"
#include "core/error.hpp"
#include "io/memory_file.hpp"
#include "io/process.hpp"

namespace attn::sanitizer {
namespace {

/// That of CUDA 12.3. Before it, --xml takes a value and --kernel-name does not exist.
constexpr Release kOldestRelease{2023, 3};
constexpr double kSecondsToAnswer = 30;

}  // namespace

std::optional<Release> release_of(const std::string& version) {
  std::smatch found;
  if (!std::regex_search(version, found, std::regex(R"(^(\d{4})\.(\d{1,2}))"))) return std::nullopt;
  return Release{std::stoi(found[1]), std::stoi(found[2])};
}

std::string find_sanitizer(const std::string& stated) {
  if (!stated.empty()) {
    if (const auto found = find_program(stated)) return *found;
    throw Inconclusive(fmt::format("the sanitizer {} does not exist or is not executable", stated));
  }
  if (const auto found = find_program("compute-sanitizer")) return *found;
  for (const std::string& toolkit : {variable("CUDA_HOME"), std::string("/usr/local/cuda")}) {
    if (const auto found = find_program(toolkit + "/bin/compute-sanitizer")) return *found;
  }
  throw Inconclusive(
      "compute-sanitizer is not in PATH, $CUDA_HOME or /usr/local/cuda: install the CUDA toolkit, or pass "
      "--sanitizer");
}

std::string usable_version(const std::string& sanitizer) {
  const MemoryFile output;
  Process({.words = {sanitizer, "--version"}, .descriptors = {{STDOUT_FILENO, output.get()}}})
      .wait_for(kSecondsToAnswer);
  const std::string text = output.text();
  std::smatch found;
  if (!std::regex_search(text, found, std::regex(R"(Version (\d{4}\.[.\d]+))"))) return "unknown";
  if (release_of(found[1]) < kOldestRelease) {
    throw Inconclusive(fmt::format("{} is version {}; {}.{} (CUDA 12.3) or later is needed: pass --sanitizer",
                                   sanitizer, found.str(1), kOldestRelease.first, kOldestRelease.second));
  }
  return found[1];
}

}  // namespace attn::sanitizer
