#include "sample.hpp"

#include <dlfcn.h>

#include <filesystem>

#include "stage/arguments.hpp"

namespace attn::testing {
namespace {

const AttnKernel& cpu_kernel(const std::string& defect) {
  const auto build = std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
  void* library = dlopen((build / "lib/attn_check/kernels/cpu.so").c_str(), RTLD_NOW);
  if (library == nullptr) throw std::runtime_error(dlerror());
  const auto find = reinterpret_cast<decltype(&attn_check_kernel)>(dlsym(library, "attn_check_kernel"));
  const AttnKernel* kernel = find(defect.c_str());
  if (kernel == nullptr) throw std::runtime_error("no defect is named " + defect);
  return *kernel;
}

Tensors upload(Device& device, Tensors tensors, std::vector<Buffer>& copies) {
  for (TensorView& tensor : tensors.items) {
    if (!tensor) continue;
    void* copy = copies.emplace_back(device.allocate(tensor.span_bytes())).get();
    device.upload(copy, tensor.data, tensor.span_bytes());
    tensor.data = copy;
  }
  return tensors;
}

}  // namespace

void Sample::run(const std::string& defect, int32_t from_pass) {
  const Problem& p = problem;
  for (const Role role : kOutputs) {
    if (!p.uses(role)) continue;
    memory[role].assign(count_of(p.shape_of(role)) * size_of(p.dtype_of(role)), {});
    inputs[role] = TensorView::dense(memory[role].data(), p.dtype_of(role), p.shape_of(role));
  }
  Tensors tensors;
  for (const Role role : kRoles) {
    if (p.uses(role)) tensors[role] = inputs[role];
    if (p.uses(role) && is_index(role))
      tensors[role] =
          TensorView::dense(const_cast<int32_t*>(p.indices(role).data()), DType::i32, p.shape_of(role));
  }
  CallArguments arguments;
  AttnCall call = arguments.describe({.subject = {p}}, tensors, {.features = ~uint64_t{0}, .backward = true});
  std::array<char, 256> message{};
  call.message = message.data();
  call.message_size = message.size();
  for (int32_t pass = ATTN_FORWARD; pass <= (p.backward ? ATTN_BACKWARD : ATTN_FORWARD); ++pass) {
    const AttnKernel& kernel = cpu_kernel(pass < from_pass ? "" : defect);
    call.workspace_size = kernel.workspace_size(kernel.self, &call, pass);
    std::vector<std::byte> workspace(call.workspace_size);
    call.workspace = workspace.data();
    if ((pass == ATTN_FORWARD ? kernel.forward : kernel.backward)(kernel.self, &call) != ATTN_OK) {
      throw std::runtime_error(message.data());
    }
  }
}

void Sample::change(Role role, const std::function<double(const Dims&, double)>& value) {
  const TensorView tensor = inputs[role].without_broadcast();
  for (int64_t i = 0; i < tensor.count(); ++i) {
    const Dims at = unflatten(i, tensor.size);
    tensor.set(at, value(at, tensor.at(at)));
  }
}

double Sample::excess() const {
  const auto cpu = open_device({});
  const Reference reference = compute_reference(*cpu, problem, inputs, ErrorModel::standard(problem));
  double largest = 0;
  for (const Role role : kOutputs) {
    if (!inputs[role]) continue;
    const Comparison c =
        cpu->compare(inputs[role], reference.expected[role], largest_finite(inputs[role].dtype));
    largest = std::max(largest, c.typical.ratio);
  }
  return largest;
}

std::optional<Diagnosis> Sample::diagnose_on(Device& device, const DiagnoseOptions& options) const {
  std::vector<Buffer> copies;
  return diagnose(device, problem, upload(device, inputs, copies), options);
}

std::vector<Role> Sample::unexcused_on(Device& device, const std::vector<Cause>& shortcuts,
                                       Inputs kind) const {
  std::vector<Buffer> copies;
  return unexcused_results(device, problem, upload(device, inputs, copies), shortcuts, kind);
}

}  // namespace attn::testing
