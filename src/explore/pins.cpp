#include "explore/pins.hpp"

#include <algorithm>

#include "core/random.hpp"

namespace attn {
namespace {

template <class T>
bool admits(const std::vector<T>& values, const T& value) {
  return values.empty() || std::ranges::count(values, value) > 0;
}

template <class T>
std::optional<T> first_of(const std::vector<T>& values) {
  return values.empty() ? std::nullopt : std::optional(values[0]);
}

}  // namespace

ProblemFlags Pins::flags() const {
  return {causal,   align,      first_of(windows), first_of(scales), first_of(softcaps), first_of(dropouts),
          backward, lse_base_2, kv_head_modulo,    mask_inverted};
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
    narrow(pins.shapes, pins.kv_lens, pins.kv_heads, pins.head_dims, pins.v_dims, pins.dtypes, pins.windows,
           pins.scales, pins.softcaps, pins.dropouts);
    if (!has_new) return all;
    all.push_back(std::move(pins));
  }
}

bool Pins::has_sizes() const {
  return !(shapes.empty() && kv_lens.empty() && kv_heads.empty() && head_dims.empty() && v_dims.empty() &&
           dtypes.empty());
}

bool Pins::allow(const Problem& p) const {
  // A probe that needs only the forward pass may leave out the backward one.
  return admits(shapes, {p.batch, p.heads, p.q_len, p.head_dim}) && admits(kv_lens, p.kv_len) &&
         admits(kv_heads, p.kv_heads) && admits(head_dims, p.head_dim) && admits(v_dims, p.v_dim) &&
         admits(dtypes, p.dtype) && admits(windows, {p.window_left, p.window_right}) &&
         admits(scales, p.softmax_scale()) && admits(softcaps, p.softcap) && admits(dropouts, p.dropout) &&
         causal.value_or(p.causal) == p.causal && (backward.value_or(true) || !p.backward) &&
         align.value_or(p.align) == p.align && (shapes.empty() || !kv_lens.empty() || p.kv_len == p.q_len);
}

void Pins::apply_to(Problem& p, uint64_t seed) const {
  Random random(seed);
  const auto choose = [&](const auto& values, auto& parameter) {
    if (!values.empty()) parameter = random.pick(values);
  };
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
  choose(kv_lens, p.kv_len);
  choose(v_dims, p.v_dim);
  choose(dtypes, p.dtype);
  ProblemFlags chosen = flags();
  choose(windows, chosen.window);
  choose(scales, chosen.scale);
  choose(softcaps, chosen.softcap);
  choose(dropouts, chosen.dropout);
  chosen.apply_to(p);
}

}  // namespace attn
