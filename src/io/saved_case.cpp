#include "io/saved_case.hpp"

#include <algorithm>

#include "io/case_file/reader.hpp"
#include "io/interpret/call.hpp"
#include "io/interpret/flashinfer.hpp"
#include "io/interpret/grouping.hpp"

namespace attn {
namespace {

namespace fs = std::filesystem;

std::string text_of(const std::vector<fs::path>& paths) { return first_few({paths.begin(), paths.end()}); }

std::vector<SavedCall> interpret_files(const std::vector<SourceFile>& files, const std::string& source,
                                       const ReadOptions& options) {
  std::vector<std::string> unmatched;
  const std::vector<Item> items = name_items(files, options.names, unmatched);
  if (!unmatched.empty() && !options.shares_names) {
    std::vector<std::string> names;
    names.reserve(items.size());
    for (const Item& item : items) names.push_back(item.named_by_file ? item.label() : item.entry->name);
    reject("{}: --map {} matches nothing; it holds {}", source, unmatched[0], first_few(names));
  }
  std::vector<SavedCall> calls;
  for (Fields& fields : group_calls(items, source, options.flags.find(kLatent) != nullptr)) {
    for (const auto& [ours, theirs] : options.names) {
      if (const KnownName* known = find_name(ours)) fields.mapped.push_back(known->name);
    }
    calls.push_back(interpret_call(std::move(fields), options));
  }
  return calls;
}

/// Whether the axes before the last three can be counted as one.
bool leading_axes_merge(const Array& array) {
  for (size_t axis = 0; axis + 4 < array.shape.size(); ++axis) {
    if (array.stride[axis] != array.stride[axis + 1] * array.shape[axis + 1]) return false;
  }
  return true;
}

NamedTensor tensor_of(const Item& item, Array array) {
  blaming(item.file->path.string(), [&] {
    if (array.element == Element::raw16) array.element = Element::bf16;
    if (!has_dtype(array.element))
      array = converted(array, size_of(array.element) < 4 ? DType::f32 : DType::f64);
    if (!leading_axes_merge(array)) array = converted(array, static_cast<DType>(array.element));
    if (!leading_axes_merge(array))
      reject("{} is broadcast along one of more than four axes", item.entry->name);
    if (!item.is("bias")) limit_repetition(array);
  });
  const auto role = item.known == nullptr ? std::nullopt : parse_role(item.known->name);
  return {item.short_name(), four_axes(array), array.shape, role, array.keep_alive};
}

}  // namespace

std::vector<SavedCall> read_calls(const std::vector<fs::path>& paths, const ReadOptions& options) {
  if (paths.empty()) reject("no file was named");
  Sources sources = open_sources(paths);
  std::vector<SavedCall> calls;
  if (!sources.api_dumps.empty()) calls = read_api_dumps(sources.api_dumps, options);
  std::erase(sources.skipped, "session.jsonl");
  std::vector<SourceFile> loose;
  for (SourceFile& file : sources.files) {
    if (is_case_file(file)) {
      calls.push_back(read_case(file, options));
    } else {
      loose.push_back(std::move(file));
    }
  }
  if (!loose.empty()) {
    for (SavedCall& call : interpret_files(loose, text_of(paths), options)) calls.push_back(std::move(call));
  }
  if (calls.size() == 1) calls[0].label.clear();
  if (!sources.skipped.empty()) {
    for (SavedCase& reading : calls[0].readings)
      reading.assumed.push_back("not files of tensors, so not read: " + first_few(sources.skipped));
  }
  return calls;
}

SavedCall make_call(const std::string& source, const std::vector<NamedValue>& values,
                    const ReadOptions& options) {
  std::vector<SourceFile> files(1);
  for (const NamedValue& named : values) {
    Entry& entry = files[0].entries.emplace_back(Entry{named.name, named.value});
    if (auto* array = std::get_if<Array>(&entry.value)) {
      if (array->stride.empty()) array->stride = row_major(array->shape);
      if (array->stride.size() != array->shape.size() ||
          std::ranges::any_of(array->stride, [](int64_t step) { return step < 0; })) {
        reject("{}: {} has the strides {}; make a contiguous copy", source, named.name,
               shape_text(array->stride));
      }
    }
  }
  std::vector<SavedCall> calls = interpret_files(files, source, options);
  if (calls.size() != 1) reject("{}: the values make {} calls, not one", source, calls.size());
  calls[0].label.clear();
  return std::move(calls[0]);
}

std::vector<NamedTensor> read_tensors(const std::vector<fs::path>& paths, const ReadOptions& options) {
  Sources sources = open_sources(paths);
  for (const fs::path& folder : sources.api_dumps) {
    for (const std::string_view stem : {"inputs", "outputs"}) {
      if (std::optional<SourceFile> file = open_dumped(folder, stem)) {
        file->inner = (sources.api_dumps.size() > 1 ? folder.filename() : "") / file->path.filename();
        sources.files.push_back(std::move(*file));
      }
    }
  }
  // A --map may be meant for the other side of a comparison.
  std::vector<std::string> unmatched;
  const std::vector<Item> items = name_items(sources.files, options.names, unmatched);
  std::vector<NamedTensor> tensors;
  PerRole<int> uses;
  for (const Item& item : items) {
    if (!item.entry->is_tensor()) continue;
    const Value value = item.value();
    const auto* array = std::get_if<Array>(&value);
    if (array == nullptr || array->element == Element::other) continue;
    if (const auto role = tensors.emplace_back(tensor_of(item, *array)).role) ++uses[*role];
  }
  if (tensors.empty()) reject("{}: there are no tensors in it", text_of(paths));
  // Where several have one role, only their names tell them apart.
  for (NamedTensor& tensor : tensors) {
    if (tensor.role && uses[*tensor.role] > 1) tensor.role.reset();
  }
  return tensors;
}

std::vector<NamedTensor> read_unused_tensors(const std::vector<fs::path>& paths, const ReadOptions& options) {
  Sources sources = open_sources(paths);
  std::erase_if(sources.files, is_case_file);
  std::vector<std::string> unmatched;
  std::vector<NamedTensor> tensors;
  for (const Item& item : name_items(sources.files, options.names, unmatched)) {
    if (item.known != nullptr || !item.entry->is_tensor()) continue;
    try {
      const Value value = item.value();
      const auto* array = std::get_if<Array>(&value);
      if (array == nullptr || !is_floating(array->element)) continue;
      tensors.push_back(tensor_of(item, *array));
    } catch (const InputError&) {
      continue;  // Nothing depends on it, and the report lists it as not used.
    }
  }
  return tensors;
}

}  // namespace attn
