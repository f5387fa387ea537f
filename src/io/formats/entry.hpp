#pragma once

#include <functional>

#include "attention/json.hpp"
#include "io/array.hpp"

namespace attn {

/// One leaf of a file: a tensor or an option.
struct Entry {
  std::string name;  ///< Its keys from the top of the file, joined by dots. Empty for a bare value.
  /// An object that is not understood is an Array of Element::other, and so is one that `load` has yet to
  /// give.
  Value value;
  std::function<Value()> load;  ///< Spares the copying and inflating of entries that nobody asks for.

  bool is_tensor() const { return std::holds_alternative<Array>(value); }
  Value get() const { return load ? load() : value; }
};

/// The entries of one file, held to a total size: a few bytes of a pickle can stand for a huge tree.
class Entries {
 public:
  void add(const std::string& name, Value value);
  void add_later(const std::string& name, std::function<Value()> load);
  /// Counts work that adds no entry against the same limit.
  void charge(size_t bytes);

  std::vector<Entry> items;

 private:
  size_t charged_ = 0;
};

/// `parent`.`key`, with no dot after an empty parent, and no control characters.
std::string child_name(const std::string& parent, std::string_view key);

// The readers of the formats. They run nothing from a file, and throw InputError without the file's name.

// Those that return a size read one record from the front, and more may follow it.

/// A zip archive: torch.save, C++ torch::save or .npz.
int64_t read_archive(const Bytes& file, const std::string& record, Entries& entries);
/// A pickle stream: the old format of torch.save, or pickle.dump.
int64_t read_pickle(const Bytes& file, const std::string& name, Entries& entries);
int64_t read_npy(const Bytes& file, const std::string& name, Entries& entries);
int64_t read_safetensors(const Bytes& file, const std::string& record, Entries& entries);
/// Every record in a file of any of those formats. Several are named as the members of a list are.
void read_records(const Bytes& file, Entries& entries);
/// Attributes are entries too, under the name of their group or dataset.
void read_hdf5(const std::filesystem::path& path, const Bytes& file, Entries& entries);

}  // namespace attn
