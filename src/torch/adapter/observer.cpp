// Describes PyTorch's operator calls to `capture`, which decides what they mean.

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/record_function.h>
#include <dlfcn.h>

#include <atomic>
#include <mutex>

#include "attn_check.h"
#include "dtypes.hpp"
#include "observed.h"

namespace {

std::atomic<const AttnObserverHooks*> current_hooks = nullptr;

/// Numbers storages. A weak reference keeps a storage's address from being reused, but not its memory.
class StorageNumbers {
 public:
  uint64_t of(const c10::Storage& storage) {
    const std::lock_guard lock(mutex_);
    if (const auto found = known_.find(storage.unsafeGetStorageImpl()); found != known_.end()) {
      return found->second.number;
    }
    if (known_.size() >= sweep_at_) {
      std::erase_if(known_, [](const auto& item) { return item.second.reference.expired(); });
      sweep_at_ = 2 * known_.size() + 256;
    }
    known_.emplace(storage.unsafeGetStorageImpl(), Entry{storage.getWeakStorageImpl(), ++last_});
    return last_;
  }

 private:
  struct Entry {
    c10::weak_intrusive_ptr<c10::StorageImpl> reference;
    uint64_t number;
  };
  std::mutex mutex_;
  std::unordered_map<const c10::StorageImpl*, Entry> known_;
  size_t sweep_at_ = 256;
  uint64_t last_ = 0;
};

StorageNumbers& storage_numbers = *new StorageNumbers;  // Never destroyed: operators run during exit too.

/// Looked up, not linked: a C++ program may use only the CPU libraries of a PyTorch that has CUDA.
void* current_stream(int32_t device) {
  static const auto get = reinterpret_cast<int32_t (*)(int32_t, void**)>(
      dlsym(dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD), "aoti_torch_get_current_cuda_stream"));
  void* stream = nullptr;
  TORCH_CHECK(get != nullptr && get(device, &stream) == 0, "no current stream");
  return stream;
}

bool stands_in(const at::Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kWrappers{
      Key::Python,  Key::Functionalize, Key::FuncTorchBatched, Key::FuncTorchGradWrapper,
      Key::Batched, Key::ZeroTensor,    Key::Negative};
  return tensor.key_set().has_any(kWrappers) || tensor.is_meta() || tensor.is_nested() ||
         !tensor.has_storage();
}

void describe_tensor(const at::Tensor& tensor, AttnSeenValue& seen) {
  seen.kind = stands_in(tensor) ? ATTN_SEEN_STAND_IN : ATTN_SEEN_UNREADABLE;
  if (seen.kind == ATTN_SEEN_STAND_IN || tensor.dim() > 4 || !(tensor.is_cpu() || tensor.is_cuda())) return;
  seen.rank = static_cast<int32_t>(tensor.dim());
  seen.offset = tensor.storage_offset();
  seen.element_size = static_cast<int32_t>(tensor.element_size());
  int64_t end = seen.offset + 1;
  for (int axis = 0; axis < seen.rank; ++axis) {
    seen.size[axis] = tensor.size(axis);
    seen.stride[axis] = tensor.stride(axis);
    end += (seen.size[axis] - 1) * seen.stride[axis];
  }
  // Sharded training frees a storage by resizing it, under tensors that still have their shapes.
  if (tensor.numel() > 0 && static_cast<size_t>(end * seen.element_size) > tensor.storage().nbytes()) return;
  seen.kind = ATTN_SEEN_TENSOR;
  seen.data = const_cast<void*>(tensor.const_data_ptr());
  seen.dtype = dtype_of(tensor.scalar_type());
  seen.device = tensor.is_cuda() ? tensor.get_device() : -1;
  seen.storage = storage_numbers.of(tensor.storage());
}

