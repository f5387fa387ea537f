#include "io/formats/pickled_tensors.hpp"

#include <algorithm>
#include <map>

#include "attention/names.hpp"
#include "io/formats/numpy.hpp"

namespace attn {
namespace {

using Kind = Pickle::Kind;
using Pickled = Pickle::Node;

/// The number that opens the old format of torch.save, cut to its low 64 bits.
constexpr int64_t kOldFormatMagic = static_cast<int64_t>(0xa86a20f9469cfc6cULL);

Element storage_element(const Pickled& type) {
  return type.text == "UntypedStorage" ? Element::u8 : parse_element(type.text, Spelling::torch_storage);
}

Shape integers_of(const Pickled& list) {
  if (list.kind != Kind::list || list.items.size() > 16)
    reject("damaged: a shape is no list of up to 16 sizes");
  Shape numbers;
  for (const Pickled* item : list.items) {
    if (item->kind != Kind::integer) reject("damaged: a shape holds something other than sizes");
    numbers.push_back(item->integer);
  }
  return numbers;
}

bool is_number(const Pickled* node) {
  return node->kind == Kind::integer || node->kind == Kind::real || node->kind == Kind::boolean ||
         node->kind == Kind::none;
}

std::string numpy_type(const Pickled& dtype) {
  const std::string_view order = dtype.state == nullptr ? "" : (*dtype.state)[1].text.substr(0, 1);
  return std::string(order).append(dtype.argument(0).text.substr(0, 32));
}

bool is_tensor_maker(const Pickled* node) {
  return node->made_by("torch").starts_with("_rebuild") || !node->made_by("numpy").empty();
}

/// It is pickled as its class and its members, without their names.
bool is_named_tuple(const Pickled& node) {
  return node.state == nullptr && node.items.empty() && node.arguments != nullptr &&
         !is_tensor_maker(&node) && std::ranges::count_if(node.arguments->items, is_tensor_maker) >= 2;
}

bool holds_call(const Pickled& fields) {
  for (size_t i = 0; i < std::min<size_t>(fields.items.size(), 512); i += 2) {
    const KnownName* known = find_name(fields[i].text.substr(0, 32));
    if (known != nullptr && (known->name == "q" || known->name == "qkv" || known->name == "out")) return true;
  }
  return false;
}

/// The old format: three pickles of preamble, the data, the storages' keys, and then each storage.
struct OldFormat {
  std::shared_ptr<const Pickle> data;
  std::map<std::string, Bytes> storages;
  int64_t offset = 0;  ///< Of its end, once it is read.

  explicit OldFormat(const Bytes& file) {
    for (int preamble = 0; preamble < 3; ++preamble) offset = Pickle(file, offset).end();
    data = std::make_shared<Pickle>(file, offset);
    std::map<std::string_view, const Pickled*> types;
    for (const Pickled& node : data->nodes()) {
      if (node.kind == Kind::persistent) types[node.argument(2).text.substr(0, 64)] = &node.argument(1);
    }
    const Pickle keys(file, data->end());
    offset = keys.end();
    for (const Pickled* item : keys.root().items) {
      const std::string key = child_name("", item->text);
      const auto type = types.find(key);
      const Element element = type == types.end() ? Element::other : storage_element(*type->second);
      if (element == Element::other) reject("storage {} is damaged, or of an unsupported type", key);
      const int64_t size = element_count({file.number<int64_t>(offset, "a storage")}) * size_of(element);
      storages[key] = file.slice(offset + 8, size, "a storage");
      offset += 8 + size;
    }
  }
};

/// Makes the arrays of one pickle on demand. What several of them share is decoded and aligned once.
class Loader {
 public:
  Loader(std::shared_ptr<const Pickle> pickle, StorageSource source)
      : pickle_(std::move(pickle)), source_(std::move(source)) {}

  /// From the arguments of _rebuild_tensor and its later versions.
  Array tensor(const Pickled& arguments, bool states_dtype) {
    const Storage& found = storage(arguments[0]);
    const Element element = states_dtype ? parse_element(arguments[6].text) : found.element;
    // The metadata marks a view whose values are to be negated or conjugated.
    if (element == Element::other || !arguments[states_dtype ? 7 : 6].items.empty()) return {};
    if (arguments[1].kind != Kind::integer) reject("damaged: a storage offset is no number");
    Array array = view_of(aligned(found.bytes, size_of(element)), element, integers_of(arguments[2]),
                          integers_of(arguments[3]), arguments[1].integer);
    array.storage = found.number;
    return array;
  }

