#include "attention/json.hpp"
#include "core/json_fields.hpp"
#include "trial/trial.hpp"

namespace attn {

NLOHMANN_JSON_SERIALIZE_ENUM(Guard, {{Guard::none, "none"}, {Guard::end, "end"}, {Guard::start, "start"}})
NLOHMANN_JSON_SERIALIZE_ENUM(Layout, {{Layout::bhsd, "bhsd"}, {Layout::bshd, "bshd"}, {Layout::thd, "thd"}})
NLOHMANN_JSON_SERIALIZE_ENUM(Launch, {{Launch::plain, "plain"},
                                      {Launch::late_producer, "late-producer"},
                                      {Launch::graph, "graph"}})
NLOHMANN_JSON_SERIALIZE_ENUM(GradMode, {{GradMode::enabled, "enabled"},
                                        {GradMode::no_grad, "no-grad"},
                                        {GradMode::inference, "inference"}})
NLOHMANN_JSON_SERIALIZE_ENUM(MaskReading, {{MaskReading::never, "never"},
                                           {MaskReading::on_mismatch, "on-mismatch"},
                                           {MaskReading::always, "always"}})
NLOHMANN_JSON_SERIALIZE_ENUM(MaskPattern, {{MaskPattern::none, "none"},
                                           {MaskPattern::random, "random"},
                                           {MaskPattern::causal, "causal"},
                                           {MaskPattern::last_keys, "last-keys"},
                                           {MaskPattern::first_keys, "first-keys"},
                                           {MaskPattern::some_rows, "some-rows"}})

void to_json(nlohmann::json& json, Family family) { json = name_of(family); }
void from_json(const nlohmann::json& json, Family& family) {
  for (int i = 0; i <= static_cast<int>(Family::tiny); ++i) {
    family = static_cast<Family>(i);
    if (name_of(family) == json.get<std::string>()) return;
  }
  throw InputError("unknown family of values " + json.dump());
}

void to_json(nlohmann::json& json, HoldPoint point) { json = words_of(point).name; }
void from_json(const nlohmann::json& json, HoldPoint& point) {
  const auto* found = std::ranges::find(kHoldPoints, json.get<std::string>(), &HoldPointWords::name);
  if (found == kHoldPoints.end()) throw InputError("unknown place for a delay " + json.dump());
  point = static_cast<HoldPoint>(found - kHoldPoints.begin());
}

ATTN_JSON_FIELDS(ProblemFlags, settings)
ATTN_JSON_FIELDS(ReadOptions, layout, names, precision, flags, shares_names)
ATTN_JSON_FIELDS(Source, files, options, call, reading)
ATTN_JSON_FIELDS(Recipe, family, level, seed, mask, finite_mask, normal_qk, normal_v)
ATTN_JSON_FIELDS(PlantedNan, role, index)
ATTN_JSON_FIELDS(Case, problem, recipe, source, nan, edits)
ATTN_JSON_FIELDS(Placement, order, pad, spare_rows, offset, broadcast, packed, far_axis, far_reach, stride,
                 storage, guard, read_only)
ATTN_JSON_FIELDS(Poison, bytes)
ATTN_JSON_FIELDS(HoldSite, kernel, offset, point)
ATTN_JSON_FIELDS(Hold, site, warps, blocks, microseconds)
ATTN_JSON_FIELDS(Delays, holds, locates)
ATTN_JSON_FIELDS(Reruns, count, seconds, disturbed, seed, delays)

void to_json(nlohmann::json& json, const PerRole<Placement>& placements) {
  json = nlohmann::json::object();
  for (const Role role : kRoles) {
    if (placements[role] != Placement{}) json[std::string(name_of(role))] = placements[role];
  }
}
void from_json(const nlohmann::json& json, PerRole<Placement>& placements) {
  for (const auto& [name, placement] : json.items()) {
    placement.get_to(placements[nlohmann::json(name).get<Role>()]);
  }
}

ATTN_JSON_FIELDS(Trial, subject, probe, natural_order, placements, own_memory_guard, poison, launch, reruns,
                 mask_reading, sampled, judged, first_entry, first_row, earlier, grad_mode, frozen,
                 interleaved, same_objects, stepwise, shortcuts, gradients_only, effort)

namespace {

/// A stored trial decides addresses, so a damaged one must stop here.
void require_sound(const Trial& trial) {
  validate(trial.problem());
  const auto is_size = [](int64_t number) { return number >= 0 && number <= int64_t{1} << 36; };
  bool sound = std::ranges::is_permutation(trial.natural_order, kHeadMajor);
  for (const Placement& p : trial.placements.items) {
    sound = sound && std::ranges::is_permutation(p.order.value_or(kHeadMajor), kHeadMajor) &&
            p.far_axis >= -1 && p.far_axis < 4 &&
            std::ranges::all_of(Dims{p.pad, p.spare_rows, p.offset, p.far_reach}, is_size) &&
            std::ranges::all_of(p.stride.value_or(Dims{}), is_size);
  }
  if (const auto& nan = trial.subject.nan) {
    const Dims size = trial.problem().shape_of(nan->role);
    sound = sound && nan->role <= Role::v;
    for (int axis = 0; axis < 4; ++axis)
      sound = sound && nan->index[axis] >= 0 && nan->index[axis] < size[axis];
  }
  constexpr int64_t kMostEdits = 4096;
  sound = sound && trial.subject.edits >= 0 && trial.subject.edits <= kMostEdits && trial.frozen.size() < 3 &&
          std::ranges::all_of(trial.frozen, [](Role role) { return role <= Role::v; });
  if (const auto& delays = trial.reruns.delays) {
    const auto is_brief = [](const Hold& hold) {
      return hold.microseconds >= 0 && hold.microseconds <= kLongestHold;
    };
    sound = sound && delays->holds.size() <= kMostHolds && std::ranges::all_of(delays->holds, is_brief);
  }
  if (!sound) throw InputError("the stored trial places a tensor or a value out of range");
  for (const Trial& earlier : trial.earlier) require_sound(earlier);
}

}  // namespace

std::string to_json_text(const Trial& trial) {
  Trial stored = trial;
  stored.subject.source.reset();
  for (Trial& earlier : stored.earlier) earlier.subject.source.reset();
  return nlohmann::json(stored).dump();
}

Trial trial_from_json_text(const std::string& text) {
  limit_json(text, "the stored trial", kLongestJson);
  try {
    auto trial = nlohmann::json::parse(text).get<Trial>();
    trial.subject.source.reset();
    for (Trial& earlier : trial.earlier) earlier.subject.source.reset();
    require_sound(trial);
    trial.alone = trial.poison[Area::shared_memory] != Poison::kLeftAlone;
    return trial;
  } catch (const nlohmann::json::exception& error) {
    throw InputError(std::string("the stored trial cannot be read: ") + error.what());
  }
}

}  // namespace attn
