#include <zlib.h>

#include <algorithm>
#include <utility>

#include "io/formats/entry.hpp"
#include "io/formats/hdf5.hpp"

namespace attn {
namespace {

namespace fs = std::filesystem;

Hdf5Id open_file(const fs::path& path) {
  const Hdf5Id access(H5Pcreate(H5P_FILE_ACCESS));
  // Locks fail on some cluster file systems, and while the writer still has the file open.
  hdf5_check(H5Pset_file_locking(access, false, true));
  return Hdf5Id(H5Fopen(path.c_str(), H5F_ACC_RDONLY, access));
}

/// Negative where the way to the object leads out of the file, also by way of a soft link.
hid_t open_object(hid_t file, const std::string& name) {
  const Hdf5Id access(H5Pcreate(H5P_LINK_ACCESS));
  const auto refuse = [](const char*, const char*, const char*, const char*, unsigned*, hid_t, void*) {
    return -1;
  };
  hdf5_check(H5Pset_elink_cb(access, refuse, nullptr));
  return H5Oopen(file, name.c_str(), access);
}

Element float_element(hid_t type, size_t size) {
  if (size != 2) return size == 4 ? Element::f32 : size == 8 ? Element::f64 : Element::other;
  return H5Tget_ebias(type) == 127 ? Element::bf16 : Element::f16;
}

Element element_for(hid_t type) {
  const size_t size = H5Tget_size(type);
  switch (H5Tget_class(type)) {
    case H5T_FLOAT:
      return float_element(type, size);
    case H5T_ENUM:
      return size == 1 ? Element::boolean : Element::other;
    case H5T_OPAQUE:
      return size == 2 ? Element::raw16 : size == 1 ? Element::raw8 : Element::other;
    case H5T_INTEGER:
      return parse_element(fmt::format("{}int{}", H5Tget_sign(type) == H5T_SGN_NONE ? "u" : "", size * 8));
    default:
      return Element::other;
  }
}

/// The type and shape of a dataset or an attribute.
struct Contents {
  Hdf5Id type;
  Element element;
  Shape shape;
  bool null;

  Contents(hid_t stored_type, hid_t stored_space) : type(stored_type), element(element_for(type)) {
    const Hdf5Id space(stored_space);
    null = H5Sget_simple_extent_type(space) == H5S_NULL;
    std::array<hsize_t, H5S_MAX_RANK> sizes{};
    shape.assign(sizes.begin(),
                 sizes.begin() + hdf5_check(H5Sget_simple_extent_dims(space, sizes.data(), nullptr)));
  }
  int64_t bytes() const { return element_count(shape) * size_of(element); }
  bool is_text() const { return H5Tget_class(type) == H5T_STRING && !null && element_count(shape) == 1; }
  Hdf5Id memory_type() const {
    return is_floating(element) || is_integer(element) ? hdf5_type(element) : Hdf5Id(H5Tcopy(type));
  }