  /// Protocol 2 has no bytes, and writes them as text to be encoded as Latin-1.
  const Bytes& bytes(const Pickled& node) {
    const bool encoded = node.made_by("_codecs") == "encode";
    const Pickled& source = encoded ? node.argument(0) : node;
    const auto [found, fresh] = decoded_.try_emplace(&source, pickle_->bytes_of(source));
    if (!fresh || !encoded) return found->second;
    const std::string_view text = source.text;
    Bytes& plain = found->second = allocate_bytes(std::ssize(text));
    plain.size = 0;
    for (size_t i = 0; i < text.size(); ++i) {
      const auto lead = static_cast<uint8_t>(text[i]);
      const bool pair = lead >= 0x80 && i + 1 < text.size();
      plain.data[plain.size++] = static_cast<char>(pair ? lead << 6 | (text[++i] & 0x3f) : lead);
    }
    return plain;
  }

 private:
  struct Storage {
    Bytes bytes;
    Element element = Element::other;
    int number = -1;
  };

  const Storage& storage(const Pickled& node) {
    // pickle.dump puts each storage into a whole file of the old format.
    const bool embedded = node.made_by("torch.storage") == "_load_from_bytes";
    if (!embedded && node.kind != Kind::persistent) reject("damaged: a tensor has no storage");
    const std::string key = embedded ? fmt::format("{}", fmt::ptr(bytes(node.argument(0)).data))
                                     : child_name("", node.argument(2).text);
    if (const auto known = storages_.find(key); known != storages_.end()) return known->second;
    Storage fresh{.number = new_storage()};
    if (embedded) {
      const OldFormat file(bytes(node.argument(0)));
      if (file.storages.size() != 1) reject("damaged: a tensor has no storage");
      fresh.bytes = file.storages.begin()->second;
      fresh.element = storage_element(file.data->root().argument(1));
    } else {
      fresh.bytes = source_(key);
      fresh.element = storage_element(node.argument(1));
    }
    fresh.bytes = aligned(fresh.bytes, size_of(fresh.element));
    return storages_[key] = fresh;
  }

  std::shared_ptr<const Pickle> pickle_;
  StorageSource source_;
  std::map<std::string, Storage> storages_;
  std::map<const Pickled*, Bytes> decoded_;
};

/// Turns the graph of nodes into a flat list of named leaves.
struct Walker {
  std::shared_ptr<Loader> loader;
  Entries& entries;

  void visit(const Pickled& node, const std::string& name, int depth) {
    if (depth > kMaxNesting) reject("its data nests deeper than the limit of {} levels", kMaxNesting);
    entries.charge(64 + name.size());
    switch (node.kind) {
      case Kind::none:
        return entries.add(name, {});
      case Kind::boolean:
        return entries.add(name, node.integer != 0);
      case Kind::integer:
        return entries.add(name, node.integer);
      case Kind::real:
        return entries.add(name, node.real);
      case Kind::text:
        return entries.add(name, std::string(node.text.substr(0, 1024)));
      case Kind::list:
        return visit_list(node, name, depth);
      case Kind::dict:
        return visit_dict(node, name, depth);
      case Kind::global:
        if (parse_element(node.text) != Element::other) return entries.add(name, std::string(node.text));
        break;
      case Kind::object:
        if (visit_torch(node, name, depth) || visit_numpy(node, name, depth) ||
            visit_record(node, name, depth))
          return;
        break;
      default:
        break;
    }
    entries.add(name, Array{});
  }

  void visit_list(const Pickled& list, const std::string& name, int depth) {
    if (std::ranges::all_of(list.items, is_number)) {
      // None is how a window says that a side is unbounded.
      std::vector<double> numbers;
      numbers.reserve(list.items.size());
      for (const Pickled* item : list.items) {
        numbers.push_back(item->kind == Kind::none ? -1 : item->real + static_cast<double>(item->integer));
      }
      return entries.add(name, std::move(numbers));
    }
    for (size_t i = 0; i < list.items.size(); ++i)
      visit(list[i], child_name(name, std::to_string(i)), depth + 1);
  }

  void visit_dict(const Pickled& dict, const std::string& name, int depth) {
    for (size_t i = 0; i + 1 < dict.items.size(); i += 2) {
      const Pickled& key = dict[i];
      const std::string text = key.kind == Kind::text      ? std::string(key.text.substr(0, 256))
                               : key.kind == Kind::integer ? std::to_string(key.integer)
                                                           : fmt::format("item{}", i / 2);
      visit(dict[i + 1], child_name(name, text), depth + 1);
    }
  }

