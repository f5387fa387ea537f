#pragma once

#include <string>

namespace attn::delays {

/// NVIDIA's files that delays need. Each path is empty if there is none.
struct Tools {
  std::string library;       ///< libsanitizer-public.so
  std::string disassembler;  ///< nvdisasm
};

/// Looks among the packages beside ours and those of the interpreter, and then in the CUDA toolkit.
Tools find_tools(const std::string& python);

}  // namespace attn::delays
