#include "trial/trial.hpp"

#include <algorithm>

namespace attn {
namespace {

constexpr int kPackedStorage = 1 << 20;  // Beyond the numbers that files give out.

/// (batch, row, the heads of Q, then of K, then of V), as one projection produces them.
Site packed_site(const Trial& trial, Role role) {
  Site site{.storage = kPackedStorage};
  int64_t pitch = 0;
  int64_t rows = 1;
  for (const Role member : {Role::q, Role::k, Role::v}) {
    if (!trial.placements[member].packed || is_within_keys(trial.problem(), member)) continue;
    const Dims size = trial.problem().shape_of(member);
    if (member == role) site.offset = pitch;
    pitch += size[kHead] * size[kColumn];
    rows = std::max(rows, size[kRow]);
  }
  site.stride = {rows * pitch, trial.problem().shape_of(role)[kColumn], pitch, 1};
  return site;
}

AxisOrder natural_order(const Trial& trial, Role role) {
  if (role == Role::bias || std::ranges::count(kStrided, role) == 0) return kHeadMajor;
  const Problem& problem = trial.problem();
  const bool by_token =
      has_key_rows(role) ? problem.paged() || !problem.cu_seqlens_k.empty() : !problem.cu_seqlens_q.empty();
  return by_token ? kRowMajor : trial.natural_order;
}

}  // namespace

Poison Poison::replaced_by(uint8_t byte) const {
  Poison other = *this;
  for (int& fill : other.bytes) fill = fill > 0 ? byte : fill;
  return other;
}

bool has_own_memory(const Problem& problem, Role role) {
  return problem.uses(role) && role != Role::dropout_keep && !is_within_keys(problem, role);
}

Site site_of(const Trial& trial, Role role) {
  if (is_within_keys(trial.problem(), role)) return site_of(trial, Role::k);
  const Placement& placement = trial.placements[role];
  if (placement.stride) return {*placement.stride, placement.offset, placement.storage};
  if (placement.packed) return packed_site(trial, role);

  const Dims size = trial.problem().shape_of(role);
  const AxisOrder order = placement.order.value_or(natural_order(trial, role));
  const auto is_broadcast = [&](int axis) {
    return ((placement.broadcast | trial.problem().summed_axes(role)) >> axis & 1U) != 0;
  };
  Dims room = size;
  room[order[3]] += placement.pad;
  room[kRow] += placement.spare_rows;
  for (int axis = 0; axis < 4; ++axis) {
    if (is_broadcast(axis) || axis == placement.far_axis) room[axis] = 1;
  }
  Site site{dense_strides(room, order), placement.offset};
  if (placement.far_axis >= 0) {
    // An odd multiple of 1,024 keeps the stride aligned, and keeps a wrapped offset off the right element.
    const int64_t steps = std::max<int64_t>(size[placement.far_axis] / 2, 1);
    const int64_t least = std::max(ceil_div(placement.far_reach, steps), count_of(room));
    site.stride[placement.far_axis] = round_up(least, 2048) + 1024;
  }
  for (int axis = 0; axis < 4; ++axis) {
    if (is_broadcast(axis)) site.stride[axis] = 0;
  }
  return site;
}

TensorView view_of(const Trial& trial, Role role) {
  const Problem& problem = trial.problem();
  return {nullptr, problem.dtype_of(role), problem.shape_of(role), site_of(trial, role).stride, true};
}

double work_of(const Problem& p) {
  return static_cast<double>(p.batch * p.heads) * static_cast<double>(p.q_len * p.kv_len) *
         static_cast<double>(p.head_dim + p.v_dim) * (p.backward ? 3.5 : 1);
}

int64_t bytes_of(const Trial& trial) {
  int64_t bytes = 0;
  for (const Role role : kRoles) {
    if (!has_own_memory(trial.problem(), role)) continue;
    const TensorView view = view_of(trial, role).without_broadcast();
    bytes += view.count() * size_of(view.dtype);
  }
  return bytes;
}

}  // namespace attn
