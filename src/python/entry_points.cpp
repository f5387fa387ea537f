// What the Python package calls in process. Requests and answers are JSON, in which a tensor is its address,
// dtype, shape and strides.

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "attention/json.hpp"
#include "attention/python_source.hpp"
#include "core/error.hpp"
#include "io/case_file/writer.hpp"
#include "io/named_values.hpp"
#include "judge/stored.hpp"
#include "plugin/attn_check.h"
#include "report/formats.hpp"
#include "stage/arguments.hpp"
#include "torch/entry_point.hpp"

namespace attn {
namespace {

using nlohmann::json;

void* address_of(const json& number) { return reinterpret_cast<void*>(number.get<uintptr_t>()); }

json source_of(const Function& function) {
  const PythonSource source = python_source(function.term.value(), "make", leaves_of(function));
  return {{"maker", source.maker}, {"tables", source.tables}, {"name", function.name}};
}

Value value_of(const json& value) {
  if (value.is_boolean()) return value.get<bool>();
  if (value.is_number_integer()) return value.get<int64_t>();
  if (value.is_number()) return value.get<double>();
  if (value.is_string()) return value.get<std::string>();
  if (value.is_array()) return value.get<std::vector<double>>();
  return Array{.data = address_of(value.at("data")),
               .element = parse_element(value.at("dtype").get<std::string>()),
               .shape = value.at("shape"),
               .stride = value.at("stride"),
               .on_device = value.at("on_device"),
               .offset = value.at("offset"),
               .storage = value.at("storage")};
}

ReadOptions read_options_of(const json& request) {
  ReadOptions options;
  if (const json& layout = request.at("layout"); !layout.is_null()) {
    options.layout = layout == "bhsd" ? Layout::bhsd : layout == "bshd" ? Layout::bshd : Layout::thd;
  }
  if (const json& precision = request.at("precision"); !precision.is_null()) {
    options.precision = parse_dtype(precision.get<std::string>());
    if (!options.precision) throw InputError("unknown precision " + precision.dump());
  }
  return options;
}

SavedCase case_of(const json& request) {
  std::vector<NamedValue> values;
  for (const auto& item : request.at("values").items())
    values.push_back({item.key(), value_of(item.value())});
  return make_call(request.at("source"), values, read_options_of(request)).readings.front();
}

struct OpenDevice {
  std::unique_ptr<Device> device;
  void* stream = nullptr;
  std::string description;
};

/// Works on the caller's stream, and so after whatever is still computing the tensors. A thread keeps its
/// last device, since opening one takes longer than many a verdict.
OpenDevice& device_of(const json& request) {
  thread_local OpenDevice last;
  const DeviceId id = parse_device(request.at("device").get<std::string>());
  void* const stream = address_of(request.at("stream"));
  if (!last.device || last.device->id() != id || last.stream != stream) {
    last = {id.is_cuda() ? open_device(id, stream) : open_device(id), stream};
    last.description = last.device->description();
  }
  return last;
}

std::string judge(const json& request) {
  SavedCase saved = case_of(request);
  const auto& [device, stream, description] = device_of(request);
  Report report{.command = "check", .subject = request.at("source")};
  report.strict = request.at("strict");
  report.environment["device"] = description;
  judge_stored(*device, saved, {.on_device = device->id().is_cuda(), .exact = request.at("exact")}, report);
  return render_json(report);
}

void save(const json& request, const char* path) {
  const SavedCase saved = case_of(request);
  if (std::ranges::any_of(saved.caches_after.items, &TensorView::present))
    throw InputError("save_case: a case file cannot hold a cache before and after the call; use torch.save");
  CaseContents contents{.problem = saved.problem, .tensors = saved.tensors, .origins = saved.origins};
  contents.align_stated = saved.align_stated;
  const auto& device = device_of(request).device;
  std::vector<Tensor> copies;
  for (TensorView& view : contents.tensors.items) {
    if (!view || !device->id().is_cuda()) continue;
    const TensorView copy = copies.emplace_back(device->to_host(view.without_broadcast())).view;
    view.data = copy.data;
    for (int axis = 0; axis < 4; ++axis) view.stride[axis] = view.stride[axis] == 0 ? 0 : copy.stride[axis];
  }
  write_case(path, contents);
}

/// As `assert_attention` takes it; a function as its source.
json keyword_of(const Option& option, const Problem& problem) {
  if (option.form() == Option::Form::function) return source_of(option.function_in(problem));
  if (option.form() == Option::Form::choice) {
    const std::string choice = option.spelled(problem).substr(option.flag().size() + 1);
    return choice == "2" ? json(2) : json(choice);
  }
  const json stored = problem;
  json values;
  for (const Member& member : option.members) values.push_back(stored.at(member.key));
  return values.size() == 1 ? values[0] : values;
}

/// What `load_case` last described, kept until Python has copied it.
thread_local SavedCase loaded;

std::string load_case(const json& request, const char* path) {
  const std::vector<SavedCall> calls = read_calls({path}, read_options_of(request));
  if (calls.size() != 1) throw InputError(fmt::format("{} holds {} calls, not one", path, calls.size()));
  if (calls.front().readings.size() > 1) {
    throw InputError(fmt::format("{}: the shapes fit more than one order of axes; pass layout", path));
  }
  if (calls.front().readings.front().recipe_only) {
    throw InputError(
        fmt::format("{} holds a recipe and no tensors; write it with a larger --max-dump", path));
  }
  loaded = calls.front().readings.front();
  json tensors = json::object();
  for (const Role role : kRoles) {
    const TensorView& view = loaded.tensors[role];
    if (!view) continue;
    const Origin& origin = loaded.origins[role];
    tensors[std::string(name_of(role))] = {{"data", reinterpret_cast<uintptr_t>(view.data)},
                                           {"dtype", static_cast<int>(view.dtype)},
                                           {"size", view.size},
                                           {"stride", view.stride},
                                           {"original_stride", origin.stride},
                                           {"offset", origin.offset},
                                           {"storage", origin.storage}};
  }
  json options = json::object();
  for (const Option* option : kOptions) {
    const bool is_stated =
        option == &kAlign ? loaded.align_stated : option == &kCausal || option->is_on(loaded.problem);
    if (option->form() != Option::Form::none && option != &kBackward && is_stated)
      options[option->name] = keyword_of(*option, loaded.problem);
  }
  return json{{"problem", loaded.problem}, {"options", options}, {"tensors", tensors}}.dump();
}

}  // namespace
}  // namespace attn

extern "C" {

/// Answers with the report.
ATTN_EXPORT int attn_check_judge(const char* request, const char** text) {
  return attn::answer(text, [&] { return attn::judge(nlohmann::json::parse(request)); });
}

/// Answers with a report as the terminal shows it.
ATTN_EXPORT int attn_check_render(const char* report, const char** text) {
  return attn::answer(text, [&] { return attn::render_terminal(attn::parse_report(report), false); });
}

ATTN_EXPORT int attn_check_save(const char* request, const char* path, const char** text) {
  return attn::answer(text, [&] {
    attn::save(nlohmann::json::parse(request), path);
    return std::string();
  });
}

/// Answers with the problem and its tensors, which stay valid until this thread unloads them.
ATTN_EXPORT int attn_check_load(const char* request, const char* path, const char** text) {
  return attn::answer(text, [&] { return attn::load_case(nlohmann::json::parse(request), path); });
}

/// Answers with the source of a function that a call points to.
ATTN_EXPORT int attn_check_function(const AttnFunction* function, const char** text) {
  return attn::answer(text,
                      [&] { return attn::source_of(attn::CallArguments::function_of(*function)).dump(); });
}

ATTN_EXPORT void attn_check_unload() { attn::loaded = {}; }
}
