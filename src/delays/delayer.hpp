#pragma once

#include "delays/listing.hpp"
#include "delays/patcher.hpp"
#include "device/device.hpp"

namespace attn::delays {

/// Holds up warps of the patched kernels, as a schedule says.
class Delayer {
 public:
  /// `disassembler` is the path of nvdisasm, or empty.
  Delayer(Patcher& patcher, Device& device, std::string disassembler);

  /// The calls from now on are left alone.
  void release();
  /// The calls from now on are delayed, in the kernels that were launched since `release`. Throws
  /// Inconclusive if they could not be patched.
  void hold(const std::vector<Hold>& holds);
  /// The sites that so many calls have reached since `hold`, in the order of the machine code.
  std::vector<Visited> visited(int64_t calls);
  SiteLocation locate(const HoldSite& site, const std::vector<Visited>& visited);

 private:
  Patcher& patcher_;
  Device& device_;
  std::string disassembler_;
  Buffer board_;
  Buffer late_;
  std::vector<Function> functions_;
};

}  // namespace attn::delays
