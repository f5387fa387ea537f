// The torch:* kernels: PyTorch's public attention call, with one back end enabled.

#include <ATen/Context.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <string>
#include <string_view>
#include <utility>

#include "allocator.hpp"
#include "dtypes.hpp"
#include "streams.hpp"

namespace {

/// From a forward call, for its backward call.
struct Graph {
  at::Tensor out;
  std::vector<at::Tensor> inputs;
};

/// A tensor that the calls of a series share.
struct Shared {
  at::Tensor tensor;
  uint64_t series = 0;
  uint64_t contents = 0;
};

struct Backend {
  std::string_view name;
  const char* python_name;
  const char* summary;
  uint32_t devices;
  AttnKernel table;
  std::array<Graph, 2> graphs;   // Of a call, and of one that is nested in it.
  std::array<Shared, 4> shared;  // Q, K, V and the bias.
};

bool contains(std::string_view text, std::string_view part) { return text.find(part) != text.npos; }

AttnStatus say(const AttnCall& call, AttnStatus status, const std::string& message) {
  std::snprintf(call.message, call.message_size, "%s", message.c_str());
  return status;
}

/// PyTorch gives its reasons for passing over a back end as warnings.
struct Reasons final : c10::WarningHandler {
  std::string text;

  void process(const c10::Warning& warning) override {
    const std::string& message = warning.msg();
    if (contains(message, "runtime disabled") || contains(message, "not used because")) return;
    if (!contains(text, message)) text += (text.empty() ? "" : " ") + message;
  }
};

bool states_a_limit(const std::string& error) {
  if (contains(error, "INTERNAL ASSERT")) return false;
  return std::ranges::any_of(std::array{"support", "not implemented", "must", "requires", "only", "align"},
                             [&](const char* mark) { return contains(error, mark); });
}

/// All that the forward pass throws comes from the operator's own checks.
AttnStatus explain(const AttnCall& call, int pass, const std::string& error, const Reasons& reasons) {
  if (contains(error, "out of memory") || contains(error, "can't allocate memory") ||
      contains(error, "ALLOC_FAILED") || contains(error, "_STATUS_NOT_INITIALIZED")) {
    return say(call, ATTN_UNDECIDED, error);
  }
  for (const char* mark :
       {"CUDA error", "CUDA driver error", "_STATUS_EXECUTION_FAILED", "mha_graph.execute"}) {
    if (contains(error, mark)) return say(call, ATTN_ERROR, error.substr(0, error.find('\n')));
  }
  if (pass == ATTN_BACKWARD && !states_a_limit(error))
    return say(call, ATTN_RAISED, "RuntimeError: " + error);
  const bool passed_over = contains(error, "No available kernel") || contains(error, "No viable backend");
  return say(call, ATTN_REFUSED, passed_over && !reasons.text.empty() ? reasons.text : error);
}

c10::Device device_of(const AttnCall& call) {
  if (call.device == ATTN_CPU) return c10::kCPU;
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(call.device_index)};
}

struct AllocationScope {
  explicit AllocationScope(const AttnHost* host) {
    if (host->wants_allocations != 0) attn_torch_allocate_from(host);
  }
  AllocationScope(const AllocationScope&) = delete;
  AllocationScope& operator=(const AllocationScope&) = delete;
  ~AllocationScope() { attn_torch_allocate_from(nullptr); }
};

/// Runs one pass on the call's stream and allocator, and turns what it throws into a status.
template <class Work>
AttnStatus run(const AttnCall& call, int pass, const Work& work) {
  Reasons reasons;
  const c10::WarningUtils::WarningHandlerGuard listening(&reasons);
  try {
    std::optional<StreamScope> stream;
    if (call.device == ATTN_CUDA) stream.emplace(call.stream, call.device_index);
    const AllocationScope allocations(call.host);
    return work();
  } catch (const c10::Error& error) {
    return explain(call, pass, error.what_without_backtrace(), reasons);
  } catch (const std::bad_alloc&) {
    return say(call, ATTN_UNDECIDED, "out of memory");
  } catch (const std::exception& error) {
    return explain(call, pass, error.what(), reasons);
  }
}

/// PyTorch takes every storage to be aligned, so an unaligned address becomes a storage offset.
at::Tensor borrow(const AttnCall& call, const AttnTensor& view) {
  const c10::ScalarType type = kScalarTypes.at(view.dtype);
  const size_t past = reinterpret_cast<uintptr_t>(view.data) % 64;
  return at::for_blob(static_cast<char*>(view.data) - past, {view.size, 4})
      .strides(c10::IntArrayRef(view.stride, 4))
      .storage_offset(static_cast<int64_t>(past / c10::elementSize(type)))
      .options(at::TensorOptions(type).device(device_of(call)))
      .target_device(device_of(call))
      .make_tensor();
}

