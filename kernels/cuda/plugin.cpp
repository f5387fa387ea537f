// The entry points of the `cuda` kernel, and the planted defects that lie in how a call is set up.
#include <memory>
#include <numbers>

#include "kernels/common/own_outputs.hpp"
#include "kernels/cuda/params.hpp"

namespace attn::kernels::cuda {
namespace {

constexpr int kMaxHeadDim = 256;

class DeviceMemory {
 public:
  explicit DeviceMemory(size_t bytes) {
    void* data = nullptr;
    check_cuda(cudaMalloc(&data, bytes));
    data_.reset(data);
  }

  void* data() const { return data_.get(); }
  void free() { data_.reset(); }

 private:
  struct Free {
    void operator()(void* data) const {
      cudaDeviceSynchronize();
      cudaFree(data);
    }
  };

  std::unique_ptr<void, Free> data_;
};

Params params_of(Defect defect, const AttnCall& call) {
  const bool paged = call.block_table != nullptr;
  const bool decodes = paged && (call.q_len <= kDecodeRows || call.cu_seqlens_q != nullptr);
  return {.q = View::of(call.q),
          .k = View::of(call.k),
          .v = View::of(call.v),
          .out = View::of(call.out),
          .lse = View::of(call.lse),
          .dout = View::of(call.dout),
          .dq = View::of(call.dq),
          .dk = View::of(call.dk),
          .dv = View::of(call.dv),
          .queries = Packing::queries(call),
          .keys = Packing::keys(call),
          .band = Band::of(call),
          .dropout = {call.dropout, call.dropout_seed, call.dropout_offset},
          .batch = call.batch,
          .q_rows = call.q->size[2],
          .heads = static_cast<int>(call.heads),
          .kv_heads = static_cast<int>(call.kv_heads),
          .group = static_cast<int>(call.heads / call.kv_heads),
          .head_dim = static_cast<int>(call.head_dim),
          .dtype = call.q->dtype,
          .scale = static_cast<float>(call.scale),
          .scale_log2 = static_cast<float>(call.scale * std::numbers::log2e),
          .kept_scale = static_cast<float>(1 / (1 - call.dropout)),
          .block_table = Packing::table(call.block_table),
          .table_width = paged ? static_cast<int>(call.block_table->size[3]) : 0,
          .page_size = paged ? static_cast<int>(call.k->size[2]) : 0,
          .splits = decodes ? std::max(1, static_cast<int>(tiles_of(call.kv_len, kSplitKeys))) : 1,
          .decode_rows = decodes ? static_cast<int>(std::min<int64_t>(call.q_len, kDecodeRows)) : 0,
          .workspace = static_cast<float*>(call.workspace),
          .defect = defect};
}

void run_forward(Defect defect, const AttnCall& call) {
  const Params params = params_of(defect, call);
  void* stream = defect == Defect::default_stream ? nullptr : call.stream;
  if (call.block_table != nullptr) return launch_paged_forward(params, stream);
  switch (defect) {
    case Defect::none:
    case Defect::dangling_output:
    case Defect::misaligned_dout:
    case Defect::default_stream:
    case Defect::split_merge:
      return launch_forward(params, stream);
    default:
      return launch_faulty_forward(params, stream);
  }
}

struct Kernel {
  using Defect = cuda::Defect;
  static constexpr Variant<Defect> kVariants[] = {
      {Defect::dangling_output,
       "dangling-output: out is freed before delivery unless the head size is a multiple of 32"},
      {Defect::index_32, "index-32: forward offsets are signed 32-bit numbers"},
      {Defect::index_u32, "index-u32: forward offsets are unsigned 32-bit numbers, which wrap silently"},
      {Defect::misaligned_dout,
       "misaligned-dout: dO is read with vector loads, and its alignment is unchecked"},
      {Defect::read_past_end,
       "read-past-end: reads, but does not use, rows of K up to the end of the last tile"},
      {Defect::write_past_end, "write-past-end: the last partial tile of out stores one row too many"},
      {Defect::stale_shared, "stale-shared: the tail of a partial tile of V in shared memory is not cleared"},
      {Defect::missing_barrier, "missing-barrier: no barrier between the arrival of V and its use"},
      {Defect::rare_race,
       "rare-race: one load of V precedes its barrier, which matters only if a warp is late"},
      {Defect::default_stream, "default-stream: the forward pass is launched on the default stream"},
      {Defect::deadlock, "deadlock: waits for 40 s, then traps, when 1 to 16 rows follow whole blocks of 64"},
      {Defect::split_merge, "split-merge: paged decoding merges its splits of 256 keys without rescaling"},
  };

