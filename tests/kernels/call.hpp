#pragma once

#include <functional>
#include <optional>
#include <random>
#include <string>

#include "tests/kernels/array.hpp"

namespace attn::kernels::test {

struct Plugin {
  /// Loads a shipped kernel from the build tree that holds this program.
  explicit Plugin(const std::string& name, const std::string& variant = "");

  bool has(uint64_t feature) const { return (info.features & feature) != 0; }
  bool on_gpu() const { return (info.devices & 1 << ATTN_CUDA) != 0; }

  const AttnKernel* kernel = nullptr;  ///< Null for an unknown variant.
  AttnInfo info{sizeof(AttnInfo)};
};

/// The recipe of a call.
struct Scenario {
  DType dtype = DType::bf16;
  int64_t batch = 1, heads = 2, kv_heads = 2, q_len = 97, kv_len = 97, head_dim = 64, v_dim = 64;
  bool causal = false, bottom_right = true;
  int64_t window_left = -1, window_right = -1;
  double scale = 0.125, softcap = 0, dropout = 0;
  std::optional<DType> bias;
  bool alibi = false, sinks = false, varlen = false, seqused = false, backward = false;
  int64_t page_size = 0, chunk = 0;
  double logit_shift = 0;  ///< Added to every dot product, through column 0.
  bool odd_layouts = false;
  uint32_t seed = 0;

  /// Any mix of what the kernel declares.
  static Scenario random(const Plugin& plugin, uint32_t seed);
  std::string text() const;
};

/// A scenario's tensors. Slots that belong to no sequence stay NaN.
class Call {
 public:
  Call(const Plugin& plugin, const Scenario& recipe);

  /// Runs forward, then backward if the scenario has it, and fetches every tensor. `edit` sees the call
  /// first.
  AttnStatus run(const std::function<void(AttnCall&)>& edit = [](AttnCall&) {});
  Shape query(int64_t sequence, int64_t head, int64_t row, int64_t column = 0) const;
  Shape key(int64_t sequence, int64_t kv_head, int64_t row, int64_t column = 0) const;

  Scenario scenario;
  std::vector<int64_t> q_lens, kv_lens;
  Array q, k, v, bias, dout, slopes, sinks, q_descale, k_descale, v_descale;
  Array out, lse, dq, dk, dv;
  std::array<char, 256> message{};

 private:
  Array lay_out(DType dtype, Shape size, bool restricted);
  Array table(const std::vector<int64_t>& entries, int64_t rows = 1);
  Array uniform(DType dtype, Shape size, double low, double high);
  void divide_into_sequences();
  void fill_inputs();
  AttnStatus run_pass(AttnCall call, int32_t pass);

  const Plugin& plugin_;
  std::mt19937 random_;
  Shape q_rows_{}, kv_rows_{};
  Array cu_seqlens_q_, cu_seqlens_k_, seqused_k_, block_table_;
};

}  // namespace attn::kernels::test
