#include "io/interpret/call.hpp"

#include <algorithm>

#include "io/interpret/cache.hpp"
#include "io/interpret/codes.hpp"
#include "io/interpret/head_axes.hpp"
#include "io/interpret/new_rows.hpp"
#include "io/interpret/past.hpp"
#include "io/interpret/precision.hpp"
#include "io/interpret/reading.hpp"
#include "io/interpret/stored_options.hpp"

namespace attn {
namespace {

struct Packing {
  std::string_view whole;
  std::vector<std::string_view> parts;
};

const std::array<Packing, 4>& packings() {
  static const std::array<Packing, 4> all{
      {{"qkv", {"q", "k", "v"}}, {"kv", {"k", "v"}}, {"dqkv", {"dq", "dk", "dv"}}, {"dkv", {"dk", "dv"}}}};
  return all;
}

/// The axes along which Q, K and V may be packed, counted from the end and the likeliest first; {0} if they
/// are not packed.
std::vector<size_t> packed_axes(const Fields& fields) {
  for (const Packing& packing : packings()) {
    const Field* field = fields.find(packing.whole);
    if (field == nullptr || fields.find(packing.parts[0]) != nullptr) continue;
    const Shape& shape = field->array().shape;
    const size_t rank = shape.size();
    const bool paged = fields.find("block_table") != nullptr;
    std::vector<size_t> axes;
    for (const size_t axis :
         paged ? std::array<size_t, 4>{rank - 1, rank, 3, 2} : std::array<size_t, 4>{3, rank, 2, rank - 1}) {
      if (rank >= 3 && shape[rank - axis] == std::ssize(packing.parts) && std::ranges::count(axes, axis) == 0)
        axes.push_back(axis);
    }
    if (axes.empty())
      reject("{} has shape {}, with no axis of size {} to split", field->label, shape_text(shape),
             packing.parts.size());
    return axes;
  }
  return {0};
}

void unpack(FieldMap& fields, size_t axis_from_end) {
  for (const Packing& packing : packings()) {
    const auto found = fields.find(packing.whole);
    if (found == fields.end() || fields.contains(packing.parts[0])) continue;
    const Field& field = found->second;
    const Shape& shape = field.array().shape;
    const size_t axis = shape.size() - axis_from_end;
    if (axis >= shape.size() || shape[axis] != std::ssize(packing.parts)) {
      reject("{} has shape {}, and is not packed as the inputs are", field.label, shape_text(shape));
    }
    Array whole = field.array();
    if (whole.storage < 0) whole.storage = new_storage();
    for (int64_t i = 0; i < std::ssize(packing.parts); ++i) {
      fields.try_emplace(packing.parts[i],
                         Field{fmt::format("{}[{}]", field.label, i), select(whole, axis, i)});
    }
  }
}

bool same_meaning(const SavedCase& a, const SavedCase& b) {
  return a.problem == b.problem && std::ranges::all_of(kRoles, [&](Role role) {
           const TensorView& view = a.tensors[role];
           for (int axis = 0; axis < 4; ++axis) {
             if (view.size[axis] > 1 && view.stride[axis] != b.tensors[role].stride[axis]) return false;
           }
           return true;
         });
}

SavedCall readings_of(const Fields& fields, std::optional<Layout> layout, const SavedCase& common) {
  if (layout) return {fields.source, {read_in_layout(fields, *layout, common)}};
  const Layout rows_first = fields.find("q")->array().shape.size() == 3 ? Layout::thd : Layout::bshd;
  std::vector<SavedCase> readings;
  std::vector<std::string> objections;
  for (const Layout tried : {Layout::bhsd, rows_first}) {
    try {
      readings.push_back(read_in_layout(fields, tried, common));
    } catch (const InputError& error) {
      objections.emplace_back(error.what());
    }
  }
  if (readings.empty() && objections[0] == objections[1]) throw InputError(objections[0]);
  if (readings.empty()) reject("as bhsd, {}; as {}, {}", objections[0], name_of(rows_first), objections[1]);
  std::string objection;
  if (readings.size() == 1) {
    const Problem& problem = readings[0].problem;
    readings[0].assumed.push_back(
        fmt::format("the layout is {}, the only one that the shapes fit", name_of(readings[0].layout)));
    if (!problem.ragged() && problem.heads > std::max(problem.q_len, problem.kv_len)) {
      const Layout other = readings[0].layout == Layout::bhsd ? rows_first : Layout::bhsd;
      objection = fmt::format("as {}, {}", name_of(other), objections[0]);
    }
  } else if (same_meaning(readings[0], readings[1])) {
    readings.erase(readings.begin() + (common.problem.varlen() ? 0 : 1));
  }
  return {fields.source, readings, objection};
}

void settle_gradients(Fields& fields, const ProblemFlags& flags) {
  std::vector<std::string> present;
  const bool left_out = flags.find(kBackward) != nullptr && !flags.find(kBackward)->backward;
  std::vector<std::string_view> names{"dout", "dqkv", "dkv"};
  for (const Role role : kGradients) names.push_back(name_of(role));
  for (const std::string_view name : names) {
    if (fields.find(name) == nullptr) continue;
    present.emplace_back(name);
    if (left_out) fields.named.erase(name);
  }
  if (present.empty() || fields.find("dout") != nullptr) return;
  fields.assumed.push_back(first_few(present) +
                           (left_out ? " left out by --no-backward" : " cannot be judged without dout"));
}

void settle_descales(Fields& fields, Problem& problem) {
  std::vector<Role> used;
  std::ranges::copy_if(kDescales, std::back_inserter(used), [&](Role role) { return problem.uses(role); });
  for (const Role role : used) {
    const std::string_view name = name_of(role);
    if (fields.named.try_emplace(name, Field{std::string(name), array_of({1}, DType::f32, {})}).second) {
      fields.assumed.push_back(fmt::format("{} is 1, since none is stored", name));
    }
  }
  const auto all_hold = [&](const auto& value_for) {
    return std::ranges::all_of(used, [&](Role role) {
      const std::vector<double> factors = fields.named.at(name_of(role)).numbers();
      return std::ranges::all_of(factors, [&](double factor) { return factor == value_for(factors); });
    });
  };
  problem.shared_descales = all_hold([](const auto& factors) { return factors[0]; });
  problem.unit_descales = all_hold([](const auto&) { return 1.0; });
}

SavedCall all_readings(Fields& fields, const ReadOptions& options) {
  SavedCase common;
  join_past(fields);
  set_new_rows_apart(fields);
  const bool is_decoded = decode_cache(fields, options.flags);
  unfold_latent(fields, options.flags);
  unfold_index_lists(fields);
  settle_gradients(fields, options.flags);
  read_stored_options(fields, options.flags, common);
  common.problem.joint_gradient = common.problem.latent > 0 && fields.find("dv") == nullptr;
  if (is_decoded && !common.problem.is_coded()) common.problem.kv_dtype.clear();  // It named the codes' type.
  settle_precision(fields, options.precision, common.problem);
  if (is_decoded) allow_for_decoding(common.problem);
  const bool on_device = fields.named.at(fields.find("q") != nullptr ? "q" : "qkv").array().on_device;
  if (common.problem.is_quantised() && !on_device) settle_descales(fields, common.problem);
  std::optional<Layout> layout = give_heads_one_axis(fields);
  if (!layout) layout = options.layout ? options.layout : stored_layout(fields);

  std::optional<InputError> first_error;
  for (const size_t axis : packed_axes(fields)) {
    try {
      Fields split = fields;
      unpack(split.named, axis);
      unpack(split.backward, axis);
      common.assumed = fields.assumed;
      // Only FlashAttention's (batch, row, 3, head, column) has the packed axis there.
      if (!layout && axis == 3 && fields.find("q") == nullptr &&
          fields.find("qkv")->array().shape.size() == 5) {
        common.assumed.emplace_back("the layout is bshd, since qkv is packed between the rows and the heads");
        return readings_of(split, Layout::bshd, common);
      }
      return readings_of(split, layout, common);
    } catch (const InputError& error) {
      if (!first_error) first_error = error;
    }
  }
  throw InputError(*first_error);
}

}  // namespace

SavedCall interpret_call(Fields fields, const ReadOptions& options) {
  return blaming(fields.source, [&] { return all_readings(fields, options); });
}

}  // namespace attn
