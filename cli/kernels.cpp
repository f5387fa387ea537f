#include <fmt/format.h>

#include "cli/commands.hpp"
#include "io/process.hpp"
#include "plugin/loader.hpp"
#include "trial/abilities.hpp"

namespace attn {
namespace {

constexpr std::array<std::array<const char*, 2>, 8> kOtherKernels{{
    {"torch:flash", "PyTorch's flash attention, on a GPU or the CPU"},
    {"torch:efficient", "PyTorch's memory-efficient attention"},
    {"torch:cudnn", "PyTorch's cuDNN attention"},
    {"torch:math", "PyTorch's unfused attention, on a GPU or the CPU"},
    {"torch:varlen", "PyTorch's varlen_attn"},
    {"PATH.so", "a plug-in built against attn_check.h"},
    {"FILE.py:FUNCTION", "a Python function of q, k and v"},
    {"py:MODULE:FUNCTION", "the same, from an installed package"},
}};

void print_line(std::string_view name, std::string_view text) { fmt::print("{:<30} {}\n", name, text); }

}  // namespace

Action declare_kernels(Arguments& /*arguments*/) {
  return [] {
    const std::filesystem::path folder = package_folder() / "kernels";
    std::vector<std::string> defects;
    for (const std::string& name : shipped_kernels(folder)) {
      const Abilities abilities = abilities_of(load_kernel(name, folder));
      print_line(name, abilities.summary);
      for (const std::string& variant : abilities.variants)
        defects.push_back(fmt::format("{}+{}", name, variant));
    }
    for (const auto& [name, text] : kOtherKernels) print_line(name, text);
    fmt::print("\nWith a planted defect:\n");
    for (const std::string_view defect : defects) {
      const size_t colon = defect.find(": ");
      print_line(defect.substr(0, colon), defect.substr(colon + 2));
    }
    return 0;
  };
}

}  // namespace attn
