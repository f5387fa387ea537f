#include <chrono>
#include <fstream>
#include <thread>

#include "device/backends.hpp"
#include "device/host_memory.hpp"
#include "device/tensor_operations.hpp"

namespace attn {
namespace {

using Seconds = std::chrono::duration<double>;

class CpuDevice final : public rules::TensorOperations<CpuDevice> {
 public:
  /// Tasks have a fixed size and are merged in order, so that sums do not depend on the number of cores.
  template <class Rule>
  typename Rule::State run(const rules::Walk& walk, const Rule& rule) {
    using State = typename Rule::State;
    constexpr int64_t kTask = 4096;
    const auto run_task = [&](int64_t task) {
      // Copies, which the rule's stores cannot alias.
      const rules::Walk own_walk = walk;
      const Rule own_rule = rule;
      State state;
      const int64_t end = std::min(walk.packets, (task + 1) * kTask);
      if (walk.whole) {
        rules::traverse<true, 1>(own_walk, own_rule, state, task * kTask, end, 1, {0, 0, 0, 1});
      } else {
        rules::traverse<false, 1>(own_walk, own_rule, state, task * kTask, end, 1, {0, 0, 0, 1});
      }
      return state;
    };
    std::vector<State> states(ceil_div(walk.packets, kTask));
    parallel_for(std::ssize(states), [&](int64_t task) { states[task] = run_task(task); });
    State total;
    for (const State& state : states) total.merge(state);
    return total;
  }

  template <class Rule>
  auto run_each(const std::vector<rules::Errand<Rule>>& errands) {
    return run_in_turn(errands);
  }

  DeviceId id() const override { return {}; }
  std::string description() const override {
    std::ifstream info("/proc/cpuinfo");
    for (std::string line; std::getline(info, line);) {
      const size_t colon = line.find(": ");
      if (line.starts_with("model name") && colon != std::string::npos)
        return "CPU (" + line.substr(colon + 2) + ")";
    }
    return "CPU";
  }
  int64_t free_memory() override { return host_free_memory(); }

  Buffer allocate(int64_t bytes) override { return host_allocate(bytes); }
  Buffer allocate_exact(int64_t bytes) override { return host_allocate(bytes); }
  int64_t page_size() const override { return host_page_size(); }
  std::unique_ptr<AddressRange> reserve(int64_t bytes) override { return host_reserve(bytes); }
  bool is_mapped(const void* data, int64_t bytes) override { return host_is_readable(data, bytes); }

  void upload(void* to, const void* host, int64_t bytes) override {
    if (bytes > 0) memcpy(to, host, bytes);
  }
  void download(void* host, const void* from, int64_t bytes) override { upload(host, from, bytes); }
  void fill(std::span<std::byte> bytes, uint8_t value) override {
    std::ranges::fill(bytes, std::byte{value});
  }

  void* stream() const override { return nullptr; }
  void synchronize() override {}
  void on_side_stream(const std::function<void()>& work) override { work(); }
  void delay(double seconds) override { std::this_thread::sleep_for(Seconds(seconds)); }
  std::function<void()> record_graph(const std::function<void()>& /*work*/) override { return {}; }
  void poison_shared_memory(uint8_t /*value*/) override {}

  void disturb(Disturbance disturbance, double seconds, uint64_t seed) override {
    competitors_.clear();
    if (disturbance == Disturbance::cold_cache) {
      ballast_.resize(32 << 20);
      fill(ballast_, static_cast<uint8_t>(seed));
    } else if (disturbance == Disturbance::competitor) {
      const auto end = std::chrono::steady_clock::now() + Seconds(seconds);
      for (uint64_t i = 0; i <= mix(seed) % 3; ++i) {
        competitors_.emplace_back([end](const std::stop_token& stop) {
          std::vector<uint8_t> memory(4 << 20);
          volatile uint8_t* lines = memory.data();
          while (!stop.stop_requested() && std::chrono::steady_clock::now() < end) {
            for (size_t at = 0; at < memory.size(); at += 64) lines[at] = 1;
          }
        });
      }
    }
  }

 private:
  std::vector<std::byte> ballast_;
  std::vector<std::jthread> competitors_;
};

}  // namespace

std::unique_ptr<Device> open_cpu_device() { return std::make_unique<CpuDevice>(); }

}  // namespace attn
