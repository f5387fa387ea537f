#include <algorithm>

#include "io/case_file/reader.hpp"
#include "io/formats/json_text.hpp"
#include "io/interpret/fields.hpp"

namespace attn {
namespace {

std::optional<Field> field_in(const SourceFile& file, const std::string& name) {
  const Entry* entry = file.find(name);
  if (entry == nullptr) return std::nullopt;
  return Field{name, blaming(name, [&] { return entry->get(); })};
}

std::string text_in(const SourceFile& file, const std::string& name) {
  const auto field = field_in(file, name);
  const auto* text = field ? std::get_if<std::string>(&field->value) : nullptr;
  return text == nullptr ? "" : *text;
}

TensorView view_of_dataset(const Field& field, Role role, const Problem& problem) {
  const Array& array = field.array();
  const Dims size = problem.shape_of(role);
  const auto fits = [](int64_t stored, int64_t wanted) { return stored == wanted || stored == 1; };
  if (!std::ranges::equal(array.shape, size, fits)) {
    reject("{} has shape {}, but the problem needs {}", field.label, shape_text(array.shape),
           shape_text({size.begin(), size.end()}));
  }
  const bool is_mask = problem.dtype_of(role) == DType::boolean;
  if (is_mask ? array.element != Element::boolean : !is_floating(array.element)) {
    reject("{} is {}, but the problem needs {}", field.label, name_of(array.element),
           name_of(problem.dtype_of(role)));
  }
  TensorView view = four_axes(array);
  for (int axis = 0; axis < 4; ++axis) view.stride[axis] *= view.size[axis] == size[axis] ? 1 : 0;
  view.size = size;
  return view;
}

Origin origin_of(const SourceFile& file, const std::string& name, const TensorView& view) {
  Origin origin{file.path.filename().string() + ": " + name, view.stride};
  if (const auto field = field_in(file, name + ".strides")) {
    const std::vector<double> strides = field->numbers();
    for (size_t axis = 0; axis < 4; ++axis) {
      if (strides.size() != 4 ||
          !(strides[axis] >= 0 && strides[axis] * static_cast<double>(view.size[axis]) < 0x1p48)) {
        reject("{} must be four strides that span less than 2^48 elements", field->label);
      }
      origin.stride[axis] = view.size[axis] == 0 ? 0 : static_cast<int64_t>(strides[axis]);
    }
  }
  if (const auto field = field_in(file, name + ".offset")) origin.offset = field->integer();
  if (const auto field = field_in(file, name + ".storage"))
    origin.storage = static_cast<int>(field->integer());
  if (origin.offset < 0 || origin.offset >= int64_t{1} << 48)
    reject("{} has the offset {}", name, origin.offset);
  return origin;
}

void read_tensors_of_case(const SourceFile& file, SavedCase& saved) {
  const auto owners = std::make_shared<std::vector<std::shared_ptr<const void>>>();
  for (const Role role : kRoles) {
    if (!saved.problem.uses(role) || is_index(role)) continue;
    const std::string name(name_of(role));
    std::optional<Field> field = field_in(file, name);
    if (!field) {
      const bool optional = is_output(role) || role == Role::dout || role >= Role::q_descale;
      if (!optional && !saved.recipe_only) reject("damaged: the case file lacks {}", name);
      continue;
    }
    if (const auto dtype = parse_dtype(text_in(file, name + ".dtype")); dtype && is_scaled(*dtype))
      field->value = converted(field->array(), *dtype);
    saved.tensors[role] = view_of_dataset(*field, role, saved.problem);
    saved.origins[role] = origin_of(file, name, saved.tensors[role]);
    owners->push_back(field->array().keep_alive);
  }
  saved.keep_alive = owners;
}

SavedCase read_contents(const SourceFile& file, const ReadOptions& options) {
  if (const int64_t version = field_in(file, kCaseMark)->integer(); version < 1 || version > kCaseVersion) {
    reject("it is a case file of format {}, and this attn-check reads formats up to {}; upgrade it", version,
           kCaseVersion);
  }
  SavedCase saved{problem_from_text(text_in(file, "problem"))};
  options.flags.apply_to(saved.problem);
  saved.problem.dtype = options.precision.value_or(saved.problem.dtype);
  validate(saved.problem);
  const std::optional<Field> align_stated = field_in(file, "align_stated");
  saved.align_stated = options.flags.find(kAlign) != nullptr || !align_stated || align_stated->active();
  saved.trial = text_in(file, "trial");
  limit_json(saved.trial, "the trial", kLongestJson);
  saved.kernel = text_in(file, "kernel");
  saved.recipe_only = file.find("q") == nullptr;
  if (saved.recipe_only && saved.trial.empty())
    reject("the case file holds neither tensors nor a recipe. {}", text_in(file, "note"));
  if (const std::string note = text_in(file, "note"); !note.empty())
    saved.assumed.push_back("the case file notes: " + note);
  read_tensors_of_case(file, saved);
  return saved;
}

}  // namespace

bool is_case_file(const SourceFile& file) { return file.find(kCaseMark) != nullptr; }

SavedCall read_case(const SourceFile& file, const ReadOptions& options) {
  return {file.path.string(), {blaming(file.path.string(), [&] { return read_contents(file, options); })}};
}

}  // namespace attn