  /// `read` takes a memory type and a buffer.
  Value value(const std::function<herr_t(hid_t, void*)>& read, int64_t file_size) const {
    if (null) return {};
    if (is_text() && H5Tis_variable_str(type) > 0) {
      char* text = nullptr;
      hdf5_check(read(type, static_cast<void*>(&text)));
      const std::unique_ptr<void, herr_t (*)(void*)> owner(text, H5free_memory);
      return std::string(text == nullptr ? "" : text);
    }
    if (!is_text() && element == Element::other) return Array{};
    const int64_t size = is_text() ? static_cast<int64_t>(H5Tget_size(type)) : bytes();
    limit_expansion(static_cast<double>(size), file_size);
    const Bytes data = allocate_bytes(size + 1);
    hdf5_check(read(memory_type(), data.data));
    return is_text() ? Value(std::string(data.data)) : dense_array(data, element, shape);
  }
};

/// Why a dataset is not to be read, or nothing.
std::string objection_to(hid_t creation) {
  if (H5Pget_layout(creation) == H5D_VIRTUAL || H5Pget_external_count(creation) != 0) {
    return "its data lies in other files, which are never opened";
  }
  int deflations = 0;
  for (int i = 0; i < H5Pget_nfilters(creation); ++i) {
    const H5Z_filter_t filter = H5Pget_filter2(creation, i, nullptr, nullptr, nullptr, 0, nullptr, nullptr);
    deflations += filter == H5Z_FILTER_DEFLATE ? 1 : 0;
    const bool plain = filter == H5Z_FILTER_SHUFFLE
                           ? deflations == 0
                           : filter == H5Z_FILTER_DEFLATE || filter == H5Z_FILTER_FLETCHER32;
    if (!plain || deflations > 1) {
      return fmt::format("it needs HDF5 filter {}; only gzip, shuffle and fletcher32 are supported", filter);
    }
  }
  return {};
}

herr_t read_chunk(hid_t dataset, const hsize_t* corner, uint32_t& skipped_filters, std::vector<Bytef>& data) {
#if H5_VERSION_GE(2, 0, 0)
  return H5Dread_chunk1(dataset, H5P_DEFAULT, corner, &skipped_filters, data.data());
#else
  return H5Dread_chunk(dataset, H5P_DEFAULT, corner, &skipped_filters, data.data());
#endif
}

/// HDF5 inflates a chunk to whatever size comes out, and then trusts it to be the stated one.
void check_deflated_chunks(hid_t dataset, const Contents& contents, int64_t file_size) {
  const Hdf5Id creation(H5Dget_create_plist(dataset));
  int deflate = H5Pget_nfilters(creation) - 1;
  while (deflate >= 0 && H5Pget_filter2(creation, deflate, nullptr, nullptr, nullptr, 0, nullptr, nullptr) !=
                             H5Z_FILTER_DEFLATE) {
    --deflate;
  }
  if (deflate < 0 || element_count(contents.shape) == 0 || H5Dget_storage_size(dataset) == 0) return;
  std::array<hsize_t, H5S_MAX_RANK> chunk{};
  std::array<hsize_t, H5S_MAX_RANK> corner{};
  const int64_t rank = hdf5_check(H5Pget_chunk(creation, H5S_MAX_RANK, chunk.data()));
  const int64_t count = element_count({chunk.begin(), chunk.begin() + rank});
  if (rank != std::ssize(contents.shape) || count == 0) reject("damaged: its chunks do not fit its shape");
  limit_expansion(static_cast<double>(count) * static_cast<double>(H5Tget_size(contents.type)), file_size);
  const uLong expected = count * H5Tget_size(contents.type);
  const Bytes inflated = allocate_bytes(static_cast<int64_t>(expected) + 4);  // With a checksum.
  std::vector<Bytef> stored;
  for (int64_t axis = 0; axis >= 0;) {
    hsize_t size = 0;
    if (H5Dget_chunk_storage_size(dataset, corner.data(), &size) >= 0 && size > 0) {
      if (size > static_cast<hsize_t>(file_size)) reject("damaged: a chunk is larger than the file");
      stored.resize(size);
      uint32_t skipped = 0;
      hdf5_check(read_chunk(dataset, corner.data(), skipped, stored));
      uLongf length = inflated.size;
      if ((skipped >> deflate & 1) == 0 &&
          (uncompress(reinterpret_cast<Bytef*>(inflated.data), &length, stored.data(), size) != Z_OK ||
           length < expected)) {
        reject("damaged: a chunk does not inflate to its stated size");
      }
    }
    for (axis = rank - 1;
         axis >= 0 && std::cmp_greater_equal(corner[axis] += chunk[axis], contents.shape[axis]); --axis) {
      corner[axis] = 0;
    }
  }
}

Value read_dataset(const fs::path& path, const std::string& link, int64_t file_size) {
  const Hdf5Scope scope;
  const Hdf5Id file = open_file(path);
  const Hdf5Id dataset(open_object(file, link));
  const Contents contents(H5Dget_type(dataset), H5Dget_space(dataset));
  check_deflated_chunks(dataset, contents, file_size);
  const auto read = [&](hid_t type, void* buffer) {
    return H5Dread(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, buffer);
  };
  return contents.value(read, file_size);
}

struct Reader {
  const fs::path& path;
  const Bytes& bytes;
  Entries& entries;
  Hdf5Id file = open_file(path);
  double expanded = 0;

