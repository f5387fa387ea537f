#pragma once

// From an offset in a kernel's machine code to its instruction and source lines.

#include <iosfwd>
#include <map>

#include "trial/delays.hpp"

namespace attn::delays {

struct Instruction {
  std::string text;
  std::vector<SourceLine> lines;  ///< Innermost first.
};
/// By offset.
using Listing = std::map<uint64_t, Instruction>;

/// One kernel's part of what `nvdisasm -c -gi` prints.
Listing read_listing(std::istream& text, const std::string& kernel);
/// Throws Inconclusive.
Listing disassemble(const std::string& disassembler, const std::string& cubin, const std::string& kernel);
/// `sites` are the offsets of all that the kernel reaches.
SiteLocation location_in(const Listing& listing, uint64_t offset, const std::vector<uint64_t>& sites);

}  // namespace attn::delays
