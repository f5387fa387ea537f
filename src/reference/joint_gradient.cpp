#include "reference/joint_gradient.hpp"

#include <utility>

namespace attn::reference {

void join_gradients(Device& device, const ErrorModel& model, Reference& reference) {
  const Expected& dk = reference.expected[Role::dk];
  const Expected dv = std::exchange(reference.expected[Role::dv], {});
  const auto add = [&](const TensorView& whole, const TensorView& part, const Tensor* rounded) {
    const TensorView columns = whole.slice(kColumn, 0, part.size[kColumn]);
    Tensor sum = device.to_host(columns);
    const Tensor term = device.to_host(part);
    for (int64_t i = 0; i < part.count(); ++i) {
      // A NaN has made the element unchecked already.
      const double rounding =
          rounded != nullptr ? greater(model.output * std::abs(load(rounded->view.data, DType::f64, i)), 0.0)
                             : 0;
      store(sum.view.data, part.dtype, i,
            load(sum.view.data, part.dtype, i) + load(term.view.data, part.dtype, i) + rounding);
    }
    device.copy_from_host(columns, sum.view);
    return sum;
  };
  const Tensor values = add(dk.value, dv.value, nullptr);
  add(dk.typical, dv.typical, &values);
  add(dk.worst, dv.worst, &values);
}

}  // namespace attn::reference
