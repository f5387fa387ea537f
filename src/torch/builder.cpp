// Builds the parts of the adapter against a user's PyTorch, once for each PyTorch build.

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <fstream>
#include <memory>
#include <sstream>

#include "core/environment.hpp"
#include "core/error.hpp"
#include "io/process.hpp"
#include "plugin/attn_check.h"
#include "torch/entry_point.hpp"

namespace attn {
namespace {

namespace fs = std::filesystem;

const std::map<std::string, std::vector<std::string>> kParts{
    {"allocator", {"allocator.cpp", "allocator.hpp", "attn_check.h"}},
    {"backends",
     {"backends.cpp", "allocator.cpp", "allocator.hpp", "dtypes.hpp", "streams.hpp", "attn_check.h"}},
    {"observer", {"observer.cpp", "observed.h", "dtypes.hpp", "attn_check.h"}},
};

/// Empty if there is no such file.
std::string contents_of(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

fs::path cache_folder() {
  const fs::path home = variable("HOME", ".");
  return variable("ATTN_CHECK_CACHE", fs::path(variable("XDG_CACHE_HOME", home / ".cache")) / "attn-check");
}

/// Holds no path and no compiler, so that a cache serves any machine with the same PyTorch release.
uint64_t cache_key(const fs::path& torch, const fs::path& sources, const std::vector<std::string>& files) {
  utsname machine{};
  uname(&machine);
  std::string identity = machine.machine;
  for (const char* file : {"version.py", "build-version", "build-hash", "include/ATen/Config.h",
                           "include/ATen/record_function.h", "include/c10/core/TensorImpl.h"}) {
    identity += contents_of(torch / file);
  }
  for (const std::string& file : files) identity += contents_of(sources / file);
  uint64_t hash = 0xcbf29ce484222325U;  // FNV-1a
  for (const unsigned char byte : identity) hash = (hash ^ byte) * 0x100000001b3U;
  return hash;
}

void require_supported(const fs::path& torch) {
  if (!fs::exists(torch / "include/ATen/record_function.h")) {
    throw Inconclusive(fmt::format("the PyTorch in {} has no C++ headers", torch.string()));
  }
  const std::string header = contents_of(torch / "include/torch/csrc/api/include/torch/version.h") +
                             contents_of(torch / "include/torch/headeronly/version.h");
  const auto number = [&](const std::string& name) {
    const size_t at = header.find("#define " + name);
    return at == std::string::npos ? 0 : std::strtol(header.c_str() + at + name.size() + 8, nullptr, 10);
  };
  const std::pair version{number("TORCH_VERSION_MAJOR"), number("TORCH_VERSION_MINOR")};
  if (version < std::pair{2L, 9L}) {
    throw Inconclusive(fmt::format("PyTorch 2.9 or later is needed, but {} holds {}.{}", torch.string(),
                                   version.first, version.second));
  }
}

Command compile_command(const fs::path& torch, const fs::path& sources, const std::vector<std::string>& files,
                        const fs::path& result) {
  // NDEBUG changes the layout of PyTorch's RecordFunction, and its releases are built with it.
  Command command{{variable("CXX", "c++"), "-std=c++20", "-O1", "-DNDEBUG", "-w", "-fPIC", "-shared",
                   "-fvisibility=hidden", "-isystem", torch / "include", "-o", result}};
  auto& words = command.words;
  for (const std::string& file : files) {
    if (file.ends_with(".cpp")) words.push_back(sources / file);
  }
  // No run path: the adapter is only loaded into a process that already has these libraries.
  words.insert(words.end(), {"-L", torch / "lib", "-Wl,--as-needed", "-ltorch_cpu", "-lc10", "-ldl"});
  if (fs::exists(torch / "lib/libc10_cuda.so")) {
    words.insert(words.end(), {"-DATTN_TORCH_CUDA", "-ltorch_cuda", "-lc10_cuda"});
  }
  return command;
}

void compile(Command command, const fs::path& log_path, int log) {
  command.descriptors = {{STDOUT_FILENO, log}, {STDERR_FILENO, log}};
  std::optional<Process> compiler;
  try {
    compiler.emplace(command);
  } catch (const InputError& error) {
    throw Inconclusive(fmt::format(
        "the PyTorch adapter is compiled on first use, which needs a C++ compiler ({}); install g++, or name "
        "one in CXX",
        error.what()));
  }
  if (const Ending ending = compiler->wait(); ending.shell_code() != 0) {
    throw Inconclusive(fmt::format("the PyTorch adapter did not compile ({}); {} begins:\n{}",
                                   ending.describe(), log_path.string(),
                                   contents_of(log_path).substr(0, 1000)));
  }
}

fs::path built_adapter(const fs::path& torch, const std::string& part) {
  const std::vector<std::string>& files = kParts.at(part);
  const fs::path sources = package_folder() / "torch";
  const fs::path stem =
      fs::absolute(cache_folder()) / fmt::format("{}-{:016x}", part, cache_key(torch, sources, files));
  fs::path library = fs::path(stem) += ".so";
  if (fs::exists(library)) return library;
  require_supported(torch);

  std::error_code ignored;
  fs::create_directories(stem.parent_path(), ignored);
  const fs::path log_path = fs::path(stem) += ".log";
  const std::unique_ptr<FILE, int (*)(FILE*)> log(std::fopen(log_path.c_str(), "ae"), std::fclose);
  if (!log) {
    throw Inconclusive(fmt::format("cannot write to {}: {}; name another folder in ATTN_CHECK_CACHE",
                                   stem.parent_path().string(), std::strerror(errno)));
  }
  // Ranks start together; one compiles and the others wait. Where locks fail, the rename still keeps it
  // whole.
  flock(fileno(log.get()), LOCK_EX);
  if (fs::exists(library)) return library;
  fs::resize_file(log_path, 0);
  fmt::print(stderr, "attn-check: compiling the PyTorch adapter ({}), once for this PyTorch\n", part);
  const fs::path partial = fs::path(stem) += fmt::format(".{}.partial", getpid());
  compile(compile_command(torch, sources, files, partial), log_path, fileno(log.get()));
  fs::rename(partial, library);
  return library;
}

}  // namespace
}  // namespace attn

/// Answers with the path of a part's library. `torch` is the folder that holds PyTorch's lib and include.
extern "C" ATTN_EXPORT int attn_check_adapter(const char* torch, const char* part, const char** text) {
  return attn::answer(text, [&] { return attn::built_adapter(torch, part).string(); });
}

extern "C" ATTN_EXPORT int attn_check_cache_folder(const char** text) {
  return attn::answer(text, [] { return std::filesystem::absolute(attn::cache_folder()).string(); });
}
