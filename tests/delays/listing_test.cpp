#include "delays/listing.hpp"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <sstream>

#include "core/error.hpp"

namespace attn::delays {
namespace {

/// As nvdisasm prints an instruction that is inlined through these lines, innermost first.
std::string printed(uint64_t offset, const std::string& text, const std::vector<int>& lines) {
  std::string all;
  for (size_t i = 0; i < lines.size(); ++i) {
    all += fmt::format("\t//## File \"/my src/./a.cu\", line {}", lines[i]);
    all += i + 1 < lines.size() ? fmt::format(" inlined at \"/my src/a.cu\", line {}\n", lines[i + 1]) : "\n";
  }
  return all + fmt::format("        /*{:04x}*/                   {} ;\n", offset, text);
}

/// The kernel calls its body on line 90. That waits on lines 40 and 41 through a helper, and calls on line 50
/// a function that copies and then waits.
Listing kernel() {
  std::string text = ".text.other:\n" + printed(0, "EXIT", {1}) + ".text.mine:\n";
  text += printed(0, "BAR.SYNC 0x1", {5, 40, 90}) + printed(0x10, "@P0 BAR.SYNC 0x1", {5, 41, 90});
  text += printed(0x20, "LDGSTS [R1], [R2]", {7, 20, 50, 90}) +
          printed(0x30, "DEPBAR.LE SB0, 0x1", {8, 21, 50, 90});
  text += printed(0x40, "FADD R0, R0, R1", {60, 90});
  for (uint64_t offset = 0x50; offset < 0x200; offset += 0x10) text += printed(offset, "FMUL R0, R0, R1", {});
  std::istringstream stream(text + ".text.mine_too:\n" + printed(0, "EXIT", {2}));
  return read_listing(stream, "mine");
}

int64_t line_of(uint64_t offset, const std::vector<uint64_t>& sites) {
  const SiteLocation location = location_in(kernel(), offset, sites);
  return location.lines.at(location.telling).line;
}

TEST(Listing, AnInstructionHasItsTextAndEveryLineThatItIsInlinedInto) {
  const SiteLocation location = location_in(kernel(), 0x10, {});
  EXPECT_EQ(location.instruction, "@P0 BAR.SYNC 0x1");
  EXPECT_EQ(location.lines,
            (std::vector<SourceLine>{{"/my src/a.cu", 5}, {"/my src/a.cu", 41}, {"/my src/a.cu", 90}}));
  EXPECT_EQ(kernel().at(0x1f0).lines.at(0).line, 60) << "a line holds until the next";
}

TEST(Listing, TheTellingLineIsNeitherTheHelperNorTheKernel) {
  EXPECT_EQ(line_of(0x10, {0, 0x10}), 41);
  EXPECT_EQ(line_of(0x30, {0, 0x10, 0x20, 0x30}), 21);
}

TEST(Listing, WithoutLinesItSaysWhy) {
  std::istringstream bare(".text.mine:\n" + printed(0, "BAR.SYNC 0x0", {}));
  const SiteLocation location = location_in(read_listing(bare, "mine"), 0, {});
  EXPECT_EQ(location.instruction, "BAR.SYNC 0x0");
  EXPECT_NE(location.obstacle.find("-lineinfo"), std::string::npos);
  EXPECT_THROW(disassemble("", "", "mine"), Inconclusive);
  EXPECT_THROW(disassemble("false", "", "mine"), Inconclusive);
}

}  // namespace
}  // namespace attn::delays
