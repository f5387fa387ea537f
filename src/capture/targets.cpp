#include "capture/targets.hpp"

#include <algorithm>

#include "capture/extract.hpp"

namespace attn::capture {
namespace {

constexpr int64_t kLargeBytes = 16 << 20;

Target target_of(const Call& call, Role role, TensorView view) {
  // NaN in a gradient's unused rows goes on into the weights' gradients, so every row counts there.
  const LiveRows live = is_gradient(role) ? LiveRows{} : live_rows(call.tensors, role);
  // An LSE's rows make whole packets; its one column does not.
  if (role == Role::lse && live.offsets == nullptr) {
    std::rotate(view.size.begin(), view.size.begin() + 3, view.size.end());
    std::rotate(view.stride.begin(), view.stride.begin() + 3, view.stride.end());
  }
  Target target{role, rules::Walk::along(view), {}, live};
  target.view = target.walk.add(view);
  if (rule_of(role).is_logit) target.tolerate = Tolerate::minus_infinity;
  if (role == Role::lse) target.tolerate = Tolerate::infinity;
  return target;
}

Target whole_of(const Call& call, Role role, const ForwardLink& link) {
  Target target = target_of(call, role, call.tensors[role].without_broadcast());
  target.hashes = link.part < 0;
  return target;
}

Target part_of(const Call& call, Role role, int part) {
  TensorView view = call.tensors[role].without_broadcast();
  if (const int64_t rows = view.size[kRow]; rows >= kParts)
    view = view.slice(kRow, rows * part / kParts, rows * (part + 1) / kParts - rows * part / kParts);
  Target target = target_of(call, role, view);
  target.looks = false;
  return target;
}

bool is_scanned(const Call& call, Role role, const ForwardLink& link) {
  const TensorView& view = call.tensors[role];
  if (!view || view.count() == 0 || view.dtype == DType::boolean || view.dtype == DType::i32) return false;
  // A page pool is mostly other requests' memory. The forward scan has seen a backward call's `out`.
  if (call.tensors[Role::block_table] && (role == Role::k || role == Role::v)) return false;
  return !(call.backward && role == Role::out && link.memory >= 0);
}

/// NaN in any of these reaches a gradient.
bool is_put_off(const Call& call, Role role, const ForwardLink& link) {
  return call.backward && link.part >= 0 && role <= Role::dout;
}

std::vector<Target> targets_of(const Call& call, const ForwardLink& link, bool before) {
  // A large backward call gets all its scans in one launch.
  const bool reads_late = call.backward && link.part >= 0;
  std::vector<Target> targets;
  for (const Role role : kRoles) {
    if (!is_scanned(call, role, link) || before != (call.reads(role) && !reads_late)) continue;
    if (!is_put_off(call, role, link)) targets.push_back(whole_of(call, role, link));
    if (link.part >= 0 && role <= Role::v) targets.push_back(part_of(call, role, link.part));
  }
  return targets;
}

}  // namespace

LiveRows live_rows(const Tensors& tensors, Role role) {
  const auto entries = [&](Role table) { return static_cast<const int32_t*>(tensors[table].data); };
  if (has_key_rows(role)) {
    return {entries(Role::cu_seqlens_k), entries(Role::seqused_k), tensors[Role::cu_seqlens_k].count() - 1};
  }
  if (!has_query_rows(role)) return {};
  return {entries(Role::cu_seqlens_q), nullptr, tensors[Role::cu_seqlens_q].count() - 1};
}

bool is_large(const Call& call) {
  const Tensors& t = call.tensors;
  // A function may write to its inputs, so they cannot be read after it.
  return !call.is_function && !t[Role::block_table] &&
         packed_bytes(t[Role::q]) + packed_bytes(t[Role::k]) + packed_bytes(t[Role::v]) >= kLargeBytes;
}

std::vector<Target> targets_before(const Call& call, const ForwardLink& link) {
  return targets_of(call, link, true);
}

std::vector<Target> targets_after(const Call& call, const ForwardLink& link) {
  return targets_of(call, link, false);
}

CloserLook closer_look_at(const Call& call, const ForwardLink& link) {
  CloserLook look;
  for (const Role role : kRoles) {
    if (is_scanned(call, role, link) && is_put_off(call, role, link))
      look.targets[look.count++] = whole_of(call, role, link);
  }
  look.window_left = static_cast<int64_t>(call.stated(kWindow).value_or(-1));
  // One block of a GPU reads them.
  look.at_every_slot = !call.device.is_cuda();
  return look;
}

}  // namespace attn::capture
