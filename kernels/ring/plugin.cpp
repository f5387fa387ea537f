// The entry points of the `ring` kernel.
#include <numbers>

#include "kernels/ring/params.hpp"

namespace attn::kernels::ring {
namespace {

Params params_of(Defect defect, const AttnCall& call) {
  return {.q = View::of(call.q),
          .k = View::of(call.k),
          .v = View::of(call.v),
          .out = View::of(call.out),
          .lse = View::of(call.lse),
          .band = Band::of(call),
          .stacks = call.batch * call.heads,
          .heads = static_cast<int>(call.heads),
          .group = static_cast<int>(call.heads / call.kv_heads),
          .q_len = static_cast<int>(call.q_len),
          .kv_len = static_cast<int>(call.kv_len),
          .scale_log2 = static_cast<float>(call.scale * std::numbers::log2e),
          .defect = defect};
}

struct Kernel {
  using Defect = ring::Defect;
  static constexpr Variant<Defect> kVariants[] = {
      {Defect::missing_barrier,
       "missing-barrier: the next Q is loaded with no barrier after the last one's use"},
      {Defect::early_release, "early-release: a stage is released just before its V is read"},
      {Defect::short_wait, "short-wait: the wait for Q leaves one group of cp.async too many in flight"},
      {Defect::early_merge,
       "early-merge: a block counts its half as done before its maximum and sum are stored"},
  };

  static void describe(Defect /*defect*/, AttnInfo& info) {
    info.summary =
        "persistent forward attention for sm_80 and later, with a cp.async producer and a fused merge";
    info.devices = 1 << ATTN_CUDA;
    info.dtypes = 1 << ATTN_F16 | 1 << ATTN_BF16;
    info.features =
        ATTN_CAUSAL | ATTN_TOP_LEFT | ATTN_BOTTOM_RIGHT | ATTN_SCALE | ATTN_GROUPED_HEADS | ATTN_WRITES_LSE;
    info.needs = ATTN_NEEDS_UNIT_COLUMN_STRIDE;
    info.alignment = kVectorBytes;
    info.head_dim_multiple = info.max_head_dim = kColumns;
  }

  static size_t workspace_size(Defect defect, const AttnCall& call, int32_t /*pass*/) {
    const Params params = params_of(defect, call);
    return params.partial_bytes() + params.ticket_bytes();
  }

  static void forward(Defect defect, const AttnCall& call) {
    refuse_unless(call.head_dim == kColumns, "the head size must be 64");
    require_16_bit_call(call);
    refuse_unless(compute_major(call) >= 8, "the GPU must be sm_80 or later");
    Params params = params_of(defect, call);
    if (params.pieces() == 0) return;
    refuse_unless(call.workspace_size >= workspace_size(defect, call, ATTN_FORWARD) &&
                      reinterpret_cast<uintptr_t>(call.workspace) % 8 == 0,
                  "the workspace is too small, or not aligned to 8 bytes");
    params.partials = static_cast<float*>(call.workspace);
    params.tickets = reinterpret_cast<int*>(static_cast<char*>(call.workspace) + params.partial_bytes());
    check_cuda(
        cudaMemsetAsync(params.tickets, 0, params.ticket_bytes(), static_cast<cudaStream_t>(call.stream)));
    launch_forward(params, call);
  }
};

}  // namespace
}  // namespace attn::kernels::ring

const AttnKernel* attn_check_kernel(const char* variant) {
  return attn::kernels::Variants<attn::kernels::ring::Kernel>::find(variant);
}
