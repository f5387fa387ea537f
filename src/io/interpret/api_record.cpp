#include "io/interpret/api_record.hpp"

#include <algorithm>
#include <charconv>

#include "io/formats/json_text.hpp"
#include "io/interpret/flashinfer.hpp"

namespace attn {
namespace {

namespace fs = std::filesystem;

/// The line written before the call. A second follows if the call returned.
Json first_record(const fs::path& folder) {
  const fs::path path = folder / "metadata.jsonl";
  return blaming(path.string(), [&] {
    const Bytes file = map_file(path);
    return parse_json(file.text().substr(0, file.text().find('\n')), "its first line", 2 << 20);
  });
}

/// The positional parameters in "(self, q: Tensor, kv: Tuple[Tensor, Tensor] = None, *args) -> Tensor".
std::vector<std::string> parameters_of(std::string_view signature) {
  std::vector<std::string> names;
  int depth = 0;
  for (size_t at = 0; at < signature.size(); ++at) {
    const char letter = signature[at];
    depth += (letter == '(' || letter == '[' ? 1 : 0) - (letter == ')' || letter == ']' ? 1 : 0);
    if (depth == 0) break;
    if (depth != 1 || (at != 0 && letter != ',')) continue;
    const std::string_view rest =
        signature.substr(std::min(signature.find_first_not_of(' ', at + 1), signature.size()));
    if (rest.starts_with("*deprecated_positional_args")) {
      // The decode wrapper's plan still takes these by position, but no longer lists them.
      names.insert(names.end(),
                   {"pos_encoding_mode", "window_left", "logits_soft_cap", "q_data_type", "kv_data_type",
                    "o_data_type", "data_type", "sm_scale", "rope_scale", "rope_theta", "non_blocking",
                    "block_tables", "seq_lens", "fixed_split_size", "disable_split_kv", "q_len_per_req"});
    }
    if (rest.starts_with('*')) break;
    if (!rest.starts_with('/')) names.emplace_back(rest.substr(0, rest.find_first_of(":=,) ")));
  }
  return names;
}

/// "paged_kv_cache__1" for "arg_2__1", and "causal" for "kwarg_causal".
std::string parameter_name(const std::string& key, const std::vector<std::string>& parameters) {
  if (key.starts_with("kwarg_")) return key.substr(6);
  if (!key.starts_with("arg_")) return key;
  size_t position = 0;
  const auto [end, error] = std::from_chars(key.data() + 4, key.data() + key.size(), position);
  return error == std::errc{} && position < parameters.size() ? parameters[position] + end : key;
}

}  // namespace

bool is_api_dump(const fs::path& folder) {
  const fs::path path = folder / "metadata.jsonl";
  std::error_code error;
  return fs::is_regular_file(path, error) && blaming(path.string(), [&] {
           return map_file(path).text().substr(0, 4096).find("\"function_name\"") != std::string_view::npos;
         });
}

std::optional<SourceFile> open_dumped(const fs::path& folder, std::string_view stem) {
  for (const std::string_view extension : {".pt", ".safetensors"}) {
    const fs::path path = folder / std::string(stem).append(extension);
    if (std::error_code error; fs::exists(path, error)) return open_source(path);
  }
  return std::nullopt;
}

ApiRecord::ApiRecord(fs::path dump) : folder(std::move(dump)) {
  const Json record = first_record(folder);
  function = child_name("", record["function_name"].text());
  time = record["timestamp"].text();
  in_graph = Field{"graph_capture", record["graph_capture"].value}.active();
  for (const std::string_view key : {"process_id", "self_id"}) {
    if (const auto* number = std::get_if<int64_t>(&record[key].value)) owner += std::to_string(*number) + " ";
  }
}

Arguments ApiRecord::arguments(bool with_tensors) const {
  const Json record = first_record(folder);
  const std::vector<std::string> parameters = parameters_of(record["function_signature"].text());
  Arguments arguments;
  const auto add = [&](const std::string& key, Value value) {
    const std::string name = child_name("", parameter_name(key, parameters));
    if (!std::holds_alternative<std::monostate>(value)) arguments[name] = {name, std::move(value)};
  };
  const Json& plain = record["input_metadata"];
  for (size_t i = 0; i < plain.keys.size(); ++i) {
    // Of an object, the dump keeps only a description.
    add(plain.keys[i], plain.items[i].keys.empty() ? plain.items[i].value : Array{});
  }
  if (const auto file = with_tensors ? open_dumped(folder, "inputs") : std::nullopt) {
    for (const Entry& entry : file->entries)
      add(entry.name, blaming(file->path.string(), [&] { return entry.get(); }));
  }
  return arguments;
}

}  // namespace attn