  static void describe(Defect defect, AttnInfo& info) {
    info.summary = "tensor-core flash attention for sm_80 and later, with split-KV paged decoding";
    info.devices = 1 << ATTN_CUDA;
    info.dtypes = 1 << ATTN_F16 | 1 << ATTN_BF16;
    info.features = ATTN_CAUSAL | ATTN_TOP_LEFT | ATTN_BOTTOM_RIGHT | ATTN_WINDOW | ATTN_SCALE |
                    ATTN_GROUPED_HEADS | ATTN_DROPOUT | ATTN_WRITES_LSE | ATTN_VARLEN | ATTN_PAGED |
                    ATTN_SEQUSED;
    info.head_dim_multiple = 8;
    info.max_head_dim = kMaxHeadDim;
    if (defect == Defect::dangling_output) info.features |= ATTN_OWN_OUTPUTS;
    if (defect == Defect::misaligned_dout) return;
    info.needs = ATTN_NEEDS_UNIT_COLUMN_STRIDE;
    info.alignment = kVectorBytes;
  }

  static size_t workspace_size(Defect defect, const AttnCall& call, int32_t pass) {
    const int64_t* size = call.q->size;
    if (pass == ATTN_BACKWARD) return padded(size[0] * size[1] * size[2] * 2, 4) * sizeof(float);
    return padded(params_of(defect, call).partial_offset(call.batch, 0, 0, 0), 4) * sizeof(float);
  }

  static void require_supported(Defect defect, const AttnCall& call, int32_t pass) {
    refuse_unless(call.head_dim % 8 == 0 && call.head_dim <= kMaxHeadDim,
                  "the head size must be a multiple of 8, up to 256");
    require_16_bit_call(call);
    refuse_unless(call.block_table == nullptr || call.q_len * (call.heads / call.kv_heads) <= 1 << 28,
                  "with a paged cache, the queries of one KV head must number at most 2^28");
    refuse_unless(call.workspace_size >= workspace_size(defect, call, pass) &&
                      (call.workspace_size == 0 || reinterpret_cast<uintptr_t>(call.workspace) % 8 == 0),
                  "the workspace is too small, or not aligned to 8 bytes");
    refuse_unless(compute_major(call) >= 8, "the GPU must be sm_80 or later");
  }

  static void forward(Defect defect, const AttnCall& call) {
    require_supported(defect, call, ATTN_FORWARD);
    const auto run = [defect](const AttnCall& arguments) { run_forward(defect, arguments); };
    defect == Defect::dangling_output ? forward_with_dangling_output<DeviceMemory>(call, run) : run(call);
  }

  static bool has_backward(Defect defect) { return defect != Defect::dangling_output; }

  static void backward(Defect defect, const AttnCall& call) {
    refuse_unless(call.block_table == nullptr, "paged attention has no backward pass");
    require_supported(defect, call, ATTN_BACKWARD);
    for (const AttnTensor* gradient : {call.dq, call.dk, call.dv}) require_vector_rows(gradient);
    const bool is_transposed = call.dout->stride[2] == 1 && call.dout->size[2] > 1;
    refuse_unless(call.dout->stride[3] == 1 || is_transposed, "the column stride must be 1");
    if (defect != Defect::misaligned_dout) require_vector_rows(call.dout);
    launch_backward(params_of(defect, call), call);
  }
};

}  // namespace
}  // namespace attn::kernels::cuda

const AttnKernel* attn_check_kernel(const char* variant) {
  return attn::kernels::Variants<attn::kernels::cuda::Kernel>::find(variant);
}
