#include "stage/inputs.hpp"

#include <fmt/format.h>

#include "core/error.hpp"

namespace attn {
namespace {

TensorView leading_part(const TensorView& saved, const TensorView& wanted, Role role) {
  TensorView part = saved;
  for (int axis = 0; axis < 4; ++axis) {
    if (!saved || wanted.size[axis] > saved.size[axis]) {
      throw InputError(
          fmt::format("the saved tensors hold no {} of the size that the case needs", name_of(role)));
    }
    part.size[axis] = wanted.size[axis];
  }
  return part;
}

}  // namespace

void InputWriter::write(Device& device, const Case& subject, const Tensors& tensors) {
  const Problem& problem = subject.problem;
  for (const Role role : kValueInputs) {
    const TensorView to = tensors[role].without_broadcast();
    if (!to || to.count() == 0) continue;
    if (subject.source) {
      device.copy_from_host(to, leading_part(read(*subject.source).tensors[role], to, role));
    } else {
      device.generate(to, distribution_of(problem, subject.recipe, role));
    }
  }
  for (const Role role : kIndexInputs) {
    if (tensors[role])
      device.upload(tensors[role].data, problem.indices(role).data(), tensors[role].span_bytes());
  }
  if (subject.nan) {
    TensorView element = tensors[subject.nan->role];
    for (int axis = 0; axis < 4; ++axis) element = element.slice(axis, subject.nan->index[axis], 1);
    // The usual quiet NaN, which is not the poison's.
    float nan = std::numeric_limits<float>::quiet_NaN();
    device.copy_from_host(element, TensorView::dense(&nan, DType::f32, element.size));
  }
}

const SavedCase& InputWriter::read(const Source& source) {
  if (source_ != source) {
    saved_ = read_calls({source.files.begin(), source.files.end()}, source.options)
                 .at(source.call)
                 .readings.at(source.reading);
    source_ = source;
  }
  return saved_;
}

Snapshot::Snapshot(Device& device, const Tensors& tensors, std::span<const Role> roles) : device_(device) {
  for (const Role role : roles) {
    const TensorView view = tensors[role].without_broadcast();
    if (view) copies_.emplace_back(view, device.make_tensor(view.dtype, view.size));
  }
  take();
}

void Snapshot::take() const {
  for (const auto& [view, copy] : copies_) device_.copy(copy.view, view);
}

void Snapshot::restore() const {
  for (const auto& [view, copy] : copies_) device_.copy(view, copy.view);
}

Tensor make_like(Device& device, const TensorView& like, DType dtype) {
  Tensor tensor = device.make_tensor(dtype, like.without_broadcast().size);
  for (int axis = 0; axis < 4; ++axis) {
    if (tensor.view.size[axis] != like.size[axis]) tensor.view.stride[axis] = 0;
  }
  tensor.view.size = like.size;
  return tensor;
}

}  // namespace attn
