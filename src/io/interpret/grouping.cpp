#include "io/interpret/grouping.hpp"

#include <algorithm>
#include <set>

#include "io/interpret/leftovers.hpp"

namespace attn {
namespace {

struct Candidate {
  const Item* item;
  size_t nearness;
  bool shared;  ///< With other calls.
};

struct Call {
  const Item* anchor;  ///< Its Q.
  std::vector<Candidate> candidates;
};

std::string_view outer(std::string_view scope) {
  return scope.substr(0, scope.substr(0, scope.size() - 1).rfind('/') + 1);
}

bool is_tensor(const Item& item) { return item.known != nullptr && item.known->kind == NameKind::tensor; }

std::string place_of(const Item& anchor, const std::string& source) {
  const std::filesystem::path& path = anchor.file->path;
  if (path.empty()) return source;
  if (anchor.named_by_file) return path.has_parent_path() ? path.parent_path().string() : source;
  const size_t dot = anchor.entry->name.rfind('.');
  return path.string() + (dot == std::string::npos ? "" : ": " + anchor.entry->name.substr(0, dot));
}

std::vector<Call> find_calls(const std::vector<Item>& items, const std::string& source) {
  const bool has_forward = std::ranges::any_of(
      items, [](const Item& item) { return item.holds_queries() && item.pass == PassMark::forward; });
  std::vector<Call> calls;
  std::set<std::string_view> scopes;
  std::vector<std::string> others;
  for (const Item& item : items) {
    if (item.entry->is_tensor()) others.push_back(item.named_by_file ? item.label() : item.entry->name);
    if (!item.holds_queries() || (has_forward && item.pass == PassMark::backward)) continue;
    if (scopes.insert(item.scope).second) calls.push_back({&item});
  }
  if (others.empty()) reject("{}: there are no tensors in it", source);
  if (calls.empty()) {
    throw IncompleteCall(
        fmt::format("{}: no tensor is named q, query or qkv. It holds {}; name them with --map q=NAME",
                    source, first_few(others)));
  }
  if (calls.size() > 10'000) reject("{}: it holds more than the limit of 10,000 calls", source);
  return calls;
}

void distribute(const std::vector<Item>& items, std::vector<Call>& calls, const std::string& source) {
  std::map<std::string_view, std::vector<Call*>> within;
  std::map<std::string_view, std::vector<Call*>> exactly;
  for (Call& call : calls) {
    exactly[call.anchor->scope] = {&call};
    for (std::string_view scope = call.anchor->scope; !scope.empty(); scope = outer(scope))
      within[scope].push_back(&call);
    within[""].push_back(&call);
  }
  size_t pairs = 0;
  for (const Item& item : items) {
    std::string_view scope = item.scope;
    while (!within.contains(scope)) scope = outer(scope);
    // Options also hold for the calls nested inside their own; tensors do not.
    const bool stays = is_tensor(item) || (item.known == nullptr && item.entry->is_tensor());
    const std::vector<Call*>& nearest = stays && exactly.contains(scope) ? exactly[scope] : within[scope];
    const auto role = is_tensor(item) ? parse_role(item.known->name) : std::nullopt;
    if (nearest.size() > 1 && role && is_output(*role)) {
      reject("{}: {} could belong to any of {} calls; check them one at a time", source, item.label(),
             nearest.size());
    }
    pairs += nearest.size();
    if (pairs > 1 << 20) reject("{}: its calls share too many entries; check them one at a time", source);
    for (Call* call : nearest)
      call->candidates.push_back(
          {&item, 2 * scope.size() + (scope == item.scope ? 1 : 0), nearest.size() > 1});
  }
}

bool says_nothing(const Field& field) { return field.text() == "none" || field.text() == "null"; }

bool agree(const Item& first, const Item& second) {
  if (first.known->kind == NameKind::tensor) return false;
  const Field a{first.label(), first.value()};
  const Field b{second.label(), second.value()};
  return a.text().empty() || b.text().empty() ? a.numbers() == b.numbers() : a.text() == b.text();
}

Fields gather(Call& call, const std::string& source) {
  Fields fields{place_of(*call.anchor, source)};
  if (!call.anchor->tag.empty()) fields.source += ": " + call.anchor->tag;
  std::ranges::stable_sort(call.candidates, std::greater(), &Candidate::nearness);
  std::array<std::map<std::string_view, Candidate>, 2> chosen;  // Forward or unmarked, and backward.
  for (const Candidate& candidate : call.candidates) {
    const Item& item = *candidate.item;
    if (item.known != nullptr) {
      const auto [rival, first] =
          chosen[item.pass == PassMark::backward ? 1 : 0].try_emplace(item.known->name, candidate);
      if (first) continue;
      const auto role = parse_role(item.known->name);
      const bool is_result = role && is_output(*role);  // Each is judged.
      if (!is_result && rival->second.nearness == candidate.nearness && !agree(*rival->second.item, item)) {
        reject("{0}: both {1} and {2} could be {3}; choose one with --map {3}=NAME", fields.source,
               rival->second.item->label(), item.label(), item.known->name);
      }
    }
    add_leftover(item, candidate.shared, fields);
  }
  for (const auto& pass : chosen) {
    for (const auto& [name, candidate] : pass) {
      Field field{candidate.item->label(), candidate.item->value()};
      if (!says_nothing(field))
        (fields.named.contains(name) ? fields.backward : fields.named)[name] = std::move(field);
    }
  }
  return fields;
}

void require_keys_and_values(const Fields& fields, bool is_latent) {
  if (fields.find("qkv") != nullptr || fields.find("kv") != nullptr || fields.find("ckv") != nullptr) return;
  for (const std::string_view name : {"k", "v"}) {
    if (fields.find(name) != nullptr || (name == "v" && (is_latent || fields.find("latent") != nullptr)))
      continue;
    throw IncompleteCall(fmt::format(
        "{0}: there is a q but no {1}; if it has another name, pass --map {1}=NAME", fields.source, name));
  }
}

bool passes_differ_in_shape(const Fields& fields) {
  return std::ranges::any_of(fields.backward, [&](const auto& pair) {
    const auto* again = std::get_if<Array>(&pair.second.value);
    const auto* first = std::get_if<Array>(&fields.named.at(pair.first).value);
    const bool input = pair.first == "q" || pair.first == "k" || pair.first == "v" || pair.first == "qkv";
    return input && again != nullptr && first != nullptr && again->shape != first->shape;
  });
}

}  // namespace

std::vector<Fields> group_calls(const std::vector<Item>& items, const std::string& source, bool is_latent) {
  std::vector<Call> calls = find_calls(items, source);
  distribute(items, calls, source);
  std::vector<Fields> all;
  for (Call& call : calls) {
    Fields fields = gather(call, source);
    require_keys_and_values(fields, is_latent);
    if (!passes_differ_in_shape(fields)) {
      all.push_back(std::move(fields));
      continue;
    }
    for (const bool backward : {false, true}) {
      Call half = call;
      std::erase_if(half.candidates, [&](const Candidate& candidate) {
        const Item& item = *candidate.item;
        const bool gradient = is_tensor(item) && item.known->name.starts_with('d');
        return is_tensor(item) && (item.pass == PassMark::backward || gradient) != backward;
      });
      Fields& part = all.emplace_back(gather(half, source));
      part.source += backward ? " (bwd)" : " (fwd)";
      part.assumed.emplace_back(
          "the fwd and bwd dumps differ in shape, so they are taken for different calls");
    }
  }
  return all;
}

}  // namespace attn