  void refuse_later(const std::string& name, const std::string& cause) {
    entries.add_later(name, [cause]() -> Value { throw InputError(cause); });
  }

  void add_attributes(hid_t object, const std::string& name) {
    std::vector<std::string> keys;
    const auto collect = [](hid_t, const char* key, const H5A_info_t*, void* list) {
      static_cast<std::vector<std::string>*>(list)->emplace_back(key);
      return 0;
    };
    hdf5_check(H5Aiterate2(object, H5_INDEX_NAME, H5_ITER_INC, nullptr, collect, &keys));
    for (const std::string& key : keys) {
      const Hdf5Id attribute(H5Aopen(object, key.c_str(), H5P_DEFAULT));
      const Contents contents(H5Aget_type(attribute), H5Aget_space(attribute));
      const auto read = [&](hid_t type, void* buffer) { return H5Aread(attribute, type, buffer); };
      Value value = contents.value(read, bytes.size);
      // As plain numbers, attributes do not count among the file's tensors.
      if (const auto* array = std::get_if<Array>(&value);
          array != nullptr && array->element != Element::other) {
        if (array->shape.size() == 1) {
          value = numbers_of(*array);
        } else if (array->shape.empty() && size_of(array->element) == 8 && is_integer(array->element)) {
          value = int64_t{*static_cast<const int64_t*>(array->data)};
        } else if (array->shape.empty()) {
          value = numbers_of(*array)[0];
        }
      }
      entries.add(child_name(name, key), std::move(value));
    }
  }

  void add_dataset(hid_t dataset, const std::string& link, const std::string& name) {
    // This comes first, since asking for the shape of a virtual dataset can open its sources.
    const std::string objection = objection_to(Hdf5Id(H5Dget_create_plist(dataset)));
    if (!objection.empty()) return refuse_later(name, objection);
    const Contents contents(H5Dget_type(dataset), H5Dget_space(dataset));
    if (contents.element == Element::other && !contents.is_text()) return entries.add(name, Array{});
    const haddr_t offset = H5Dget_storage_size(dataset) == 0 ? HADDR_UNDEF : H5Dget_offset(dataset);
    if (offset != HADDR_UNDEF && !contents.is_text() && H5Tequal(contents.type, contents.memory_type()) > 0) {
      const Bytes data = bytes.slice(static_cast<int64_t>(offset), contents.bytes(), name);
      return entries.add_later(name, [data, element = contents.element, shape = contents.shape] {
        return dense_array(data, element, shape);
      });
    }
    limit_expansion(expanded += static_cast<double>(contents.bytes()), bytes.size);
    entries.add_later(name,
                      [path = path, link, size = bytes.size] { return read_dataset(path, link, size); });
  }

  void add_object(const std::string& link) {
    if (std::ranges::count(link, '/') > kMaxNesting) {
      reject("its groups nest deeper than the limit of {} levels", kMaxNesting);
    }
    std::string name = child_name("", link);
    std::ranges::replace(name, '/', '.');
    const hid_t opened = open_object(file, link);
    if (opened < 0)
      return refuse_later(name, "it is damaged, or a link to another file, which is never opened");
    const Hdf5Id object(opened);
    if (H5Iget_type(object) == H5I_DATASET) add_dataset(object, link, name);
    add_attributes(object, name);
  }
};

}  // namespace

void read_hdf5(const fs::path& path, const Bytes& file, Entries& entries) {
  const Hdf5Scope scope;
  Reader reader{path, file, entries};
  reader.add_attributes(reader.file, "");
  std::vector<std::string> links;
  // The walk recurses, so it is cut short where add_object or Entries would refuse the file anyway.
  const auto collect = [](hid_t, const char* link, const H5L_info_t*, void* list) {
    auto& found = *static_cast<std::vector<std::string>*>(list);
    return std::ranges::count(found.emplace_back(link), '/') > kMaxNesting || found.size() > 100'000 ? 1 : 0;
  };
  hdf5_check(H5Lvisit(reader.file, H5_INDEX_NAME, H5_ITER_INC, collect, &links));
  if (links.size() > 100'000) reject("it holds more than the limit of 100,000 entries");
  for (const std::string& link : links) reader.add_object(link);
}

}  // namespace attn
