// The entry points of the `cpu` kernel, and the planted defects that lie in how a call is set up.
#include <sys/mman.h>

#include <array>
#include <chrono>
#include <map>

#include "kernels/common/own_outputs.hpp"
#include "kernels/cpu/job.hpp"

namespace attn::kernels::cpu {
namespace {

class Mapping {
 public:
  explicit Mapping(size_t bytes)
      : data_(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)),
        bytes_(bytes) {
    if (data_ == MAP_FAILED) throw std::bad_alloc();
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() { free(); }

  void* data() const { return data_; }
  void free() {
    if (bytes_ != 0) munmap(data_, bytes_);
    bytes_ = 0;
  }

 private:
  void* data_;
  size_t bytes_;
};

AttnTensor with_strides(AttnTensor tensor, const int64_t* strides) {
  std::copy_n(strides, 4, tensor.stride);
  return tensor;
}

AttnTensor as_dense(const AttnTensor& tensor) {
  const int64_t* size = tensor.size;
  return with_strides(tensor, std::array{size[1] * size[2] * size[3], size[2] * size[3], size[3], 1L}.data());
}

AttnTensor with_planned_strides(const AttnTensor& k) {
  static std::map<std::array<int64_t, 4>, std::array<int64_t, 4>> plans;
  return with_strides(k,
                      plans.try_emplace(std::to_array(k.size), std::to_array(k.stride)).first->second.data());
}

AttnTensor packed_once(const AttnTensor& k) {
  static AttnTensor source{};
  static std::vector<float> values;
  AttnTensor packed = as_dense(k);
  if (k.data != source.data || k.dtype != source.dtype || !std::ranges::equal(k.size, source.size)) {
    values.resize(k.size[0] * packed.stride[0]);
    const Rows rows(&k, Defect::none);
    for (int64_t i = 0; i < k.size[0] * k.size[1] * k.size[2]; ++i) {
      rows.read({i / k.size[2] / k.size[1], i / k.size[2] % k.size[1], i % k.size[2]},
                &values[i * k.size[3]]);
    }
    source = k;
  }
  packed.data = values.data();
  packed.dtype = ATTN_F32;
  return packed;
}

/// Waits for the first tile of every sequence, which an empty one never has.
void await_first_tiles(const AttnCall& call) {
  const auto limit = std::chrono::steady_clock::now() + std::chrono::seconds(60);
  for (int64_t sequence = 0; sequence < call.batch;) {
    if (Packing::keys(call).extent(sequence).length > 0) ++sequence;
    if (std::chrono::steady_clock::now() > limit) return;
  }
}

void run_pass(Defect defect, const AttnCall& given, int32_t pass) {
  if (defect == Defect::grid_limit && std::max(given.batch, given.heads) > 65535) {
    throw Stop(ATTN_ERROR, "launch failed: invalid grid size");
  }
  if (given.merge_parts > 0) return run_merge(Job(defect, given, pass));
  if (given.k_new != nullptr) append_rows(defect, given);
  AttnCall call = given;
  const bool has_values = call.k_scales == nullptr;
  AttnTensor changed{};
  const auto replace = [&](const AttnTensor*& slot, const AttnTensor& tensor) {
    changed = tensor;
    slot = &changed;
  };
  if (defect == Defect::plan_cache) replace(call.k, with_planned_strides(*call.k));
  if (defect == Defect::pointer_cache && call.block_table == nullptr && has_values)
    replace(call.k, packed_once(*call.k));
  if (defect == Defect::v_uses_k_strides && call.v_dim == call.head_dim) {
    replace(call.v, with_strides(*call.v, call.k->stride));
  }
  if (defect == Defect::latent_last_columns && call.latent > 0 && has_values) {
    AttnTensor last = *call.v;
    const int64_t skipped = (call.head_dim - call.latent) * last.stride[3];
    last.data = static_cast<char*>(last.data) + skipped * size_of(static_cast<DType>(last.dtype));
    replace(call.v, last);
  }
  if (defect == Defect::assumes_dense_dout && pass == ATTN_BACKWARD) replace(call.dout, as_dense(*call.dout));
  const bool is_forward_only =
      defect == Defect::index_32 || defect == Defect::index_u32 || defect == Defect::misaligned;
  const Job job(is_forward_only && pass == ATTN_BACKWARD ? Defect::none : defect, call, pass);
  pass == ATTN_FORWARD ? run_forward(job) : run_backward(job);
}

struct Kernel {
  using Defect = cpu::Defect;
  static constexpr const auto& kVariants = kDefects;

  static void describe(Defect defect, AttnInfo& info) {
    info.summary = "tiled, threaded attention on the CPU, with every option";
    info.devices = 1 << ATTN_CPU;
    info.dtypes = 1 << ATTN_F32 | 1 << ATTN_F16 | 1 << ATTN_BF16 | 1 << ATTN_E4M3 | 1 << ATTN_E5M2;
    info.features = ATTN_CAUSAL | ATTN_TOP_LEFT | ATTN_BOTTOM_RIGHT | ATTN_WINDOW | ATTN_SCALE |
                    ATTN_SOFTCAP | ATTN_BIAS | ATTN_BOOL_MASK | ATTN_GROUPED_HEADS | ATTN_V_DIM |
                    ATTN_DROPOUT | ATTN_WRITES_LSE | ATTN_ALIBI | ATTN_SINKS | ATTN_VARLEN | ATTN_PAGED |
                    ATTN_SEQUSED | ATTN_BIAS_GRADIENT | ATTN_SINK_GRADIENT | ATTN_DIAGONAL | ATTN_MASK_MOD |
                    ATTN_SCORE_MOD | ATTN_CHUNK | ATTN_LATENT | ATTN_KV_DTYPE | ATTN_APPEND;
    info.features |= ATTN_NEW_ROWS | ATTN_KV_CODES | ATTN_SLOT_LISTS | ATTN_BLOCK_LISTS | ATTN_LIST_COUNTS |
                     ATTN_LIST_PADDING;
    // Its own results are shaped after Q, which a merge lacks.
    info.features |= defect == Defect::dangling_output ? uint64_t{ATTN_OWN_OUTPUTS} : ATTN_MERGE;
  }

  static size_t workspace_size(Defect defect, const AttnCall& call, int32_t pass) {
    if (call.merge_parts > 0) return 0;
    return pass == ATTN_FORWARD ? forward_workspace(defect, call) : backward_workspace(call);
  }

  static void require_workspace(Defect defect, const AttnCall& call, int32_t pass) {
    refuse_unless(call.workspace_size >= workspace_size(defect, call, pass), "the workspace is too small");
  }

  static void forward(Defect defect, const AttnCall& call) {
    require_workspace(defect, call, ATTN_FORWARD);
    if (defect == Defect::hang_on_empty) await_first_tiles(call);
    const auto run = [defect](const AttnCall& arguments) { run_pass(defect, arguments, ATTN_FORWARD); };
    defect == Defect::dangling_output ? forward_with_dangling_output<Mapping>(call, run) : run(call);
  }

  static bool has_backward(Defect defect) { return defect != Defect::dangling_output; }

  static void backward(Defect defect, const AttnCall& call) {
    refuse_unless(call.block_table == nullptr && call.k_descale == nullptr,
                  "paged and fp8 attention have no backward pass");
    require_workspace(defect, call, ATTN_BACKWARD);
    run_pass(defect, call, ATTN_BACKWARD);
  }
};

}  // namespace
}  // namespace attn::kernels::cpu

const AttnKernel* attn_check_kernel(const char* variant) {
  return attn::kernels::Variants<attn::kernels::cpu::Kernel>::find(variant);
}