/// Within a series, the tensor of the call before, with a new version if its elements have changed.
at::Tensor lend(const AttnCall& call, const AttnTensor& view, Shared& shared) {
  at::Tensor tensor = borrow(call, view);
  if (call.series == 0) return tensor;
  const at::Tensor& old = shared.tensor;
  if (shared.series == call.series && old.data_ptr() == tensor.data_ptr() && old.dtype() == tensor.dtype() &&
      old.sizes() == tensor.sizes() && old.strides() == tensor.strides()) {
    tensor = old;
    if (shared.contents != view.contents) tensor.unsafeGetTensorImpl()->bump_version();
  }
  shared = {tensor, call.series, view.contents};
  return tensor;
}

bool is_wanted(const AttnCall& call, int input) { return (call.frozen >> (ATTN_DQ + input) & 1U) == 0; }

AttnStatus deliver(const AttnCall& call, int32_t output, const at::Tensor& tensor) {
  if (!tensor.defined()) return call.host->deliver(call.host->self, output, nullptr);
  AttnTensor view{sizeof view, tensor.data_ptr(), dtype_of(tensor.scalar_type()), {}, {}};
  for (int axis = 0; axis < 4; ++axis) {
    view.size[axis] = tensor.size(axis);
    view.stride[axis] = tensor.stride(axis);
  }
  return call.host->deliver(call.host->self, output, &view);
}

void enable_only(std::string_view name) {
  at::Context& context = at::globalContext();
  context.setSDPUseFlash(name == "flash");
  context.setSDPUseMemEfficient(name == "efficient");
  context.setSDPUseCuDNN(name == "cudnn");
  context.setSDPUseMath(name == "math");
  context.setSDPUseOverrideable(false);
}

/// The odd factor keeps (seed + 1, offset) apart from (seed, offset + 1).
uint64_t seed_of(const AttnCall& call) {
  return call.dropout_seed + call.dropout_offset * 0x9e3779b97f4a7c15U;
}

std::optional<double> stated_scale(const AttnCall& call) {
  if (call.scale == 1 / std::sqrt(static_cast<double>(call.head_dim))) return std::nullopt;
  return call.scale;
}

AttnStatus forward(void* self, const AttnCall* call) {
  Backend& backend = *static_cast<Backend*>(self);
  Graph& graph = backend.graphs.at(call->nested) = {};
  attn_torch_trim_cache(call);
  return run(*call, ATTN_FORWARD, [&] {
    enable_only(backend.name);
    if (call->dropout > 0) {
      at::Generator generator = at::globalContext().defaultGenerator(device_of(*call));
      generator.set_current_seed(seed_of(*call));
    }
    std::vector<at::Tensor> inputs;
    for (const AttnTensor* view : {call->q, call->k, call->v}) {
      const auto i = static_cast<int>(inputs.size());
      inputs.push_back(lend(*call, *view, backend.shared.at(i)));
      inputs.back().set_requires_grad(call->backward_follows != 0 && is_wanted(*call, i));
    }
    std::optional<at::Tensor> bias;
    if (call->bias != nullptr) bias = lend(*call, *call->bias, backend.shared.back());
    if (bias) bias->set_requires_grad(call->backward_follows != 0 && call->dbias != nullptr);
    if (call->dbias != nullptr) {
      inputs.push_back(*bias);
      bias = bias->slice(0, 0, call->dbias->size[0]).slice(1, 0, call->dbias->size[1]);
    }
    const c10::InferenceMode inference(call->grad_mode == ATTN_INFERENCE);
    const c10::AutoGradMode gradients(call->grad_mode == ATTN_GRAD_ENABLED);
    const at::Tensor out = at::scaled_dot_product_attention(
        inputs[0], inputs[1], inputs[2], bias, call->dropout, call->causal != 0, stated_scale(*call),
        call->heads != call->kv_heads);
    if (call->backward_follows != 0) graph = {out, std::move(inputs)};
    return deliver(*call, ATTN_OUT, out);
  });
}

