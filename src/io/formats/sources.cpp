#include "io/formats/sources.hpp"

#include <algorithm>
#include <set>

#include "attention/names.hpp"
#include "core/text.hpp"
#include "io/interpret/flashinfer.hpp"

namespace attn {
namespace {

namespace fs = std::filesystem;
using namespace std::string_view_literals;

constexpr size_t kMaxFiles = 20'000;

enum class Container { unknown, archive, pickle, npy, hdf5, safetensors };

Container container_of(std::string_view start) {
  // The length of a safetensors header can begin with the same bytes as a pickle.
  if (start.size() > 8 && start.substr(4, 5) == "\0\0\0\0{"sv) return Container::safetensors;
  if (start.starts_with("PK\3\4") || start.starts_with("PK\5\6")) return Container::archive;
  if (start.starts_with("\x93NUMPY")) return Container::npy;
  // HDF5 lets a block of the user's come first, as MATLAB's files have.
  for (size_t at = 0; at < start.size(); at = std::max<size_t>(2 * at, 512)) {
    if (start.substr(at).starts_with("\x89HDF\r\n\x1a\n")) return Container::hdf5;
  }
  if (start.size() > 1 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5) return Container::pickle;
  return Container::unknown;
}

[[noreturn]] void reject_format(std::string_view start) {
  if (start.empty()) reject("the file is empty");
  if (start.starts_with("version https://git-lfs")) reject("a Git LFS pointer; fetch it with git lfs pull");
  if (start.starts_with("\x1f\x8b")) reject("compressed with gzip; unpack it first");
  reject("damaged, or not a file of torch.save, pickle, safetensors, numpy or HDF5");
}

bool claims_tensors(const fs::path& path) {
  constexpr std::array kExtensions{".pt"sv,  ".pth"sv, ".pkl"sv,  ".npy"sv,
                                   ".npz"sv, ".h5"sv,  ".hdf5"sv, ".safetensors"sv};
  return std::ranges::count(kExtensions, lower_case(path.extension().string())) != 0;
}

/// The files and API dumps under `folder`.
void list_folder(const fs::path& folder, std::set<fs::path>& found, int depth) {
  if (is_api_dump(folder)) {
    found.insert(folder);
    return;
  }
  if (depth > kMaxNesting) reject("its folders nest deeper than the limit of {} levels", kMaxNesting);
  for (const fs::directory_entry& item : fs::directory_iterator(folder)) {
    if (item.path().filename().string().starts_with('.')) continue;
    if (!item.is_directory()) {
      found.insert(item.path());
    } else if (!item.is_symlink()) {
      list_folder(item.path(), found, depth + 1);
    }
    if (found.size() > kMaxFiles) reject("it holds more than the limit of 20,000 files");
  }
}

bool is_tensor_file(const fs::path& path) {
  std::error_code error;
  if (claims_tensors(path)) return true;
  return fs::is_regular_file(path, error) &&
         blaming(path.string(), [&] { return container_of(map_file(path).text()); }) != Container::unknown;
}

void open_folder(const fs::path& folder, Sources& sources) {
  std::set<fs::path> found;
  blaming(folder.string(), [&] {
    try {
      list_folder(folder, found, 0);
    } catch (const fs::filesystem_error& error) {
      reject("{} cannot be listed: {}", error.path1().string(), error.code().message());
    }
  });
  const size_t before = sources.files.size() + sources.api_dumps.size();
  for (const fs::path& path : found) {
    if (is_api_dump(path)) {
      sources.api_dumps.push_back(path);
    } else if (is_tensor_file(path)) {
      sources.files.push_back(open_source(path));
      sources.files.back().inner = path.lexically_relative(folder);
    } else {
      sources.skipped.push_back(child_name("", path.filename().string()));
    }
  }
  if (sources.files.size() + sources.api_dumps.size() == before) {
    reject("{}: the folder holds no file of torch.save, pickle, safetensors, numpy or HDF5", folder.string());
  }
}

int64_t read_record(const Bytes& rest, const std::string& name, Entries& entries) {
  switch (container_of(rest.text())) {
    case Container::archive:
      return read_archive(rest, name, entries);
    case Container::pickle:
      return read_pickle(rest, name, entries);
    case Container::npy:
      return read_npy(rest, name, entries);
    case Container::safetensors:
      return read_safetensors(rest, name, entries);
    default:
      reject_format(rest.text());
  }
}

}  // namespace

void read_records(const Bytes& file, Entries& entries) {
  constexpr int64_t kMaxRecords = 10'000;
  const auto is_end = [&](int64_t offset) {
    return file.text().find_first_not_of("\0\n\r "sv, offset) == std::string_view::npos;
  };
  if (is_end(read_record(file, "", entries))) return;
  entries = {};
  for (int64_t offset = 0, number = 0; !is_end(offset); ++number) {
    if (number == kMaxRecords) reject("it holds more than the limit of 10,000 records");
    offset += blaming(fmt::format("record {}, at byte {}", number, offset), [&] {
      return read_record(file.slice(offset, file.size - offset, "a record"), std::to_string(number), entries);
    });
  }
}

const Entry* SourceFile::find(std::string_view name) const {
  const auto found = std::ranges::find(entries, name, &Entry::name);
  return found == entries.end() ? nullptr : &*found;
}

SourceFile open_source(const fs::path& path) {
  Entries entries;
  blaming(path.string(), [&] {
    const Bytes file = map_file(path);
    container_of(file.text()) == Container::hdf5 ? read_hdf5(path, file, entries)
                                                 : read_records(file, entries);
  });
  return {path, {}, std::move(entries.items)};
}

Sources open_sources(const std::vector<fs::path>& paths) {
  Sources sources;
  std::set<fs::path> seen;
  for (const fs::path& path : paths) {
    if (!seen.insert(path.lexically_normal()).second) continue;
    if (std::error_code error; fs::is_directory(path, error)) {
      open_folder(path, sources);
    } else {
      sources.files.push_back(open_source(path));
    }
  }
  return sources;
}

}  // namespace attn
