#include "explore/pins.hpp"

#include <algorithm>

#include "core/random.hpp"

namespace attn {
namespace {

template <class T>
bool admits(const std::vector<T>& values, const T& value) {
  return values.empty() || std::ranges::count(values, value) > 0;
}

}  // namespace

ProblemFlags Pins::flags() const {
  ProblemFlags first;
  for (const Setting& setting : options) {
    if (first.find(*setting.option) == nullptr) first.settings.push_back(setting);
  }
  return first;
}

std::vector<Setting> Pins::settings_of(const Option& option) const {
  std::vector<Setting> settings;
  std::ranges::copy_if(options, std::back_inserter(settings),
                       [&](const Setting& setting) { return setting.option == &option; });
  return settings;
}

std::vector<Pins> Pins::one_value_each() const {
  std::vector<Pins> all;
  for (size_t turn = 0;; ++turn) {
    Pins pins = *this;
    bool has_new = turn == 0;
    const auto narrow = [&](auto&... lists) {
      ((has_new = has_new || turn < lists.size()), ...);
      ((lists = lists.empty() ? lists : std::vector{lists[turn % lists.size()]}), ...);
    };
    narrow(pins.shapes, pins.kv_lens, pins.heads, pins.kv_heads, pins.head_dims, pins.v_dims, pins.dtypes);
    pins.options.clear();
    for (const Option* option : kOptions) {
      std::vector<Setting> settings = settings_of(*option);
      narrow(settings);
      pins.options.insert(pins.options.end(), settings.begin(), settings.end());
    }
    if (!has_new) return all;
    all.push_back(std::move(pins));
  }
}

bool Pins::has_sizes() const {
  return !(shapes.empty() && kv_lens.empty() && heads.empty() && kv_heads.empty() && page_sizes.empty() &&
           head_dims.empty() && v_dims.empty() && dtypes.empty());
}

bool Pins::allow(DType dtype) const { return admits(dtypes, dtype); }

bool Pins::allow(const Problem& p) const {
  const auto is_met = [&](const Setting& pinned) {
    // A probe that needs only the forward pass may leave out the backward one.
    return (pinned.option == &kBackward && !p.backward) ||
           std::ranges::any_of(options, [&](const Setting& setting) {
             return setting.option == pinned.option && setting.option->agree(setting.holder, p);
           });
  };
  return admits(shapes, {p.batch, p.heads, p.q_len, p.head_dim}) && admits(kv_lens, p.kv_len) &&
         admits(heads, p.heads) && (!p.paged() || admits(page_sizes, p.page_size)) &&
         admits(kv_heads, p.kv_heads) && admits(head_dims, p.head_dim) && admits(v_dims, p.v_dim) &&
         allow(p.dtype) && std::ranges::all_of(options, is_met) &&
         (shapes.empty() || !kv_lens.empty() || p.kv_len == p.q_len);
}

void Pins::apply_to(Problem& p, uint64_t seed) const {
  Random random(seed);
  const auto choose = [&](const auto& values, auto& parameter) {
    if (!values.empty()) parameter = random.pick(values);
  };
  const bool is_latent = p.latent > 0;
  if (!shapes.empty()) {
    const Dims shape = random.pick(shapes);
    p.batch = shape[kBatch];
    p.heads = p.kv_heads = shape[kHead];
    p.q_len = p.kv_len = shape[kRow];
    p.head_dim = p.v_dim = shape[kColumn];
  }
  if (!head_dims.empty()) p.head_dim = p.v_dim = random.pick(head_dims);
  const int64_t group = p.group_size();
  choose(kv_heads, p.kv_heads);
  if (shapes.empty()) p.heads = group * p.kv_heads;
  choose(heads, p.heads);
  if (!heads.empty() && kv_heads.empty()) p.kv_heads = p.heads % group == 0 ? p.heads / group : p.heads;
  choose(kv_lens, p.kv_len);
  choose(v_dims, p.v_dim);
  choose(dtypes, p.dtype);
  if (is_latent) p.latent = p.v_dim;
  for (const Option* option : kOptions) {
    if (const auto settings = settings_of(*option); !settings.empty())
      option->copy(random.pick(settings).holder, p);
  }
  if (p.latent > 0) p.v_dim = p.latent;
}

}  // namespace attn
