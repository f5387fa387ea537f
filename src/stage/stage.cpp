#include "stage/stage.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "attention/slots.hpp"
#include "core/text.hpp"

namespace attn {
namespace {

constexpr int64_t kPage = 4096;

/// One block, unless an axis leaves gaps so wide that mapping them would waste memory.
Extent extent_of(const TensorView& view) {
  constexpr int64_t kWideGap = 4 << 20;
  int widest = 0;
  const auto step = [&](int axis) {
    return view.size[axis] > 1 ? view.stride[axis] * size_of(view.dtype) : 0;
  };
  for (int axis = 1; axis < 4; ++axis) widest = step(axis) > step(widest) ? axis : widest;
  const int64_t block = view.count() == 0 ? 0 : view.slice(widest, 0, 1).span_bytes();
  if (block == 0 || step(widest) - block < kWideGap) return {.block_bytes = view.span_bytes()};
  return {.block_bytes = block, .blocks = view.size[widest], .step = step(widest)};
}

}  // namespace

void Stage::set(const Trial& trial, Variation variation) {
  device_.synchronize();
  set_aside_held();
  forms_.forget();
  variation_ = variation;
  placements_ = trial.placements;
  surroundings_ = static_cast<uint8_t>(trial.poison[Area::surroundings]);
  tensors_ = {};
  in_use_ = {};
  std::vector<std::vector<Role>> storages;
  for (const Role role : kRoles) {
    if (!has_own_memory(trial.problem(), role)) continue;
    const int storage = site_of(trial, role).storage;
    const auto shared = std::ranges::find_if(storages, [&](const std::vector<Role>& roles) {
      return storage >= 0 && is_input(role) && site_of(trial, roles[0]).storage == storage;
    });
    (shared != storages.end() ? *shared : storages.emplace_back()).push_back(role);
  }
  // Large regions go first, so that the last trial's and this one's are never mapped together.
  for (Region& old : regions_.items) {
    if (old.mapped_bytes() == 0 || old.mapped_bytes() > 1 << 30) old.release();
  }
  for (const std::vector<Role>& sharing : storages) place(trial, sharing);
  if (const int64_t columns = trial.problem().latent; columns > 0)
    tensors_[Role::v] = tensors_[Role::k].slice(kColumn, 0, columns);
  write_inputs(trial);
}

void Stage::set_aside_held() {
  if (!is_held_) return;
  const auto is_held = [&](const Region& used) {
    return !used.storage().empty() && is_held_(used.storage());
  };
  std::erase_if(held_, std::not_fn(is_held));
  for (PerRole<Region>* regions : {&regions_, &other_results_}) {
    for (Region& used : regions->items) {
      if (is_held(used)) held_.push_back(std::exchange(used, {}));
    }
  }
}

int64_t Stage::held_bytes() const {
  int64_t bytes = 0;
  for (const Region& held : held_) bytes += held.footprint();
  return bytes;
}

void Stage::write_inputs(const Trial& trial) {
  inputs_.write(device_, trial.subject, tensors_);
  if (trial.poison[Area::slots] == Poison::kLeftAlone) return;
  for (const Role role : {Role::q, Role::k, Role::v, Role::dout}) {
    if (!has_own_memory(trial.problem(), role) || placements_[role].broadcast != 0) continue;
    for (const RowBlock& block : unused_blocks(trial.problem(), role)) {
      device_.fill_elements(block.of(tensors_[role]), static_cast<uint8_t>(trial.poison[Area::slots]));
    }
  }
}

void Stage::place(const Trial& trial, const std::vector<Role>& sharing) {
  const auto begin_of = [&](Role role) {
    return site_of(trial, role).offset * size_of(tensors_[role].dtype);
  };
  int64_t begin = std::numeric_limits<int64_t>::max();
  int64_t end = 0;
  for (const Role role : sharing) {
    tensors_[role] = view_of(trial, role);
    begin = std::min(begin, begin_of(role));
    end = std::max(end, begin_of(role) + tensors_[role].span_bytes());
  }
  const Role first = sharing[0];
  const TensorView& view = tensors_[first];
  Extent extent = sharing.size() == 1 ? extent_of(view) : Extent{.block_bytes = end - begin};
  extent.margin = margin_for(view);
  extent.misalignment = begin % kPage + variation_.shift * kPage;
  extent.alignment = alignment_;
  for (const Role role : sharing) extent.guard = std::max(extent.guard, placements_[role].guard);

  std::byte* storage = exact_ ? allocate_exactly(end) + begin : region(first).place(device_, extent);
  region(first).fill(device_, surroundings_);
  in_use_[first] = true;
  for (const Role role : sharing) tensors_[role].data = storage + (begin_of(role) - begin);
}

void Stage::poison_results(std::span<const Role> roles, uint8_t byte) {
  for (const Role role : roles) {
    if (tensors_[role] && !exact_) device_.fill_elements(tensors_[role], byte);
  }
}

std::span<std::byte> Stage::place_workspace(int64_t bytes, uint8_t byte) {
  in_use_[Role::workspace] = bytes > 0;
  if (bytes == 0) return {};
  Region& workspace = region(Role::workspace);
  if (exact_) return {allocate_exactly(bytes), static_cast<size_t>(bytes)};
  const Extent extent{.block_bytes = bytes,
                      .margin = kPage + bytes,
                      .guard = placements_[Role::workspace].guard,
                      .alignment = std::max<int64_t>(alignment_, 256)};
  const std::span<std::byte> memory{workspace.place(device_, extent), static_cast<size_t>(bytes)};
  workspace.fill(device_, surroundings_);
  if (byte != surroundings_) device_.fill(memory, byte);
  return memory;
}

void Stage::set_read_only(bool read_only) {
  for (const Role role : kRoles) {
    if (in_use_[role] && is_input(role) && placements_[role].read_only) region(role).set_read_only(read_only);
  }
  forms_.set_read_only(read_only);
}

std::optional<Finding> Stage::find_stray_write(std::span<const Role> roles) {
  std::vector<Role> used;
  std::vector<const Region*> regions;
  for (const Role role : roles) {
    if (in_use_[role] && !exact_) used.push_back(role), regions.push_back(&region(role));
  }
  const std::vector<std::optional<StrayWrite>> writes = Region::find_stray_writes(device_, regions);
  for (size_t i = 0; i < used.size(); ++i) {
    const Role role = used[i];
    if (const auto& write = writes[i]) return finding_for(*write, name_of(role), name_of(role));
    if (const int64_t bytes = is_output(role) ? count_writes_in_gaps(role) : 0) {
      return Finding{.code = Code::out_of_bounds,
                     .message = fmt::format("the kernel writes {} between the elements of {}",
                                            counted(bytes, "byte"), name_of(role)),
                     .tensor = std::string(name_of(role)),
                     .key = "gaps"};
    }
  }
  return forms_.find_write();
}

int64_t Stage::count_writes_in_gaps(Role role) {
  const TensorView& view = tensors_[role];
  if (view.span_bytes() == view.count() * size_of(view.dtype)) return 0;
  const Snapshot result(device_, tensors_, std::array{role});
  device_.fill_elements(view, surroundings_);
  const int64_t changed = region(role).count_changed(device_);
  result.restore();
  return changed;
}

std::string describe(const StrayWrite& write) {
  const int64_t skipped = std::abs(write.distance) - 1;
  return fmt::format("{}{} {}", counted(write.bytes, "byte"),
                     skipped == 0 ? "" : fmt::format(", beginning {}", counted(skipped, "byte")),
                     write.distance > 0 ? "past the end" : "before the start");
}

Finding finding_for(const StrayWrite& write, std::string_view name, std::string_view tensor) {
  return {.code = Code::out_of_bounds,
          .message = fmt::format("the kernel writes {} of {}", describe(write), name),
          .tensor = std::string(tensor),
          .key = write.distance > 0 ? "end" : "start"};
}

int64_t margin_for(const TensorView& view) { return kPage + 128 * view.stride[kRow] * size_of(view.dtype); }

}  // namespace attn
