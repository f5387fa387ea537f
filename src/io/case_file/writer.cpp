#include <algorithm>

#include "io/case_file/reader.hpp"
#include "io/case_file/writer.hpp"
#include "io/formats/hdf5.hpp"
#include "io/formats/json_text.hpp"
#include "io/new_file.hpp"

namespace attn {
namespace {

namespace fs = std::filesystem;

/// A tensor whose place in the file is set aside.
struct Planned {
  std::string name;
  TensorView view;  ///< Without its broadcast axes.
  Origin origin;
  int64_t position = 0;

  /// HDF5 has no fp8 types; fp16 holds all their values.
  DType stored_dtype() const { return is_scaled(view.dtype) ? DType::f16 : view.dtype; }
};

void put_attribute(hid_t object, const std::string& key, hid_t type, hsize_t count, const void* data) {
  const Hdf5Id space(count == 1 ? H5Screate(H5S_SCALAR) : H5Screate_simple(1, &count, nullptr));
  const Hdf5Id attribute(H5Acreate2(object, key.c_str(), type, space, H5P_DEFAULT, H5P_DEFAULT));
  hdf5_check(H5Awrite(attribute, type, data));
}

void put_text(hid_t object, const std::string& key, const std::string& text) {
  const char* data = text.c_str();
  put_attribute(object, key, hdf5_text_type(), 1, static_cast<const void*>(&data));
}

void put_number(hid_t object, const std::string& key, int64_t number) {
  put_attribute(object, key, H5T_STD_I64LE, 1, &number);
}

std::vector<Planned> plan_tensors(const CaseContents& contents) {
  std::vector<Planned> tensors;
  for (const Role role : kRoles) {
    const TensorView& view = contents.tensors[role];
    if (!view || role == Role::workspace || is_index(role)) continue;
    Origin origin = contents.origins[role];
    if (origin.stride == Dims{}) origin.stride = view.stride;
    tensors.push_back({std::string(name_of(role)), view.without_broadcast(), origin});
  }
  for (const auto& [name, view] : contents.extras) {
    if (view) tensors.push_back({"extras/" + name, view.without_broadcast(), {name, view.stride}});
  }
  return tensors;
}

void add_dataset(hid_t file, Planned& tensor) {
  const Hdf5Id creation(H5Pcreate(H5P_DATASET_CREATE));
  hdf5_check(H5Pset_alloc_time(creation, H5D_ALLOC_TIME_EARLY));
  hdf5_check(H5Pset_fill_time(creation, H5D_FILL_TIME_NEVER));
  const Hdf5Id link(H5Pcreate(H5P_LINK_CREATE));
  hdf5_check(H5Pset_create_intermediate_group(link, 1));
  std::array<hsize_t, 4> size{};
  std::ranges::copy(tensor.view.size, size.begin());
  const Hdf5Id space(H5Screate_simple(4, size.data(), nullptr));
  const Hdf5Id dataset(H5Dcreate2(file, tensor.name.c_str(), hdf5_type(element_of(tensor.stored_dtype())),
                                  space, link, creation, H5P_DEFAULT));
  put_text(dataset, "dtype", std::string(name_of(tensor.view.dtype)));
  put_attribute(dataset, "strides", H5T_STD_I64LE, 4, tensor.origin.stride.data());
  put_number(dataset, "offset", tensor.origin.offset);
  put_number(dataset, "storage", tensor.origin.storage);
  if (tensor.view.count() > 0) tensor.position = hdf5_check(static_cast<int64_t>(H5Dget_offset(dataset)));
}

int format_for(const Problem& problem) {
  int format = 1;
  for (const Option* option : kOptions)
    format = std::max(format, option->is_on(problem) ? option->first_format : 1);
  return format;
}

/// Everything but the elements, for which it leaves holes.
void write_skeleton(const fs::path& path, const CaseContents& contents, const std::string& problem,
                    std::vector<Planned>& tensors) {
  const Hdf5Scope scope;
  const Hdf5Id access(H5Pcreate(H5P_FILE_ACCESS));
  hdf5_check(H5Pset_file_locking(access, false, true));
  // Aligned elements can be mapped when the file is read.
  hdf5_check(H5Pset_alignment(access, 1, 16));
  hdf5_check(H5Pset_small_data_block_size(access, 0));
  const Hdf5Id file(H5Fcreate(path.c_str(), H5F_ACC_TRUNC, H5P_DEFAULT, access));
  put_number(file, kCaseMark, format_for(contents.problem));
  put_text(file, "written_by", "attn-check " ATTN_CHECK_VERSION);
  put_text(file, "axes", "batch, head, row, column");
  put_text(file, "problem", problem);
  put_number(file, "align_stated", contents.align_stated ? 1 : 0);
  put_text(file, "trial", contents.trial);
  put_text(file, "kernel", contents.kernel);
  put_text(file, "note", contents.note);
  const Hdf5Id environment(H5Gcreate2(file, "environment", H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT));
  for (const auto& [key, value] : contents.environment) put_text(environment, key, value);
  for (Planned& tensor : tensors) add_dataset(file, tensor);
  hdf5_check(H5Fflush(file, H5F_SCOPE_LOCAL));
}

void write_elements(NewFile& file, const Planned& tensor) {
  const TensorView& view = tensor.view;
  const int64_t width = size_of(tensor.stored_dtype());
  const bool as_stored = view.dtype == tensor.stored_dtype();
  const char* data = static_cast<const char*>(view.data);
  if (as_stored && view.is_dense())
    return file.write(tensor.position, {data, static_cast<size_t>(view.count() * width)});
  std::string buffer;
  int64_t position = tensor.position;
  for (int64_t flat = 0; flat < view.count(); flat += view.size[kColumn]) {
    const int64_t start = view.offset(unflatten(flat, view.size));
    const int64_t run = as_stored && view.stride[kColumn] == 1 ? view.size[kColumn] : 1;
    for (int64_t column = 0; column < view.size[kColumn]; column += run) {
      const int64_t offset = start + column * view.stride[kColumn];
      if (as_stored) {
        buffer.append(data + offset * width, run * width);
      } else {
        const uint16_t half = float_to_f16(static_cast<float>(load(data, view.dtype, offset)));
        buffer.append(reinterpret_cast<const char*>(&half), sizeof half);
      }
    }
    if (buffer.size() >= 1 << 20 || flat + view.size[kColumn] == view.count()) {
      file.write(position, buffer);
      position += std::ssize(buffer);
      buffer.clear();
    }
  }
}

// HDF5 cannot close a file after a failed write. So a trial write first shows that there is room for its
// part, and the bulk goes past it.
void fill(NewFile& file, const CaseContents& contents) {
  std::vector<Planned> tensors = plan_tensors(contents);
  const std::string problem = problem_to_text(contents.problem);
  size_t skeleton =
      16384 + 2048 * tensors.size() + problem.size() + contents.trial.size() + contents.note.size();
  for (const auto& [key, value] : contents.environment) skeleton += 256 + value.size();
  auto total = static_cast<int64_t>(skeleton);
  for (const Planned& tensor : tensors) total += tensor.view.count() * size_of(tensor.stored_dtype());
  file.resize(total);
  file.write(0, std::string(skeleton, '\0'));
  write_skeleton(file.hidden_path(), contents, problem, tensors);
  for (const Planned& tensor : tensors) write_elements(file, tensor);
}

}  // namespace

fs::path write_new_case(const fs::path& folder, const std::string& stem, const CaseContents& contents) {
  return blaming((folder / (stem + "-N.h5")).string(), [&] {
    if (std::error_code error; !folder.empty() && !fs::create_directories(folder, error) && error) {
      reject("its folder cannot be made: {}", error.message());
    }
    NewFile file(folder);
    fill(file, contents);
    for (int64_t number = 1;; ++number) {
      fs::path path = folder / fmt::format("{}-{}.h5", stem, number);
      if (std::error_code error; !fs::exists(path, error) && file.publish(path, IfExists::fail)) return path;
    }
  });
}

void write_case(const fs::path& path, const CaseContents& contents) {
  blaming(path.string(), [&] {
    if (std::error_code error; !fs::exists(path, error)) {
      NewFile file(path.parent_path());
      fill(file, contents);
      if (file.publish(path, IfExists::fail)) return;
    }
    reject("it exists already, and is never overwritten");
  });
}

}  // namespace attn
