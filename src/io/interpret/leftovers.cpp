#include "io/interpret/leftovers.hpp"

#include <algorithm>

#include "core/text.hpp"

namespace attn {
namespace {

/// The tensor that the words of a name point to: dq for "tri_dq" and "grad_q_ref", q for "q_before_rope".
std::optional<Role> role_hinted_by(const Item& item) {
  if (item.known != nullptr) return parse_role(item.known->name);
  const std::vector<std::string> words = words_of(item.leaf);
  const bool gradient = std::ranges::any_of(words, [](const auto& word) { return word.starts_with("grad"); });
  std::optional<Role> hinted;
  for (const std::string& word : words) {
    const KnownName* known = find_name(word);
    if (known == nullptr || known->kind != NameKind::tensor) continue;
    const auto role = parse_role((gradient && known->name[0] != 'd' ? "d" : "") + std::string(known->name));
    if (role && (!hinted || is_output(*role))) hinted = role;
  }
  return hinted;
}

/// Whether an array could steer attention: a table, a mask, one number, or a term of the scores.
bool could_be_option(const Array& array, const Problem& problem) {
  if (array.element == Element::other || !is_floating(array.element)) return true;
  const int64_t count = element_count(array.shape);
  if (count == 1 || count == problem.heads || count == problem.batch * problem.heads) return true;
  const size_t rank = array.shape.size();
  return rank >= 2 && array.shape[rank - 1] == problem.kv_len &&
         (array.shape[rank - 2] == problem.q_len || array.shape[rank - 2] == 1);
}

bool is_set(const Field& field) {
  const auto* array = std::get_if<Array>(&field.value);
  if (array != nullptr && array->element >= Element::raw8) return true;
  return field.text() != "none" && field.text() != "null" && field.active();
}

/// Bits that were saved without their type are read as those of Q were.
Field with_type(Field field, const Fields& fields, const Problem& problem) {
  auto* array = std::get_if<Array>(&field.value);
  if (array == nullptr) return field;
  if (array->element == Element::raw16) array->element = Element::bf16;
  if (array->element == fields.bits && size_of(array->element) == size_of(problem.dtype))
    array->element = element_of(problem.dtype);
  return field;
}

Tensors views_as_results(const Leftover& leftover, const Field& field, const Fields& fields,
                         const ResultViews& views_of) {
  const auto* array = std::get_if<Array>(&field.value);
  if (array == nullptr || !is_floating(array->element) || element_count(array->shape) <= 1) return {};
  Tensors views = views_of(field);
  const bool hint_fits = leftover.hint && views[*leftover.hint];
  for (const Role role : kOutputs) {
    const bool possible =
        hint_fits ? role == leftover.hint : !is_gradient(role) || fields.find("dout") != nullptr;
    if (!possible || std::ranges::count(fields.mapped, name_of(role)) != 0) views[role] = {};
  }
  return views;
}

}  // namespace

void add_leftover(const Item& item, bool shared, Fields& fields) {
  Leftover& leftover = fields.leftovers.emplace_back(
      Leftover{{item.named_by_file ? item.label() : item.entry->name}, item.short_name()});
  leftover.is_tensor = item.entry->is_tensor();
  leftover.shared = shared;
  leftover.hint = role_hinted_by(item);
  const bool overridden = item.known != nullptr && !(leftover.hint && is_output(*leftover.hint));
  if (item.dismissed || overridden) return;
  leftover.describes_run = describes_run(item.leaf);
  try {
    leftover.field.value = item.value();
    if (const auto* array = std::get_if<Array>(&leftover.field.value)) limit_repetition(*array);
  } catch (const InputError&) {
    leftover.field.value = Array{};  // It is named as not used, and counts as not understood.
  }
}

void place_leftovers(const Fields& fields, const ResultViews& views_of, SavedCase& saved) {
  std::vector<std::string> tensors;
  std::vector<std::string> others;
  for (const Leftover& leftover : fields.leftovers) {
    const Field field = with_type(leftover.field, fields, saved.problem);
    const Tensors views = views_as_results(leftover, field, fields, views_of);
    const bool is_result = std::ranges::any_of(views.items, &TensorView::present);
    if (is_result && !leftover.shared) {
      const bool named_otherwise = leftover.hint ? !views[*leftover.hint] : leftover.describes_run;
      saved.other_results.push_back({leftover.name, views, leftover.hint && !named_otherwise, named_otherwise,
                                     field.array().keep_alive});
      continue;
    }
    (leftover.is_tensor ? tensors : others).push_back(field.label);
    if (is_result && !(leftover.hint && is_input(*leftover.hint))) {
      saved.doubts.push_back(fmt::format(
          "{} has the shape of a result, and could belong to several calls; check them one at a time",
          field.label));
    }
    if (is_result || leftover.describes_run || std::holds_alternative<std::monostate>(field.value)) continue;
    const auto* array = std::get_if<Array>(&field.value);
    if (is_set(field) && (array == nullptr || could_be_option(*array, saved.problem)))
      saved.unknown_options.push_back(leftover.name);
  }
  // Every tensor is named, up to a number that only a checkpoint exceeds.
  constexpr int64_t kMostNamed = 100;
  const int64_t shown = std::min(std::ssize(tensors), kMostNamed) + 8;
  tensors.insert(tensors.end(), others.begin(), others.end());
  if (!tensors.empty()) saved.assumed.push_back("not used: " + first_few(tensors, shown));
}

}  // namespace attn