std::vector<AttnSeenValue> describe(c10::ArrayRef<const c10::IValue> values) {
  std::vector<AttnSeenValue> described(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    const c10::IValue& value = values[i];
    if (value.isTensor() && value.toTensor().defined()) {
      describe_tensor(value.toTensor(), described[i]);
    } else if (value.isBool() || value.isInt() || value.isDouble()) {
      described[i].kind = ATTN_SEEN_NUMBER;
      described[i].number = value.isDouble() ? value.toDouble()
                            : value.isInt()  ? value.toInt()
                                             : value.toBool();
    }
  }
  return described;
}

/// An interpreter hands over its whole stack, with the operator's values on top.
c10::ArrayRef<const c10::IValue> last(const c10::IValue* values, size_t size, size_t wanted) {
  const size_t count = std::min(size, wanted);
  return c10::ArrayRef<const c10::IValue>(values, size).slice(size - count);
}

struct OpenCall final : at::ObserverContext {
  const AttnObserverHooks* hooks = nullptr;
  void* open = nullptr;
  size_t result_count = 0;
  std::vector<c10::IValue> arguments;  // They are read again after the call, which may have released them.
};

std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& function) noexcept {
  const AttnObserverHooks* hooks = current_hooks;
  if (hooks == nullptr || hooks->wants(function.name()) == 0) return nullptr;
  auto context = std::make_unique<OpenCall>();
  const std::optional<c10::FunctionSchema> schema = function.operator_schema();
  std::vector<AttnSeenValue> arguments(1, {.name = "q", .kind = ATTN_SEEN_UNREADABLE});
  AttnSeenCall call{.name = function.name()};
  try {
    const auto inputs =
        last(function.inputs().data(), function.inputs().size(), schema ? schema->arguments().size() : 0);
    std::vector<AttnSeenValue> described = describe(inputs);
    for (size_t i = 0; i < described.size(); ++i) described[i].name = schema->arguments()[i].name().c_str();
    if (!described.empty() && described[0].kind == ATTN_SEEN_TENSOR && described[0].device >= 0) {
      call.stream = current_stream(described[0].device);
    }
    context->arguments.assign(inputs.begin(), inputs.end());
    arguments = std::move(described);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the call is counted as unreadable.
  }
  call.arguments = arguments.data();
  call.count = arguments.size();
  context->hooks = hooks;
  context->result_count = schema ? schema->returns().size() : 0;
  context->open = hooks->begin(&call);
  return context->open != nullptr ? std::move(context) : nullptr;
}

void on_end(const at::RecordFunction& function, at::ObserverContext* context) noexcept {
  if (context == nullptr) return;
  const auto& call = *static_cast<OpenCall*>(context);
  std::vector<AttnSeenValue> results;
  try {
    const auto outputs = last(function.outputs().data(), function.outputs().size(), call.result_count);
    const bool is_list = outputs.size() == 1 && outputs[0].isList();
    const c10::ArrayRef<c10::IValue> items = is_list ? outputs[0].toListRef() : c10::ArrayRef<c10::IValue>();
    results = describe(is_list ? last(items.data(), items.size(), items.size()) : outputs);
  } catch (const std::exception&) {
    results.assign(1, {.kind = ATTN_SEEN_UNREADABLE});
  }
  // An operator that only fills its arguments has no results, yet did not throw.
  if (call.result_count == 0 && std::uncaught_exceptions() == 0) results.resize(1);
  call.hooks->end(call.open, results.data(), results.size());
}

}  // namespace

/// Null stops the observing, and with it the cost of collecting each operator's arguments.
extern "C" ATTN_EXPORT void attn_torch_observe(const AttnObserverHooks* hooks) {
  static const at::CallbackHandle handle = at::addGlobalCallback(at::RecordFunctionCallback(on_start, on_end)
                                                                     .needsInputs(true)
                                                                     .needsOutputs(true)
                                                                     .scopes({at::RecordScope::FUNCTION}));
  current_hooks = hooks;
  if (hooks != nullptr) {
    at::reenableCallback(handle);
  } else {
    at::disableCallback(handle);
  }
}
