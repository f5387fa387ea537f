#include "runner/messages.hpp"

#include <unistd.h>

#include "attention/json.hpp"
#include "core/json_fields.hpp"

namespace attn {

template <class T>
void to_json(nlohmann::json& json, const PerRole<T>& value) {
  json = value.items;
}
template <class T>
void from_json(const nlohmann::json& json, PerRole<T>& value) {
  json.get_to(value.items);
}

namespace delays {
ATTN_JSON_FIELDS(Tools, library, disassembler)
}  // namespace delays

ATTN_JSON_FIELDS(Note, label, text)
ATTN_JSON_FIELDS(HeatMap, labels, rows_per_cell, rows, ratios)
ATTN_JSON_FIELDS(MaskPicture, label, first_row, first_key, expected, recovered)
ATTN_JSON_FIELDS(Size, error, relative, elements, share, keys)
ATTN_JSON_FIELDS(Finding, code, message, tensor, index, fit, cause, key, notes, pass, size, lenient, heat_map,
                 mask)
ATTN_JSON_FIELDS(Figures, tensor, typical, worst, allowance, elements, unchecked)
ATTN_JSON_FIELDS(RerunCounts, runs, wrong, differing, seconds, kernel_seconds)
ATTN_JSON_FIELDS(Visited, site, warps, visits)
ATTN_JSON_FIELDS(SourceLine, file, line)
ATTN_JSON_FIELDS(SiteLocation, instruction, lines, telling, obstacle)
ATTN_JSON_FIELDS(Observation, outcome, reason, backward_refused, has_no_backward, blunt, fatal, finding,
                 flags, step, obstacle, remarks, figures, hashes, reruns, sites, locations, kernel_seconds,
                 compile_seconds)
ATTN_JSON_FIELDS(Limits, batch, heads, kv_heads, group, queries, keys, window, page, no_more_queries,
                 non_empty, positive_scale, finite, usual_logits, offsets_in_32_bits, one_descale,
                 no_descales, head_slopes, same_dtype, no_spare_rows, list_rows, list_keys, read_only_cache)
ATTN_JSON_FIELDS(Abilities, summary, devices, dtypes, features, guessed, needs, alignment, length_multiple,
                 head_dim_multiple, max_head_dim, backward, limits)
ATTN_JSON_FIELDS(KernelOptions, kernel, device, layout, axes, call, args, names, shares_names, framework,
                 scaled, latent, task, lists_launches, requirements, exact, sanitizer_log, patches_with)
ATTN_JSON_FIELDS(Loaded, abilities, device, device_description, free_memory, versions, axes, lacks_gpu,
                 imports)
ATTN_JSON_FIELDS(LoadAnswer, versions, axes, requirements, guessed, imports)
ATTN_JSON_FIELDS(ScriptGoal, code, loud, tensor, index, timeout)
ATTN_JSON_FIELDS(DumpRequest, folder, stem, most_bytes, kernel, note, environment, script)
ATTN_JSON_FIELDS(DumpOrder, trial, request)
ATTN_JSON_FIELDS(Dump, case_file, script, remark)

// MessagePack keeps NaN, and text that is no UTF-8.
template <class T>
std::string encode(const T& value) {
  std::string body;
  nlohmann::json::to_msgpack(nlohmann::json(value), body);
  return body;
}
template <class T>
T decode(const std::string& body) {
  return nlohmann::json::from_msgpack(body).get<T>();
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define ATTN_MESSAGE(Type)                  \
  template std::string encode(const Type&); \
  template Type decode(const std::string&);
// NOLINTEND(bugprone-macro-parentheses)
ATTN_MESSAGE(KernelOptions)
ATTN_MESSAGE(Loaded)
ATTN_MESSAGE(Trial)
ATTN_MESSAGE(Observation)
ATTN_MESSAGE(DumpOrder)
ATTN_MESSAGE(Dump)

std::string load_request(const KernelOptions& options) {
  return nlohmann::json(options).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

LoadAnswer load_answer(const char* message) { return nlohmann::json::parse(message).get<LoadAnswer>(); }

std::string sanitizer_log_line(const Problem& problem, const Tensors& tensors) {
  nlohmann::json line{
      {"pid", getpid()}, {"problem", describe(problem)}, {"tensors", nlohmann::json::array()}};
  for (const Role role : kRoles) {
    const TensorView& view = tensors[role];
    if (!view) continue;
    line["tensors"].push_back({{"name", name_of(role)},
                               {"address", reinterpret_cast<uintptr_t>(view.data)},
                               {"element_size", size_of(view.dtype)},
                               {"size", view.size},
                               {"stride", view.stride}});
  }
  return line.dump() + '\n';
}

}  // namespace attn