AttnStatus backward(void* self, const AttnCall* call) {
  Backend& backend = *static_cast<Backend*>(self);
  Graph graph = std::exchange(backend.graphs.at(call->nested), {});
  if (!graph.out.defined() || !graph.out.requires_grad())
    return say(*call, ATTN_REFUSED, "the result has no grad_fn");
  std::erase_if(graph.inputs, [](const at::Tensor& input) { return !input.requires_grad(); });
  return run(*call, ATTN_BACKWARD, [&] {
    const auto gradients =
        torch::autograd::grad({graph.out}, graph.inputs, {borrow(*call, *call->dout)}, {}, false, true);
    AttnStatus status = deliver(*call, ATTN_OUT, graph.out);
    auto gradient = gradients.begin();
    for (int i = 0; i < 3 && status == ATTN_OK; ++i) {
      if (is_wanted(*call, i)) status = deliver(*call, ATTN_DQ + i, *gradient++);
    }
    if (call->dbias == nullptr || status != ATTN_OK) return status;
    const at::Tensor& dbias = gradients.back();
    return deliver(*call, ATTN_DBIAS,
                   dbias.defined() ? dbias.to(at::kFloat).sum_to_size({call->dbias->size, 4}) : dbias);
  });
}

AttnStatus python_source(void* self, const AttnCall* call) {
  const auto number = [](double value) {
    std::array<char, 32> text{};
    for (int digits = 15; digits <= 17 && (digits == 15 || std::strtod(text.data(), nullptr) != value);
         ++digits) {
      std::snprintf(text.data(), text.size(), "%.*g", digits, value);
    }
    return std::string(text.data());
  };
  std::string options;
  if (call->bias != nullptr) options += ", attn_mask=bias";
  if (call->dbias != nullptr)
    options +=
        "[:" + std::to_string(call->dbias->size[0]) + ", :" + std::to_string(call->dbias->size[1]) + "]";
  if (call->dropout > 0) options += ", dropout_p=" + number(call->dropout);
  if (call->causal != 0) options += ", is_causal=True";
  if (stated_scale(*call)) options += ", scale=" + number(call->scale);
  if (call->heads != call->kv_heads) options += ", enable_gqa=True";

  std::string source =
      call->bias != nullptr ? "def attention(q, k, v, bias):\n" : "def attention(q, k, v):\n";
  source += "    import torch\n    from torch.nn.attention import SDPBackend, sdpa_kernel\n\n";
  if (call->dropout > 0) source += "    torch.manual_seed(" + std::to_string(seed_of(*call)) + ")\n";
  source +=
      std::string("    with sdpa_kernel(SDPBackend.") + static_cast<Backend*>(self)->python_name + "):\n";
  source += "        return torch.nn.functional.scaled_dot_product_attention(q, k, v" + options + ")\n";
  return say(*call, ATTN_OK, source);
}

// No limit on strides or alignment is declared: what PyTorch accepts, it must get right.
void describe(void* self, AttnInfo* info) {
  const Backend& backend = *static_cast<Backend*>(self);
  info->summary = backend.summary;
  info->devices = backend.devices;
  info->dtypes = 1U << ATTN_F32 | 1U << ATTN_F16 | 1U << ATTN_BF16;
  info->features = ATTN_CAUSAL | ATTN_TOP_LEFT | ATTN_SCALE | ATTN_BIAS | ATTN_BOOL_MASK |
                   ATTN_GROUPED_HEADS | ATTN_V_DIM | ATTN_DROPOUT | ATTN_OWN_OUTPUTS | ATTN_INTERLEAVED |
                   ATTN_GRAD_MODES | ATTN_SAME_OBJECTS | ATTN_BIAS_GRADIENT;
}

}  // namespace

const AttnKernel* attn_check_kernel(const char* variant) {
  constexpr uint32_t kGpu = 1U << ATTN_CUDA;
  constexpr uint32_t kBoth = kGpu | 1U << ATTN_CPU;
  // Never destroyed: a kept graph must not outlive PyTorch's own statics.
  static auto& backends = *new std::array<Backend, 4>{{
      {"flash", "FLASH_ATTENTION", "scaled_dot_product_attention with only flash attention enabled", kBoth},
      {"efficient", "EFFICIENT_ATTENTION",
       "scaled_dot_product_attention with only efficient attention enabled", kGpu},
      {"cudnn", "CUDNN_ATTENTION", "scaled_dot_product_attention with only cuDNN attention enabled", kGpu},
      {"math", "MATH", "scaled_dot_product_attention with only the math back end enabled", kBoth},
  }};
  for (Backend& backend : backends) {
    if (backend.name != variant) continue;
    backend.table = {sizeof(AttnKernel), &backend, describe, nullptr, forward, backward, python_source};
    return &backend.table;
  }
  return nullptr;
}
