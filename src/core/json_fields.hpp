#pragma once

// Tools for writing to_json and from_json. For source files only: it includes the whole JSON library.

#include <nlohmann/json.hpp>

#include "core/error.hpp"

namespace attn {

template <class T>
void put_field(nlohmann::json& json, const char* key, const T& value) {
  json[key] = value;
}
template <class T>
void put_field(nlohmann::json& json, const char* key, const std::optional<T>& value) {
  if (value) json[key] = *value;
}
template <class T>
void get_field(const nlohmann::json& json, const char* key, T& value) {
  if (const auto found = json.find(key); found != json.end()) found->get_to(value);
}
template <class T>
void get_field(const nlohmann::json& json, const char* key, std::optional<T>& value) {
  if (const auto found = json.find(key); found != json.end()) value = found->template get<T>();
}

}  // namespace attn

#define ATTN_PUT_FIELD(member) put_field(json, #member, value.member);
#define ATTN_GET_FIELD(member) get_field(json, #member, value.member);

/// Defines to_json and from_json for the listed members. Absent optionals are left out.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define ATTN_JSON_FIELDS(Type, ...)                                        \
  void to_json(nlohmann::json& json, const Type& value) {                  \
    json = nlohmann::json::object();                                       \
    NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(ATTN_PUT_FIELD, __VA_ARGS__)) \
  }                                                                        \
  void from_json(const nlohmann::json& json, Type& value) {                \
    NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(ATTN_GET_FIELD, __VA_ARGS__)) \
  }
// NOLINTEND(bugprone-macro-parentheses)
