#include "attention/json.hpp"

#include "core/json_fields.hpp"
#include "core/reject.hpp"

namespace attn {
namespace {

template <class T>
T known(const std::optional<T>& parsed, const char* what, const nlohmann::json& json) {
  require(parsed.has_value(), "unknown {} {}", what, json.dump());
  return *parsed;
}

void put_field(nlohmann::json& json, const char* key, const Function& value) {
  if (value) json[key] = value;
}
void put_field(nlohmann::json& json, const char* key, const std::string& value) {
  if (!value.empty()) json[key] = value;
}
using attn::put_field;  // NOLINT(misc-unused-using-decls): the macros call it.

}  // namespace

void limit_json(std::string_view text, std::string_view what, size_t limit) {
  if (text.size() > limit) reject("{} is longer than the limit of {} MiB", what, limit >> 20);
  int depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '\\') {
      ++i;
    } else if (text[i] == '"') {
      quoted = !quoted;
    } else if (!quoted) {
      depth += (text[i] == '[' || text[i] == '{' ? 1 : 0) - (text[i] == ']' || text[i] == '}' ? 1 : 0);
    }
    if (depth > kMaxNesting) reject("{} nests deeper than the limit of {} levels", what, kMaxNesting);
  }
}

void to_json(nlohmann::json& json, const DType& value) { json = name_of(value); }
void from_json(const nlohmann::json& json, DType& value) {
  value = known(parse_dtype(json.get<std::string>()), "dtype", json);
}
void to_json(nlohmann::json& json, const Role& value) { json = name_of(value); }
void from_json(const nlohmann::json& json, Role& value) {
  value = known(parse_role(json.get<std::string>()), "tensor", json);
}
void to_json(nlohmann::json& json, const Cause& value) { json = name_of(value); }
void from_json(const nlohmann::json& json, Cause& value) {
  value = known(parse_cause(json.get<std::string>()), "cause", json);
}
void to_json(nlohmann::json& json, const Align& value) {
  json = value == Align::top_left ? "top-left" : "bottom-right";
}
void from_json(const nlohmann::json& json, Align& value) {
  value = json == "bottom-right" ? Align::bottom_right : Align::top_left;
}

#define ATTN_SIZES                                                                                           \
  dtype, batch, heads, kv_heads, q_len, kv_len, head_dim, v_dim, dropout_seed, dropout_offset, cu_seqlens_q, \
      cu_seqlens_k, q_tokens, kv_tokens, seqused_k, block_table, page_size, pages, shared_descales,          \
      unit_descales, shared_slopes, narrow_parameters, list_rows, list_keys, list_lanes, joint_gradient

void to_json(nlohmann::json& json, const Problem& value) {
  NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(ATTN_PUT_FIELD, ATTN_SIZES))
  for (const Option* option : kOptions) {
    for (const Member& member : option->members)
      std::visit([&](auto field) { put_field(json, member.key, value.*field); }, member.field);
  }
}

void from_json(const nlohmann::json& json, Problem& value) {
  NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(ATTN_GET_FIELD, ATTN_SIZES))
  for (const Option* option : kOptions) {
    for (const Member& member : option->members)
      std::visit([&](auto field) { get_field(json, member.key, value.*field); }, member.field);
  }
}

void to_json(nlohmann::json& json, const Setting& value) {
  json = nlohmann::json::array({value.option->name, value.holder});
}

void from_json(const nlohmann::json& json, Setting& value) {
  const auto* option = std::ranges::find(kOptions, json.at(0).get<std::string>(), &Option::name);
  require(option != kOptions.end(), "unknown option {}", json.at(0).dump());
  value = {*option, json.at(1)};
}

}  // namespace attn
