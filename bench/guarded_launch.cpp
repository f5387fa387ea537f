// guarded_launch KERNEL.so RUNS: prints the median milliseconds of a forward pass on plain tensors, and with
// every tensor flush against unmapped memory at its end and at its start.
#include <fmt/format.h>

#include <algorithm>

#include "plugin/loader.hpp"
#include "stage/caller.hpp"

namespace attn {
namespace {

class Deaf final : public Listener {
  void entering(Pass /*pass*/, const Trial& /*trial*/, const Tensors& /*tensors*/) override {}
  void launched() override {}
  void left() override {}
  void compiling(double /*seconds*/) override {}
};

void measure(const AttnKernel& kernel, int runs) {
  const auto device = open_device(parse_device("cuda"));
  const Abilities abilities = abilities_of(kernel);
  Deaf listener;
  for (const Guard guard : {Guard::none, Guard::end, Guard::start}) {
    Trial trial{.subject = {{DType::bf16, 16, 8, 8, 8192, 8192, 128, 128, true}}};
    for (const Role role : kRoles)
      trial.placements[role] = {.guard = guard, .read_only = guard == Guard::start};
    // The plain tensors come from cudaMalloc.
    Stage stage(*device, abilities.alignment, guard == Guard::none);
    Caller caller(*device, kernel, abilities, stage, listener);
    stage.set(trial, {});
    std::vector<double> seconds(runs);
    for (double& run : seconds) run = caller.call(trial).kernel_seconds;
    std::ranges::sort(seconds);
    fmt::print("{:.4f} ", 1e3 * seconds[runs / 2]);
    if (runs == 1) break;  // Under a sanitizer, the plain pass says enough.
  }
  fmt::print("\n");
}

}  // namespace
}  // namespace attn

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  attn::measure(attn::load_kernel(argv[1], {}), std::max(std::stoi(argv[2]), 1));
}
