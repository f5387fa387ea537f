// Keys that are lost or added: at the edge of the last tile, or wherever the error points.
#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "attention/host_program.hpp"
#include "core/text.hpp"
#include "diagnose/causes.hpp"

namespace attn::diagnosis {
namespace {

/// Appends keys and values of zeros, with a bias of 0, up to a multiple of `tile`.
void pad_keys(Reading& r, int64_t tile) {
  r.gather_pages();
  Problem& p = r.problem;
  const int64_t padded = round_up(p.kv_len, tile);
  const auto pad = [&](Role role, int axis, uint8_t filler) {
    const TensorView old = r.tensors[role];
    if (!old) return;
    Dims size = old.size;
    size[axis] = padded;
    const TensorView grown = r.replace(role, old.dtype, size);
    r.device->fill_elements(grown, filler);
    r.device->copy(grown.slice(axis, 0, p.kv_len), old);
  };
  for (const Role role : {Role::k, Role::v}) pad(role, kRow, 0);
  pad(Role::bias, kColumn, p.bias == DType::boolean && p.seen_mark() ? 1 : 0);
  pad(Role::dropout_keep, kColumn, 1);
  p.keep_rows(0, p.q_len);  // So that the diagonal stays where it is.
  p.kv_len = padded;        // dk and dv keep their length: the gradients of the padding are stored nowhere.
}

/// "key 7", "keys 64 to 127"
std::string named(const std::string& noun, Range range) {
  if (range.size() == 1) return fmt::format("{} {}", noun, with_commas(range.begin));
  return fmt::format("{}s {} to {}", noun, with_commas(range.begin), with_commas(range.end - 1));
}

/// What each key adds to one row of out. It only proposes keys: the reference judges the proposal.
class RowTerms {
 public:
  RowTerms(Reading r, const Place& place) : columns_(r.problem.v_dim) {
    r.keep_results({Role::out});
    r.keep_sequence(place.sequence);
    r.keep_head(place.head);
    r.keep_rows(place.row, 1);
    r.gather_pages();
    for (const Role role : kRoles) {
      if (r.tensors[role] && r.problem.dtype_of(role) != DType::i32)
        host_[role] = r.device->to_host(r.tensors[role]);
    }
    const Problem& p = r.problem;
    const Program program = r.program();
    keys_ = program.band.of(1, p.kv_len).keys_of({0, 1});
    const std::vector<double> all = logits(p, program);
    const std::span scores = std::span(all).subspan(keys_.begin, keys_.size());
    const double sink = program.sink ? value(*program.sink, 0) : kHidden;
    const double top = std::accumulate(scores.begin(), scores.end(), sink, greater<double>);
    sums_.assign((scores.size() + 1) * (columns_ + 1), 0);
    for (int64_t i = 0; i < keys_.size(); ++i) add_key(p, i, std::exp(scores[i] - top));
    sink_ = std::exp(sink - top);
    heaviest_ = keys_.begin + (std::ranges::max_element(scores) - scores.begin());
  }

  Range keys() const { return keys_; }
  int64_t heaviest() const { return heaviest_; }

  /// The squared error of the row, if it does not see these keys.
  double squares_without(Range lost) const {
    const auto up_to = [&](int64_t key) {
      return &sums_[std::clamp<int64_t>(key - keys_.begin, 0, keys_.size()) * (columns_ + 1)];
    };
    const double *before = up_to(lost.begin), *through = up_to(lost.end), *all = up_to(keys_.end);
    const auto kept = [&](int64_t c) { return before[c] + (all[c] - through[c]); };
    const double weight = kept(columns_) + sink_;
    double squares = 0;
    for (int64_t c = 0; c < columns_; ++c) {
      const double error = value(Role::out, c) - (weight > 0 ? kept(c) / weight : 0);
      squares += error * error;
    }
    return squares;
  }

 private:
  double value(Role role, int64_t index) const {
    const TensorView& tensor = host_[role].view;
    return tensor ? load(tensor.data, tensor.dtype, index) : 1;
  }

