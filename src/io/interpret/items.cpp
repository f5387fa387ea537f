#include "io/interpret/items.hpp"

#include <algorithm>
#include <set>
#include <span>

#include "core/text.hpp"

namespace attn {
namespace {

namespace fs = std::filesystem;

/// The file's name without its extension. In "layer0.q", the "q" is none.
std::string stem_of(const fs::path& path) {
  const std::string extension = path.extension().string();
  return (!extension.empty() && find_name(extension.substr(1)) != nullptr ? path.filename() : path.stem())
      .string();
}

/// `part` in lower case, less a word at either end that names a pass.
std::string without_pass(std::string_view part, PassMark& pass) {
  std::string lower = lower_case(part);
  for (const std::string word : {"fwd", "forward", "bwd", "backward"}) {
    const bool in_front = lower.starts_with(word + "_") || lower.starts_with(word + "-");
    const bool behind = lower.ends_with("_" + word) || lower.ends_with("-" + word);
    if (lower != word && !in_front && !behind) continue;
    pass = word[0] == 'f' ? PassMark::forward : PassMark::backward;
    return in_front ? lower.substr(word.size() + 1)
           : behind ? lower.substr(0, lower.size() - word.size() - 1)
                    : "";
  }
  return lower;
}

/// Walks `item` down the dotted `keys`, the last of which becomes its leaf.
void descend(Item& item, std::string_view keys) {
  if (std::ranges::count(keys, '.') > 2 * kMaxNesting) {
    reject("{}: a name has more than the limit of {} parts", item.file->path.string(), 2 * kMaxNesting);
  }
  for (size_t end = 0; end != std::string_view::npos; keys.remove_prefix(end + 1)) {
    end = keys.find_first_of("./");
    const std::string part = without_pass(keys.substr(0, end), item.pass);
    if (part.empty()) continue;
    if (!item.leaf.empty()) item.scope += item.leaf + "/";
    item.leaf = part;
  }
}

std::string_view parent_of(const Item& item) {
  const std::string_view scope = std::string_view(item.scope).substr(0, item.scope.size() - 1);
  const std::string_view parent = scope.substr(scope.rfind('/') + 1);
  return parent.substr(0, parent.find('.'));
}

bool is_gradient_word(std::string_view word) {
  return word == "grad" || word == "grads" || word == "gradients";
}

/// "dq" for "q", and null for what has no gradient.
const KnownName* gradient_of(const KnownName* known) {
  return known == nullptr || known->kind > NameKind::table ? nullptr
                                                           : find_name("d" + std::string(known->name));
}

/// The members of a tuple are q, k, v and out; under the name "out", they are out and lse.
void name_by_position(std::span<Item> items) {
  std::map<std::string_view, std::array<Item*, 4>> tuples;
  for (Item& item : items) {
    const std::string_view place = std::string_view(item.leaf).substr(item.leaf.starts_with("arr_") ? 4 : 0);
    if (item.entry->is_tensor() && !item.named_by_file && place.size() == 1 && place[0] >= '0' &&
        place[0] <= '3') {
      tuples[item.scope][place[0] - '0'] = &item;
    }
  }
  const bool has_queries = std::ranges::any_of(items, &Item::holds_queries);
  for (const auto& [scope, members] : tuples) {
    if (members[0] == nullptr) continue;
    const std::string_view parent = parent_of(*members[0]);
    std::array<std::string_view, 4> names{};
    if (members[1] != nullptr && members[2] != nullptr && (!has_queries || is_gradient_word(parent))) {
      names = {"q", "k", "v", "out"};
    } else if (parent == "outputs" || find_name(parent) == find_name("out")) {
      names = {"out", "lse"};
    }
    for (size_t i = 0; i < members.size(); ++i) {
      if (members[i] != nullptr) members[i]->known = find_name(names[i]);
    }
  }
}

void add_items(const SourceFile& file, std::vector<Item>& items) {
  Item place{&file, nullptr};
  for (const fs::path& folder : file.path.lexically_normal().parent_path().relative_path()) {
    const std::string part = without_pass(folder.string(), place.pass);
    if (!part.empty()) place.scope += part + "/";
  }
  Item whole_file = place;
  descend(whole_file, stem_of(file.path));
  whole_file.named_by_file = true;
  place.scope += without_pass(file.path.stem().string(), place.pass) + file.path.extension().string() + "/";

  const bool one_tensor = !file.path.empty() && std::ranges::count_if(file.entries, &Entry::is_tensor) == 1;
  const KnownName* stem = find_name(whole_file.leaf);
  const size_t first = items.size();
  for (const Entry& entry : file.entries) {
    if (std::holds_alternative<std::monostate>(entry.value)) continue;
    Item item = place;
    descend(item, entry.name);
    const bool keeps_name =
        find_name(item.leaf) != nullptr && (stem == nullptr || stem->kind != NameKind::tensor);
    if (entry.name.empty() || (one_tensor && entry.is_tensor() && !keeps_name)) item = whole_file;
    item.entry = &entry;
    item.known = item.leaf == "grad" ? gradient_of(find_name(parent_of(item))) : find_name(item.leaf);
    if (item.known != nullptr && item.known->kind == NameKind::tensor && !entry.is_tensor())
      item.known = nullptr;
    items.push_back(std::move(item));
  }
  name_by_position(std::span(items).subspan(first));
}

/// Beside other inputs, {"grads": {"q": ...}} holds dq.
void name_gradient_groups(std::vector<Item>& items) {
  const auto in_group = [](const Item& item) { return is_gradient_word(parent_of(item)); };
  if (std::ranges::none_of(items, [&](const Item& item) { return item.holds_queries() && !in_group(item); }))
    return;
  for (Item& item : items) {
    if (in_group(item) && gradient_of(item.known) != nullptr) item.known = gradient_of(item.known);
  }
}

/// A K or V beside a cache of it holds the rows that the call appends.
void name_new_rows(std::vector<Item>& items) {
  const auto is_cache = [](const Item& item) {
    return item.leaf.ends_with("_cache") || item.leaf.ends_with("_buffer");
  };
  std::set<std::pair<std::string_view, const KnownName*>> caches;
  for (const Item& item : items) {
    if ((item.is("k") || item.is("v")) && is_cache(item)) caches.emplace(item.scope, item.known);
  }
  for (Item& item : items) {
    if (!is_cache(item) && caches.contains({item.scope, item.known}))
      item.known = find_name(std::string(item.known->name) + "_new");
  }
}

struct Tagged {
  std::string tag;
  const KnownName* known;
  PassMark pass;
};

/// Each way to read the item's name as a known one with a tag before or after it.
std::vector<Tagged> taggings_of(const Item& item) {
  std::vector<Tagged> all;
  const std::string_view leaf = item.leaf;
  for (size_t cut = 0; cut < std::min<size_t>(leaf.size(), 100); ++cut) {
    if (leaf[cut] != '_' && leaf[cut] != '-') continue;
    const std::array parts{leaf.substr(0, cut), leaf.substr(cut + 1)};
    for (const int side : {0, 1}) {
      Tagged tagged{"", find_name(parts[side]), item.pass};
      if (tagged.known == nullptr || (tagged.known->kind == NameKind::tensor && !item.entry->is_tensor()))
        continue;
      tagged.tag = without_pass(parts[1 - side], tagged.pass);
      all.push_back(std::move(tagged));
    }
  }
  return all;
}

/// Where nothing is named q, "layer0_q" or "q_step7" is, if K and V have the same tag.
void name_by_tags(std::vector<Item>& items) {
  if (std::ranges::any_of(items, &Item::holds_queries)) return;
  std::map<std::string, std::set<std::string_view>> names;
  for (const Item& item : items) {
    for (const Tagged& tagged : taggings_of(item)) names[tagged.tag].insert(tagged.known->name);
  }
  const auto makes_call = [&](const std::string& tag) {
    const auto found = names.find(tag);
    return found != names.end() && found->second.contains("q") && found->second.contains("k") &&
           found->second.contains("v");
  };
  for (Item& item : items) {
    if (item.known != nullptr) continue;
    for (const Tagged& tagged : taggings_of(item)) {
      if (!makes_call(tagged.tag)) continue;
      item.scope += tagged.tag + "/";
      item.tag = tagged.tag;
      item.known = tagged.known;
      item.pass = tagged.pass;
      break;
    }
    // A name that is not known, such as "layer0_result", still belongs to its tag.
    for (size_t cut = 0; item.tag.empty() && cut < std::min<size_t>(item.leaf.size(), 100); ++cut) {
      if (item.leaf[cut] != '_' && item.leaf[cut] != '-') continue;
      for (const std::string& tag : {item.leaf.substr(0, cut), item.leaf.substr(cut + 1)}) {
        if (!item.tag.empty() || !makes_call(tag)) continue;
        item.scope += tag + "/";
        item.tag = tag;
      }
    }
  }
}

/// Whether `wanted`, in lower case, is the item's name, with as many of the keys and the file before it as
/// the user cared to give.
bool answers_to(const Item& item, const std::string& wanted) {
  const auto ends_well = [&](const std::string& full) {
    std::string dotted = "." + lower_case(full);
    std::ranges::replace(dotted, '/', '.');
    return dotted.ends_with("." + wanted);
  };
  const std::string stem = (item.file->path.parent_path() / stem_of(item.file->path)).string();
  return item.leaf == wanted || ends_well(stem + "." + item.entry->name) ||
         (item.named_by_file && (ends_well(stem) || ends_well(item.file->path.string())));
}

void apply_map(std::vector<Item>& items, const std::map<std::string, std::string>& names,
               std::vector<std::string>& unmatched) {
  std::set<const Item*> mapped;
  for (const auto& [ours, theirs] : names) {
    const KnownName* known = find_name(ours);
    // NAME=none also takes the file's own name for an entry.
    const bool dismisses = known == nullptr && lower_case(theirs) == "none";
    std::string wanted = lower_case(dismisses ? ours : theirs);
    std::ranges::replace(wanted, '/', '.');
    const auto chosen = [&](const Item& item) { return answers_to(item, wanted); };
    if (known == nullptr && !dismisses)
      reject("--map {}={}: '{}' is not the name of a tensor or an option", ours, theirs, ours);
    if (wanted != "none" && std::ranges::none_of(items, chosen)) {
      unmatched.push_back(fmt::format("{}={}", ours, theirs));
      continue;
    }
    for (Item& item : items) {
      if (chosen(item)) {
        item.known = known;
        item.dismissed = dismisses;
        mapped.insert(&item);
      } else if (!dismisses && item.known == known && !mapped.contains(&item)) {
        item.known = nullptr;
        item.dismissed = true;
      }
    }
  }
}

}  // namespace

std::string Item::label() const {
  const std::string name = child_name("", file->path.filename().string());
  return named_by_file ? name : name.empty() ? entry->name : name + ": " + entry->name;
}

std::string Item::short_name() const {
  // The name of a file that was itself named says nothing about which of its tensors this is.
  fs::path path = file->inner.empty() && named_by_file ? file->path.filename() : file->inner;
  const std::string stem = path.replace_extension().string();
  return named_by_file ? stem : stem + (stem.empty() ? "" : ".") + entry->name;
}

Value Item::value() const {
  return blaming((file->path.parent_path() / "").string() + label(), [&] { return entry->get(); });
}

std::vector<Item> name_items(const std::vector<SourceFile>& files,
                             const std::map<std::string, std::string>& names,
                             std::vector<std::string>& unmatched) {
  std::vector<Item> items;
  for (const SourceFile& file : files) add_items(file, items);
  name_gradient_groups(items);
  if (!names.contains("q")) name_by_tags(items);
  if (!names.contains("k") && !names.contains("v")) name_new_rows(items);
  apply_map(items, names, unmatched);
  return items;
}

}  // namespace attn
