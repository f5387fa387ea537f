#include "io/formats/json_text.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "attention/json.hpp"

namespace attn {
namespace {

/// Whatever the JSON library objects to, in parsing or in `use`, becomes an InputError about `what`.
template <class Use>
auto with_json(std::string_view text, std::string_view what, size_t limit, const Use& use) {
  // The library's own hook for depth takes time that grows with the square of an object's size.
  limit_json(text, what, limit);
  try {
    return use(nlohmann::json::parse(text));
  } catch (const nlohmann::json::exception& error) {
    reject("damaged: {} cannot be read: {}", what,
           child_name("", std::string_view(error.what()).substr(0, 200)));
  }
}

Json plain(const nlohmann::json& json) {
  Json node;
  if (json.is_boolean()) node.value = json.get<bool>();
  if (json.is_number_integer()) node.value = json.get<int64_t>();
  if (json.is_number_float()) node.value = json.get<double>();
  if (json.is_string()) node.value = json.get<std::string>();
  if (!json.is_structured()) return node;
  node.items.reserve(json.size());
  for (auto item = json.begin(); item != json.end(); ++item) {
    if (json.is_object()) node.keys.push_back(item.key());
    node.items.push_back(plain(*item));
  }
  return node;
}

}  // namespace

const Json& Json::operator[](std::string_view key) const {
  static const Json null;
  const auto found = std::ranges::find(keys, key);
  return found == keys.end() ? null : items[found - keys.begin()];
}

std::string Json::text() const {
  const auto* text = std::get_if<std::string>(&value);
  return text == nullptr ? "" : *text;
}

Json parse_json(std::string_view text, std::string_view what, size_t limit) {
  return with_json(text, what, limit, plain);
}

std::string problem_to_text(const Problem& problem) { return nlohmann::json(problem).dump(); }

Problem problem_from_text(std::string_view text) {
  return with_json(text, "the problem", kLongestJson,
                   [](const nlohmann::json& json) { return json.get<Problem>(); });
}

}  // namespace attn
