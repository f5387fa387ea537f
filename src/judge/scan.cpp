#include "judge/scan.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "attention/slots.hpp"
#include "core/text.hpp"
#include "judge/evidence.hpp"

namespace attn {
namespace {

Tolerate tolerated_in(Role role) {
  if (rule_of(role).is_logit) return Tolerate::minus_infinity;
  return role == Role::lse ? Tolerate::infinity : Tolerate::nothing;
}

std::string amounts(const NonFinite& found) {
  std::vector<std::string> kinds;
  if (found.nans > 0) kinds.push_back(with_commas(found.nans) + " NaN");
  if (found.infinities > 0) kinds.push_back(with_commas(found.infinities) + " Inf");
  return listed(kinds);
}

NonFinite scan_live(Device& device, const Problem& problem, Role role, const TensorView& tensor) {
  const Tolerate tolerate = tolerated_in(role);
  NonFinite all = device.scan(tensor, tolerate);
  // A gradient's unused rows go on into the weights' gradients, so they count.
  if (all.hits.count == 0 || !problem.ragged() || is_gradient(role) || tensor.size != problem.shape_of(role))
    return all;

  NonFinite live;
  live.hits.rows.resize(all.hits.rows.size());
  for (const RowBlock& block : live_blocks(problem, role)) {
    const TensorView view = block.of(tensor);
    const NonFinite found = device.scan(view, tolerate);
    const auto in_whole = [&](Dims index) {
      index[kBatch] += block.batch;
      index[kRow] += block.row;
      return index;
    };
    if (found.hits.count == 0) continue;
    if (live.hits.count == 0 || in_whole(found.hits.first) < live.hits.first)
      live.hits.first = in_whole(found.hits.first);
    live.nans += found.nans;
    live.infinities += found.infinities;
    live.hits.count += found.hits.count;
    for (int64_t row = 0; row < std::ssize(found.hits.rows); ++row) {
      const Dims i = in_whole(unflatten(row * view.size[kColumn], view.size));
      live.hits.rows[(i[kBatch] * tensor.size[kHead] + i[kHead]) * tensor.size[kRow] + i[kRow]] =
          found.hits.rows[row];
    }
  }
  return live;
}

}  // namespace

std::optional<Finding> scan_tensor(Device& device, const Problem& problem, Role role,
                                   const TensorView& tensor) {
  if (!tensor || tensor.dtype == DType::boolean || tensor.dtype == DType::i32) return std::nullopt;
  const TensorView stored = tensor.without_broadcast();
  const NonFinite found = scan_live(device, problem, role, stored);
  if (found.hits.count == 0) return std::nullopt;
  const std::string name(name_of(role));
  return Finding{.code = is_input(role) ? Code::non_finite_input : Code::non_finite_output,
                 .message = fmt::format("{} holds {} in {}", name, amounts(found),
                                        describe_rows(found.hits.rows, stored.size)),
                 .tensor = name,
                 .index = found.hits.first,
                 .notes = {{"first", fmt::format("{}[{}]", name, describe(found.hits.first))}},
                 .pass = pass_of(role)};
}

std::optional<Finding> scan_named(Device& host, const NamedTensor& tensor) {
  if (tensor.view.dtype == DType::boolean || tensor.view.dtype == DType::i32) return std::nullopt;
  const NonFinite found =
      host.scan(tensor.view.without_broadcast(), tolerated_in(tensor.role.value_or(Role::bias)));
  if (found.hits.count == 0) return std::nullopt;
  return Finding{
      .code = tensor.role && is_output(*tensor.role) ? Code::non_finite_output : Code::non_finite_input,
      .message = fmt::format("{} holds {}", tensor.name, amounts(found)),
      .tensor = tensor.name,
      .notes = {{"first", fmt::format("at {}, in the shape ({})", saved_position(tensor, found.hits.first),
                                      fmt::join(tensor.shape, ", "))}}};
}

std::string saved_position(const NamedTensor& tensor, Dims index) {
  std::vector<int64_t> position(tensor.shape.size());
  for (int64_t axis = std::ssize(position) - 1, from = 3; axis >= 0;
       --axis, from = std::max<int64_t>(from - 1, 0)) {
    // The view's first axis stands for all the leading ones.
    position[axis] = index[from] % tensor.shape[axis];
    index[from] /= tensor.shape[axis];
  }
  return fmt::format("[{}]", fmt::join(position, ", "));
}

}  // namespace attn
