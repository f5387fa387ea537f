#include "triage/resize.hpp"

#include <algorithm>

namespace attn {
namespace {

void set_size(Problem& p, Dimension dimension, int64_t size) {
  switch (dimension) {
    case Dimension::batch:
      p.batch = size;
      break;
    case Dimension::kv_heads:
      p.heads = size * p.group_size();
      p.kv_heads = size;
      break;
    case Dimension::group:
      p.heads = size * p.kv_heads;
      break;
    case Dimension::length:
      p.q_len = p.kv_len = size;
      break;
    case Dimension::q_len:
      p.q_len = size;
      break;
    case Dimension::kv_len:
      p.kv_len = size;
      break;
    case Dimension::head_dim:
      p.set_head_sizes(size, size);
      break;
    case Dimension::window:
      if (p.window_right == p.window_left) p.window_right = size;
      p.window_left = size;
  }
}

int64_t cut_length(int64_t length, int64_t most) {
  constexpr int64_t kTile = 128;
  return length <= most ? length : most - kTile + (length - 1) % kTile + 1;
}

}  // namespace

int64_t size_along(const Problem& p, Dimension dimension) {
  switch (dimension) {
    case Dimension::kv_heads:
      return p.kv_heads;
    case Dimension::group:
      return p.group_size();
    case Dimension::head_dim:
      return p.head_dim == p.v_dim ? p.head_dim : 0;
    case Dimension::window:
      return std::max<int64_t>(p.window_left, 0);
    case Dimension::batch:
      return p.ragged() ? 0 : p.batch;
    case Dimension::length:
      return p.ragged() || p.q_len != p.kv_len ? 0 : p.q_len;
    default:
      return p.ragged() ? 0 : (dimension == Dimension::q_len ? p.q_len : p.kv_len);
  }
}

Trial resized(Trial trial, Dimension dimension, int64_t size) {
  for (Trial& earlier : trial.earlier) {
    if (size_along(earlier.problem(), dimension) == size_along(trial.problem(), dimension))
      set_size(earlier.problem(), dimension, size);
  }
  set_size(trial.problem(), dimension, size);
  keep_nan_inside(trial);
  return trial;
}

void keep_nan_inside(Trial& trial) {
  if (auto& nan = trial.subject.nan) {
    const Dims size = trial.problem().shape_of(nan->role);
    for (int axis = 0; axis < 4; ++axis) nan->index[axis] %= std::max<int64_t>(size[axis], 1);
  }
}

std::vector<SequenceChoice> sequences_of(const Problem& problem) {
  std::vector<SequenceChoice> all;
  all.reserve(problem.batch);
  for (int64_t i = 0; i < problem.batch; ++i)
    all.push_back({i, problem.sequence(i).q_len, problem.sequence(i).kv_len});
  return all;
}

void cut_sequences(Problem& p, int64_t batch, int64_t queries, int64_t keys) {
  if (!p.ragged()) {
    p.batch = std::min(p.batch, batch);
    p.q_len = cut_length(p.q_len, queries);
    p.kv_len = cut_length(p.kv_len, keys);
    return;
  }
  std::vector<SequenceChoice> sequences = sequences_of(p);
  sequences.resize(std::min(p.batch, batch));
  for (SequenceChoice& s : sequences) s = {s.index, cut_length(s.q_len, queries), cut_length(s.kv_len, keys)};
  p = with_sequences(p, sequences);
}

}  // namespace attn