  bool visit_torch(const Pickled& node, const std::string& name, int depth) {
    std::string_view maker = node.made_by("torch");
    // A parameter wraps its tensor, and TorchScript its typed lists and dicts.
    if (maker.starts_with("_rebuild_parameter") || maker == "Size" || maker == "restore_type_tag" ||
        maker.starts_with("build_")) {
      visit(node.argument(0), name, depth + 1);
      return true;
    }
    const Pickled* arguments = node.arguments;
    if (maker.starts_with("_rebuild_from_type")) {
      maker = node.argument(0).text;
      arguments = &node.argument(2);
    }
    if (maker != "_rebuild_tensor" && maker != "_rebuild_tensor_v2" && maker != "_rebuild_tensor_v3")
      return false;
    entries.add_later(name, [loader = loader, arguments, states_dtype = maker.ends_with('3')] {
      return loader->tensor(*arguments, states_dtype);
    });
    return true;
  }

  bool visit_numpy(const Pickled& node, const std::string& name, int depth) {
    const std::string_view maker = node.made_by("numpy");
    NumpyLayout layout;
    const Pickled* data = nullptr;
    if (maker == "scalar") {
      layout = {numpy_type(node.argument(0))};
      data = &node.argument(1);
    } else if (maker == "_frombuffer" && node.argument(4).kind == Kind::none) {
      layout = {numpy_type(node.argument(1)), integers_of(node.argument(2)), node.argument(3).text == "F"};
      data = &node.argument(0);
    } else if (maker == "_frombuffer") {
      return visit_permuted(node, name);
    } else if (maker == "_reconstruct" && node.state != nullptr) {
      const Pickled& state = *node.state;
      layout = {numpy_type(state[2]), integers_of(state[1]), state[3].integer != 0};
      data = &state[4];
    } else {
      return false;
    }
    if (data->kind == Kind::list) {
      visit(layout.shape.empty() ? (*data)[0] : *data, name, depth + 1);
    } else {
      entries.add_later(
          name, [loader = loader, data, layout] { return numpy_value(loader->bytes(*data), layout); });
    }
    return true;
  }

  /// Protocol 5 keeps a transposed array as it lies in memory, with the order of its axes.
  bool visit_permuted(const Pickled& node, const std::string& name) {
    const NumpyLayout layout{numpy_type(node.argument(1)), integers_of(node.argument(2))};
    const Shape order = integers_of(node.argument(4));
    Shape axes(layout.shape.size());
    for (size_t i = 0; i < axes.size(); ++i) axes[i] = static_cast<int64_t>(i);
    if (!std::ranges::is_permutation(order, axes)) return false;
    entries.add_later(name, [loader = loader, data = &node.argument(0), layout, order] {
      Value value = numpy_value(loader->bytes(*data), layout);
      if (auto* array = std::get_if<Array>(&value); array != nullptr && array->element != Element::other) {
        const Shape stride = array->stride;
        for (size_t i = 0; i < order.size(); ++i) {
          array->shape[i] = layout.shape[order[i]];
          array->stride[i] = stride[order[i]];
        }
      }
      return value;
    });
    return true;
  }

  /// Objects that only hold named fields. At the top of a file, that is taken of any object, and below
  /// it of one that holds Q or a result.
  bool visit_record(const Pickled& node, const std::string& name, int depth) {
    const std::string_view maker = node.made_by("");
    if (maker == "deque") {
      visit_list(node, name, depth);
      return true;
    }
    if (is_named_tuple(node)) {
      visit_list(*node.arguments, name, depth);
      return true;
    }
    if (maker == "OrderedDict" || maker == "defaultdict" || (depth == 0 && !node.items.empty())) {
      visit_dict(node, name, depth);
      return true;
    }
    if (node.state == nullptr || node.state->kind != Kind::dict) return false;
    const bool record = depth == 0 || maker.ends_with("Namespace") || !node.made_by("__torch__").empty();
    if (!record && !holds_call(*node.state)) return false;
    visit_dict(*node.state, name, depth);
    return true;
  }
};

}  // namespace

void read_pickled_tensors(std::shared_ptr<const Pickle> pickle, StorageSource storages,
                          const std::string& name, Entries& entries) {
  // An archive can hold many pickles, and their nodes stay in memory.
  entries.charge(pickle->nodes().size() * 32);
  const Pickled& root = pickle->root();
  Walker{std::make_shared<Loader>(std::move(pickle), std::move(storages)), entries}.visit(root, name, 0);
}

int64_t read_pickle(const Bytes& file, const std::string& name, Entries& entries) {
  std::shared_ptr<const Pickle> pickle = std::make_shared<Pickle>(file, 0);
  std::map<std::string, Bytes> storages;
  int64_t end = pickle->end();
  if (pickle->root().integer == kOldFormatMagic) {
    OldFormat old(file);
    end = old.offset;
    pickle = old.data;
    storages = std::move(old.storages);
  }
  const auto source = [storages = std::move(storages)](const std::string& key) {
    if (!storages.contains(key)) reject("damaged: the file lacks its storage {}", key);
    return storages.at(key);
  };
  read_pickled_tensors(pickle, source, name, entries);
  return end;
}

}  // namespace attn
