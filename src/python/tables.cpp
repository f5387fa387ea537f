// The tables of src/attention and the layout of AttnCall, for the Python package, which holds none of its
// own.

#include <nlohmann/json.hpp>

#include "attention/names.hpp"
#include "core/text.hpp"
#include "torch/entry_point.hpp"

namespace attn {
namespace {

using nlohmann::json;

template <class T>
const char* c_type() {
  if constexpr (std::is_same_v<T, Function>) return "function";
  if constexpr (std::is_same_v<T, std::string>) return "text";
  if constexpr (std::is_pointer_v<T>) return "void_p";
  if constexpr (std::is_same_v<T, double> || std::is_same_v<T, std::optional<double>>) return "double";
  if constexpr (std::is_same_v<T, std::optional<int64_t>>) return "optional";
  if constexpr (std::is_same_v<T, uint64_t>) return "uint64";
  return sizeof(T) >= 8 ? "int64" : "int32";
}

/// [offset, name, type]
json call_fields() {
#define ATTN_FIELD(name) json::array({offsetof(AttnCall, name), #name, c_type<decltype(AttnCall::name)>()})
  json fields{ATTN_FIELD(struct_size),
              ATTN_FIELD(device),
              ATTN_FIELD(device_index),
              ATTN_FIELD(stream),
              ATTN_FIELD(message),
              ATTN_FIELD(message_size),
              ATTN_FIELD(workspace),
              ATTN_FIELD(workspace_size),
              ATTN_FIELD(batch),
              ATTN_FIELD(heads),
              ATTN_FIELD(kv_heads),
              ATTN_FIELD(q_len),
              ATTN_FIELD(kv_len),
              ATTN_FIELD(head_dim),
              ATTN_FIELD(v_dim),
              ATTN_FIELD(dropout_seed),
              ATTN_FIELD(dropout_offset),
              ATTN_FIELD(backward_follows),
              ATTN_FIELD(nested),
              ATTN_FIELD(grad_mode),
              ATTN_FIELD(frozen),
              ATTN_FIELD(series),
              json::array({offsetof(AttnCall, host), "host", "host"})};
#undef ATTN_FIELD
  for (const TensorRule& rule : kTensorRules) {
    if (rule.in_call >= 0) fields.push_back({rule.in_call, rule.name, "tensor"});
  }
  for (const Option* option : kOptions) {
    for (const Member& member : option->members) {
      const char* type = std::visit([]<class T>(T Problem::*) { return c_type<T>(); }, member.field);
      if (member.in_call >= 0) fields.push_back({member.in_call, member.key, type});
    }
  }
  return fields;
}

json option_rows() {
  constexpr std::array kForms{"none", "on_off", "choice", "numbers", "function", "text"};
  json rows = json::object();
  for (const Option* option : kOptions) {
    rows[option->name] = {
        {"form", kForms.at(static_cast<size_t>(option->form()))},
        {"feature", option->feature},
        {"need", option->need},
        {"tensor", option->tensor && option->form() == Option::Form::none ? name_of(*option->tensor) : ""}};
  }
  return rows;
}

json tensor_rows() {
  constexpr std::array kFlows{"values", "indices", "read_out", "result", "scratch"};
  constexpr std::array kAxes{
      "queries",           "keys", "pairs", "per_entry_and_head", "per_head", "per_entry_and_kv_head", "list",
      "per_entry_and_page"};
  json rows = json::array();
  for (const TensorRule& rule : kTensorRules) {
    if (rule.flow == TensorRule::Flow::scratch) continue;
    rows.push_back({{"name", rule.name},
                    {"flow", kFlows.at(static_cast<size_t>(rule.flow))},
                    {"axes", kAxes.at(static_cast<size_t>(rule.axes))},
                    {"gradient_of", rule.gradient_of ? name_of(*rule.gradient_of) : ""}});
  }
  return rows;
}

json tables() {
  json names;
  for (const KnownName& known : all_names()) {
    names[std::string(known.name)] = known.name;
    for (const std::string_view spelling : parts_of(known.other_spellings))
      names[std::string(spelling)] = known.name;
  }
  json dtypes;
  for (const Format& format : all_formats())
    dtypes.push_back({{"name", torch_name_of(format.dtype)},
                      {"is_operand", format.result.has_value()},
                      {"is_scaled", format.is_scaled}});
  return {{"call", call_fields()},
          {"options", option_rows()},
          {"tensors", tensor_rows()},
          {"names", names},
          {"dtypes", dtypes}};
}

}  // namespace
}  // namespace attn

extern "C" ATTN_EXPORT int attn_check_tables(const char** text) {
  return attn::answer(text, [] { return attn::tables().dump(); });
}