  std::vector<double> logits(const Problem& p, const Program& program) const {
    std::vector<double> scores(p.kv_len);
    for (int64_t key = keys_.begin; key < keys_.end; ++key) {
      for (int64_t c = 0; c < p.head_dim; ++c)
        scores[key] += value(Role::q, c) * value(Role::k, key * p.head_dim + c);
      scores[key] *= p.softmax_scale() * value(Role::q_descale, 0) * value(Role::k_descale, 0);
    }
    Tensors inputs;
    for (const Role role : kValueInputs) inputs[role] = host_[role].view;
    RowLogits(p, program, inputs).apply(0, 0, 0, scores);
    return scores;
  }

  void add_key(const Problem& p, int64_t number, double weight) {
    const int64_t key = keys_.begin + number;
    const double* before = &sums_[number * (columns_ + 1)];
    double* after = &sums_[(number + 1) * (columns_ + 1)];
    const double factor =
        weight * value(Role::dropout_keep, key) / (1 - p.dropout) * value(Role::v_descale, 0);
    for (int64_t c = 0; c < columns_; ++c) {
      after[c] = before[c] + (factor == 0 ? 0 : factor * value(Role::v, key * columns_ + c));
    }
    after[columns_] = before[columns_] + weight;
  }

  int64_t columns_;
  PerRole<Tensor> host_;
  Range keys_;
  int64_t heaviest_;
  double sink_;
  std::vector<double> sums_;  ///< (keys + 1, columns + 1): over the earlier keys, p * V and then p.
};

/// The run of rows that fit best when they lose the keys that all rows of `losing` lose.
Range rows_that_lose(const Refit& refit, Reading losing) {
  const Problem& p = refit.problem();
  losing.keep_results({Role::out});
  const std::vector<float> without = compare_results(losing)[Role::out]->row_ratios;
  const std::vector<float>& with = refit.comparisons()[Role::out]->row_ratios;
  if (without.empty() || with.empty()) return {0, p.q_len};
  const auto cost = [](float ratio) { return ratio < 4 ? ratio * ratio : 16.0; };
  const int64_t pitch = p.shape_of(Role::out)[kRow];
  std::vector<double> gains(p.q_len);
  for (int64_t i = 0; i < p.batch * p.heads; ++i) {
    const Sequence s = p.sequence(i / p.heads);
    const int64_t first = (s.q_batch * p.heads + i % p.heads) * pitch + s.q_begin;
    for (int64_t row = 0; row < s.q_len; ++row)
      gains[row] += cost(with[first + row]) - cost(without[first + row]);
  }
  Range best;
  double best_gain = 0;
  double gain = 0;
  for (int64_t row = 0, begin = 0; row < p.q_len; ++row) {
    if (gain <= 0) {
      begin = row;
      gain = 0;
    }
    gain += gains[row];
    if (gain > best_gain) {
      best = {begin, row + 1};
      best_gain = gain;
    }
  }
  return best;
}

/// A key hardly matters to some rows, so the run that is seen may fall short of the block at fault.
std::vector<Range> blocks_around(Range rows, int64_t length) {
  std::vector<Range> blocks;
  for (const int64_t block : {int64_t{128}, int64_t{64}, int64_t{16}, int64_t{1}}) {
    const Range wider = Range{rows.begin / block * block, round_up(rows.end, block)}.within(length);
    if (blocks.empty() || wider.size() != blocks.back().size()) blocks.push_back(wider);
  }
  return blocks;
}

void try_losing(Refit& refit, Cause key, Range keys, bool from_diagonal) {
  if (!refit.open()) return;
  Reading losing = refit.given();
  losing.lose_keys(keys, from_diagonal);
  const Range seen = rows_that_lose(refit, losing);
  if (seen.size() == 0) return;
  const int64_t q_len = refit.problem().q_len;
  const std::string what = from_diagonal ? "the key on the diagonal" : named("key", keys);
  for (const Range rows : blocks_around(seen, q_len)) {
    const std::string who = rows.size() == q_len ? "every row" : named("row", rows);
    refit.offer({key, matches(fmt::format("without {} in {}", what, who))}, [&](Reading& r) {
      const int64_t first = r.problem.cut.first_row;
      r.lose_keys(keys, from_diagonal, Range{first + rows.begin, first + rows.end});
    });
  }
}

/// Where the padding takes all the weight, nothing tells how long it is, or that it is padding at all.
std::string padding_text(const Excerpt& focus, int64_t keys) {
  const Excerpt::Values& values = focus.given();
  const auto vanishes = [](double expected, double error) {
    return std::abs(expected + error) <= 1e-6 * std::abs(expected);
  };
  if (std::ranges::equal(values.expected, values.error, vanishes)) {
    return "no key has any weight: the scores overflow to -inf, or unmasked padding in the last key tile "
           "outweighs them";
  }
  return matches(fmt::format("with {} of zeros added: the padding of the last key tile is not masked",
                             counted(keys, "key")));
}

}  // namespace

void try_tile_edges(Refit& refit) {
  const Problem& p = refit.problem();
  const int64_t length = p.sequence(refit.focus().worst().sequence).kv_len;
  const bool hides_padding =
      p.causal && !p.diagonal && (p.align == Align::bottom_right || !p.alignment_matters());
  // With one length, two tiles that have the same edge give the same reading.
  const auto is_new = [&](int64_t tile, int64_t edge) {
    return p.ragged() || tile == 256 || edge % (2 * tile) != 0;
  };
  for (int64_t tile = 256; tile >= 16; tile /= 2) {
    const int64_t tail = length % tile;
    if (tail == 0) continue;
    if (length > tile && is_new(tile, length - tail)) {
      const std::string how = tail == 1 ? "key" : counted(tail, "key");
      refit.offer({Cause::dropped_tail,
                   matches(fmt::format("without the last {}: the partial key tile is dropped", how))},
                  [tile](Reading& r) {
                    r.late_change = [tile](Reading& part) {
                      const int64_t keys = part.problem.kv_len;
                      if (keys > tile) part.lose_keys({keys / tile * tile, keys});
                    };
                  });
    }
    if (!hides_padding && is_new(tile, length - tail + tile)) {
      refit.offer({Cause::padding_attended, padding_text(refit.focus(), tile - tail)},
                  [tile](Reading& r) { r.late_change = [tile](Reading& part) { pad_keys(part, tile); }; });
    }
  }
}

void try_lost_keys(Refit& refit) {
  const std::optional<Comparison>& out = refit.comparisons()[Role::out];
  const std::optional<Place> place =
      out ? place_of(refit.problem(), Role::out, out->typical.index) : std::nullopt;
  if (!place) return;
  const RowTerms terms(refit.given(), *place);
  if (terms.keys().size() == 0) return;
  const Sequence sequence = refit.problem().sequence(place->sequence);
  const int64_t diagonal =
      place->row + lower(refit.problem()).band.of(sequence.q_len, sequence.kv_len).diagonal;
  const double given = terms.squares_without({});

  std::vector<std::pair<double, Range>> proposals;
  for (int64_t tile = 1; tile < std::max<int64_t>(sequence.kv_len, 2); tile *= tile == 1 ? 8 : 2) {
    std::pair<double, Range> best{given / 2, {}};
    for (int64_t key = terms.keys().begin / tile * tile; key < terms.keys().end; key += tile) {
      const Range keys = Range{key, key + tile}.within(sequence.kv_len);
      if (const double squares = terms.squares_without(keys); squares < best.first) best = {squares, keys};
    }
    if (best.second.size() > 0) proposals.push_back(best);
  }
  // Where one key outweighs all others, the sums cannot show what is left without it.
  if (proposals.empty() && refit.beyond_worst() && refit.focus().role() == Role::out) {
    proposals.push_back({given, {terms.heaviest(), terms.heaviest() + 1}});
  }
  double least = given;
  for (const auto& proposal : proposals) least = std::min(least, proposal.first);
  for (const auto& [squares, keys] : proposals) {
    // A row without any key is just zero.
    if (squares > 4 * least || keys.size() == sequence.kv_len) continue;
    try_losing(refit, keys.size() == 1 ? Cause::lost_key : Cause::skipped_tile, keys, false);
    if (keys.size() == 1 && keys.begin == diagonal) try_losing(refit, Cause::lost_diagonal, {0, 1}, true);
  }
}

}  // namespace attn::diagnosis
