#include "report/legacy.hpp"

#include <algorithm>
#include <cmath>
#include <set>

#include "attention/option.hpp"
#include "core/thresholds.hpp"

namespace attn {
namespace {

using Words = std::set<std::string, std::less<>>;

/// How 0.1.0 spelled a trait in a key, and a trait of today that it covers. It spelled an option by its
/// words.
constexpr std::pair<std::string_view, std::string_view> kSpellings[] = {
    {"65,536 batch entries or heads", "large-grid"},
    {"values", "logit-values"},
    {"values", "value-values"},
    {"a NaN in an input", "nan-input"},
    {"an empty sequence or batch", "empty"},
    {"rows past the last offset", "spare-rows"},
    {"page numbers past 2^16", "high-pages"},
    {"a paged cache", "paged"},
    {"variable lengths", "ragged"},
    {"a bias wider than Q", "wide-bias"},
    {"masked positions in the bias", "masked-positions"},
    {"a scale of 0 or less", "negative-scale"},
    {"a scale of 0 or less", "zero-scale"},
    {"grouped heads", "grouped-heads"},
    {"another head size for V", "v-dim"},
};
/// 0.1.0 made no trial with one of these, so it cannot have stored a fault that needs it.
constexpr std::string_view kNeverTried[] = {"large-group",    "wide-window", "earlier-steps",
                                            "same-objects",   "interleaved", "no-grad",
                                            "inference-mode", "edits",       "frozen-inputs"};
constexpr std::string_view kLargeSizes[] = {"many-entries", "long-queries", "long-keys", "many-heads"};

std::vector<std::string> key_parts(std::string key) {
  if (key.starts_with(kAnyTensor)) key.erase(0, std::string_view(kAnyTensor).size());
  std::vector<std::string> parts;
  for (size_t begin = 0; begin <= key.size();) {
    const size_t end = std::min(key.find(", ", begin), key.size());
    parts.push_back(key.substr(begin, end - begin));
    begin = end + 2;
  }
  return parts;
}

bool names_nothing(const std::string& part) {
  return part.empty() || part == name_of(Pass::forward) || part == name_of(Pass::backward);
}

double wrong_share(const HeatMap& map) {
  double wrong = 0;
  double cells = 0;
  for (const std::vector<float>& line : map.ratios) {
    wrong += static_cast<double>(std::ranges::count_if(line, [](float ratio) { return ratio > 1; }));
    cells += static_cast<double>(line.size());
  }
  return cells > 0 ? wrong / cells : 0;
}

}  // namespace

bool has_legacy_trigger(const Finding& stored, const Finding& found) {
  const std::vector<std::string> trigger = found.trigger.value_or(std::vector<std::string>{});
  if (std::ranges::find_first_of(trigger, kNeverTried) != trigger.end()) return false;
  // Sizes stood in the line `needs` alone.
  const auto needs_size = [](const Note& note) {
    return note.label == "needs" && (note.text.find(" above ") != std::string::npos ||
                                     note.text.find("more than ") != std::string::npos);
  };
  if (std::ranges::find_first_of(trigger, kLargeSizes) != trigger.end() &&
      std::ranges::none_of(stored.notes, needs_size) && !stored.fit &&
      stored.key.find("65,536") == std::string::npos)
    return false;
  if (stored.id() == found.id()) return true;
  if (!found.trigger) return false;
  const std::vector<std::string> old = key_parts(stored.key);
  // A cause, a trait of the call, or a place.
  if (!names_nothing(old[0])) {
    const bool same_tensor = stored.key.starts_with(kAnyTensor) || stored.tensor == found.tensor;
    const bool is_silent = std::ranges::count(key_parts(found.key), "silent") > 0;
    return old[0] == key_parts(found.key)[0] && same_tensor &&
           (stored.code != Code::misaligned || is_silent == (old.back() == "silent"));
  }
  Words wanted;
  Words needed;
  std::vector spellings(std::begin(kSpellings), std::end(kSpellings));
  for (const Option* option : kOptions) {
    if (*option->trait != '\0') spellings.emplace_back(option->words, option->trait);
  }
  for (const auto& [spelling, trait] : spellings) {
    if (std::ranges::count(old, spelling) > 0) wanted.emplace(spelling);
    if (std::ranges::count(trigger, trait) > 0) needed.emplace(spelling);
  }
  // Only wrong values, faults and hangs had their traits in the key.
  return wanted == needed || (old[0].empty() && stored.code != Code::wrong_mask);
}

bool has_outgrown_legacy(const Finding& stored, const Finding& found) {
  if (!stored.heat_map || !found.heat_map) return false;
  return wrong_share(*found.heat_map) > threshold::kGrown * wrong_share(*stored.heat_map);
}

}  // namespace attn
