#include "stage/forms/forms.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "stage/arguments.hpp"
#include "stage/stage.hpp"

namespace attn {
namespace {

struct Form {
  uint64_t feature;
  bool (*is_on)(const Problem&);
  void (*make)(Forms::Maker&);

  bool applies(const Problem& problem, const Abilities& abilities) const {
    return abilities.has(feature) && is_on(problem);
  }
};
constexpr Form kForms[] = {
    {ATTN_KV_CODES, [](const Problem& p) { return p.is_coded(); }, make_codes},
    {ATTN_NEW_ROWS, [](const Problem& p) { return p.append; }, make_new_rows},
    {ATTN_SLOT_LISTS, [](const Problem& p) { return p.slot_lists; }, make_slot_lists},
    {ATTN_BLOCK_LISTS, [](const Problem& p) { return p.block_lists; }, make_block_lists},
    {ATTN_MERGE, [](const Problem& p) { return p.merge_parts > 0; }, make_parts},
};

}  // namespace

bool has_forms(const Problem& problem, const Abilities& abilities) {
  return std::ranges::any_of(kForms, [&](const Form& form) { return form.applies(problem, abilities); });
}

void Forms::forget() {
  for (Held& held : held_) {
    if (held.region.footprint() > 64 << 20) held.region.release();
  }
  count_ = 0;
  passed_.clear();
  steps_.clear();
  sources_.reset();
}

void Forms::hand_over(const Trial& trial, const Abilities& abilities, const Tensors& staged, AttnCall& call) {
  if (!has_forms(trial.problem(), abilities)) return;
  std::vector<TensorView> inputs;
  inputs.reserve(kValueInputs.size());
  for (const Role role : kValueInputs) inputs.push_back(staged[role].without_broadcast());
  if (std::vector<uint64_t> sources = device_.hashes(inputs); sources != sources_) {
    device_.synchronize();
    forget();
    Maker maker(*this, trial, abilities, staged);
    for (const Form& form : kForms) {
      if (form.applies(trial.problem(), abilities)) form.make(maker);
    }
    const std::vector<uint64_t> made = hashes();
    for (size_t i = 0; i < count_; ++i) held_[i].hash = made[i];
    sources_ = std::move(sources);
  }
  for (const auto& step : steps_) step(call);
}

std::vector<uint64_t> Forms::hashes() const {
  std::vector<TensorView> views(count_);
  for (size_t i = 0; i < count_; ++i) views[i] = held_[i].view;
  return device_.hashes(views);
}

void Forms::set_read_only(bool read_only) {
  for (size_t i = 0; i < count_; ++i) held_[i].region.set_read_only(read_only && held_[i].read_only);
}

std::optional<Finding> Forms::find_write() {
  if (count_ == 0 || exact_) return std::nullopt;
  std::vector<const Region*> regions(count_);
  for (size_t i = 0; i < count_; ++i) regions[i] = &held_[i].region;
  const std::vector<std::optional<StrayWrite>> writes = Region::find_stray_writes(device_, regions);
  const std::vector<uint64_t> now = hashes();
  for (size_t i = 0; i < count_; ++i) {
    const Held& held = held_[i];
    const std::optional<StrayWrite>& write = writes[i];
    if (!write && now[i] == held.hash) continue;
    sources_.reset();
    const std::string host(name_of(held.host));
    if (write) return finding_for(*write, held.name, host);
    return Finding{.code = Code::input_modified,
                   .message = fmt::format("the kernel writes to its input {}", held.name),
                   .tensor = host};
  }
  return std::nullopt;
}

TensorView Forms::Maker::add(const char* name, Role host, DType dtype, const Dims& size, Role like) {
  const Dims natural = site_of({.subject = {problem}, .natural_order = trial_.natural_order}, like).stride;
  Held& held =
      forms_.count_ < forms_.held_.size() ? forms_.held_[forms_.count_] : forms_.held_.emplace_back();
  held.name = name;
  held.host = host;
  held.read_only = trial_.placements[host].read_only;
  held.view = {nullptr, dtype, size,
               dense_strides(size, natural[kHead] < natural[kRow] ? kRowMajor : kHeadMajor), true};
  const int64_t bytes = held.view.span_bytes();
  if (forms_.exact_) {
    held.view.data = forms_.never_freed_.emplace_back(device.allocate_exact(bytes)).get();
  } else {
    held.view.data = held.region.place(device, {.block_bytes = bytes,
                                                .margin = margin_for(held.view),
                                                .guard = trial_.placements[host].guard,
                                                .alignment = forms_.alignment_});
    held.region.fill(device, static_cast<uint8_t>(trial_.poison[Area::surroundings]));
  }
  ++forms_.count_;
  return held.view;
}

TensorView Forms::Maker::add_table(const char* name, const Dims& size, std::vector<int32_t> elements) {
  const TensorView table = add(name, Role::q, DType::i32, size, Role::block_table);
  device.copy_from_host(table, TensorView::dense(elements.data(), DType::i32, size));
  return table;
}

void Forms::Maker::pass(const AttnTensor* AttnCall::* member, const TensorView& view,
                        std::optional<int32_t> dtype) {
  AttnTensor& tensor = forms_.passed_.emplace_back(passed_as(view));
  tensor.dtype = dtype.value_or(tensor.dtype);
  before_each_call([member, &tensor](AttnCall& call) { call.*member = &tensor; });
}

}  // namespace attn
