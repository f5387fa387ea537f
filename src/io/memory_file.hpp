#pragma once

#include <fmt/format.h>
#include <sys/mman.h>

#include <string>

#include "io/bytes.hpp"
#include "io/descriptor.hpp"

namespace attn {

/// A file in no folder, for what goes to a child process or comes from it.
class MemoryFile : public Descriptor {
 public:
  MemoryFile() : Descriptor(memfd_create("attn-check", MFD_CLOEXEC)) {}

  /// Other processes can open it too.
  std::string path() const { return fmt::format("/proc/{}/fd/{}", getpid(), get()); }
  std::string text() const { return std::string(map_file(path()).text()); }
};

}  // namespace attn
