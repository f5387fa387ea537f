#pragma once

#include <algorithm>
#include <stdexcept>

#include "core/error.hpp"
#include "device/device.hpp"
#include "device/measure_rules.hpp"
#include "device/write_rules.hpp"

namespace attn::rules {

/// Device's whole-tensor operations, in terms of two templates that `Backend` supplies:
///   Rule::State run(const Walk&, const Rule&)     for a walk of at least one packet
///   the states of run_each(errands)               for several small ones, at the cost of one
/// Maps of rows are made in a second pass, so that a clean tensor costs one pass and no memory.
template <class Backend>
class TensorOperations : public Device {
  friend Backend;
  TensorOperations() = default;

 public:
  void copy(const TensorView& to, const TensorView& from) final {
    if (to.dtype != from.dtype) return convert(to, from, false, 1);
    Walk walk = Walk::along(to.without_broadcast());
    const TensorView target = walk.add(to.without_broadcast());
    const TensorView source = walk.add(cut_like(to, from));
    by_width(to.dtype, [&]<class Word>(Word) { apply(walk, CopyRule<Word>{target, source}); });
  }

  void copy_scaled(const TensorView& to, const TensorView& from, float factor) final {
    convert(to, from, true, factor);
  }

  void generate(const TensorView& to, const Distribution& distribution) final {
    Walk walk(to.without_broadcast().size);
    const GenerateRule rule{walk.add(to.without_broadcast()), distribution};
    apply(walk, rule);
  }

  void fill_elements(const TensorView& to, uint8_t value) final {
    Walk walk = Walk::along(to.without_broadcast());
    const TensorView target = walk.add(to.without_broadcast());
    by_width(to.dtype, [&]<class Word>(Word) { apply(walk, FillRule<Word>{target, value}); });
  }

  std::vector<ChangedBytes> find_changed_in(std::span<const FilledBytes> ranges) final {
    // Whole packets go apart from the ragged ends, and in pieces that a walk can number.
    constexpr int64_t kPiece = int64_t{1} << 32;
    constexpr int64_t kWorthSplitting = 1 << 19;
    std::vector<Errand<SearchRule<uint8_t>>> errands;
    std::vector<std::pair<size_t, int64_t>> origins;
    for (size_t i = 0; i < ranges.size(); ++i) {
      const auto [bytes, value] = ranges[i];
      for (int64_t done = 0; done < std::ssize(bytes);) {
        auto* start = const_cast<std::byte*>(bytes.data()) + done;
        int64_t length = std::min(kPiece, std::ssize(bytes) - done);
        const auto ragged = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(start) % kLanes);
        if (length > kWorthSplitting) length = ragged != 0 ? ragged : length / kLanes * kLanes;
        Walk walk({1, 1, 1, length});
        const TensorView view = walk.add(TensorView::dense(start, DType::boolean, {1, 1, 1, length}));
        errands.push_back({walk, {view, {.wanted = {0xff, value}, .inverted = true}, nullptr}});
        origins.emplace_back(i, done);
        done += length;
      }
    }
    const std::vector<SearchState> found = apply_each(errands);
    std::vector<ChangedBytes> changed(ranges.size());
    for (size_t i = 0; i < found.size(); ++i) {
      const auto [range, done] = origins[i];
      const Sightings& hits = found[i].hits;
      if (hits.count < 0 || hits.count > errands[i].walk.columns)
        throw Inconclusive("the device gives impossible results, so it may have failed");
      if (hits.count == 0) continue;
      ChangedBytes& total = changed[range];
      total = {total.count + hits.count, total.count == 0 ? done + hits.first : total.first,
               done + found[i].last};
    }
    return changed;
  }

  Hits find_filled(const TensorView& tensor, uint8_t value) final {
    const Query query{.wanted = {~0ULL, value * 0x0101010101010101ULL}};
    return locate(tensor, query, search(tensor, query, nullptr).hits);
  }

  NonFinite scan(const TensorView& tensor, Tolerate tolerate) final {
    if (tensor.dtype == DType::boolean || tensor.dtype == DType::i32) return {};
    const Query query = non_finite_query(tensor.dtype, tolerate);
    const SearchState found = search(tensor, query, nullptr);
    return {found.hits.count - found.special, found.special, locate(tensor, query, found.hits)};
  }

  std::vector<uint64_t> hashes(std::span<const TensorView> tensors) final {
    std::vector<uint64_t> sums(tensors.size());
    const auto hash_those_of = [&]<class Word>(Word) {
      std::vector<Errand<HashRule<Word>>> errands;
      std::vector<size_t> places;
      for (size_t i = 0; i < tensors.size(); ++i) {
        if (!tensors[i] || tensors[i].count() == 0 || size_of(tensors[i].dtype) != sizeof(Word)) continue;
        Walk walk = Walk::along(tensors[i]);
        const TensorView view = walk.add(tensors[i]);
        errands.push_back({walk, {view}});
        places.push_back(i);
      }
      const std::vector<HashState> states = apply_each(errands);
      for (size_t i = 0; i < places.size(); ++i) sums[places[i]] = states[i].sum;
    };
    for (const DType dtype : {DType::boolean, DType::f16, DType::f32, DType::f64})
      by_width(dtype, hash_those_of);
    return sums;
  }

  double largest(const TensorView& tensor) final {
    Walk walk = Walk::along(tensor);
    const LargestRule rule{walk.add(tensor)};
    return apply(walk, rule).value;
  }

  Comparison compare(const TensorView& actual, const Expected& expected, double range) final {
    if (expected.value.dtype != DType::f64 || expected.typical.dtype != DType::f32 ||
        expected.worst.dtype != DType::f32) {
      throw std::invalid_argument("compare: the reference must be fp64, and its allowances fp32");
    }
    Walk walk(actual.size);
    CompareRule rule{walk.add(actual),
                     walk.add(expected.value),
                     walk.add(expected.typical),
                     walk.add(expected.worst),
                     range,
                     nullptr};
    const CompareState state = apply(walk, rule);
    Comparison result{
        .checked = state.checked,
        .unchecked = state.unchecked,
        .typical = excess(state.typical, state.beyond_typical, actual, expected.value),
        .worst = excess(state.worst, state.beyond_worst, actual, expected.value),
        .non_finite = state.non_finite.count,
        .first_non_finite = position(state.non_finite.first, actual),
        .lost_nans = state.lost_nans.count,
        .first_lost_nan = position(state.lost_nans.first, actual),
        .expected_squares = state.expected_squares,
        .allowance_squares = state.allowance_squares,
        .error_squares = state.error_squares,
        .error_dot_expected = state.error_dot_expected,
        .ratio_squares = state.ratio_squares,
    };
    if (state.beyond_typical != 0 || state.beyond_worst != 0 || state.non_finite.count != 0) {
      result.row_ratios = collect<float>(rows_of(actual), [&](float* ratios) {
        rule.row_ratios = ratios;
        apply(walk, rule);
      });
    }
    return result;
  }

  Difference difference(const TensorView& a, const TensorView& b) final {
    if (a.dtype != b.dtype) throw std::invalid_argument("difference: the tensors must have one dtype");
    Walk walk = Walk::along(a);
    const TensorView left = walk.add(a);
    const TensorView right = walk.add(b);
    const auto pass = [&](uint8_t* rows, uint8_t* columns) {
      return by_width(a.dtype, [&]<class Word>(Word) {
        return apply(walk, DifferenceRule<Word>{left, right, rows, columns});
      });
    };
    DifferenceState state = pass(nullptr, nullptr);
    if (state.hits.count == 0) return {};
    const int64_t rows = rows_of(a);
    auto flags =
        collect<uint8_t>(rows + a.size[kColumn], [&](uint8_t* all) { state = pass(all, all + rows); });
    std::vector<uint8_t> columns(flags.begin() + rows, flags.end());
    flags.resize(rows);
    return {{state.hits.count, position(state.hits.first, a), std::move(flags)},
            std::move(columns),
            state.largest.value,
            position(state.largest.flat, a)};
  }

 private:
  template <class Rule>
  typename Rule::State apply(const Walk& walk, const Rule& rule) {
    return walk.packets == 0 ? typename Rule::State{} : static_cast<Backend*>(this)->run(walk, rule);
  }

  template <class Rule>
  std::vector<typename Rule::State> apply_each(const std::vector<Errand<Rule>>& errands) {
    constexpr int64_t kSmall = 1 << 16;
    if (errands.size() > 1 &&
        std::ranges::all_of(errands, [](const auto& x) { return x.walk.packets <= kSmall; }))
      return static_cast<Backend*>(this)->run_each(errands);
    return run_in_turn(errands);
  }

 protected:
  template <class Rule>
  std::vector<typename Rule::State> run_in_turn(const std::vector<Errand<Rule>>& errands) {
    std::vector<typename Rule::State> states;
    states.reserve(errands.size());
    for (const auto& [walk, rule] : errands) states.push_back(apply(walk, rule));
    return states;
  }

 private:
  template <class Body>
  static auto by_width(DType dtype, const Body& body) {
    const int64_t width = size_of(dtype);
    if (width == 1) return body(uint8_t{});
    if (width == 2) return body(uint16_t{});
    return width == 4 ? body(uint32_t{}) : body(uint64_t{});
  }

  static int64_t rows_of(const TensorView& view) {
    return view.size[kBatch] * view.size[kHead] * view.size[kRow];
  }
  static Dims position(int64_t flat, const TensorView& view) {
    return flat == kNowhere ? Dims{} : unflatten(flat, view.size);
  }

  /// `from`, cut to position 0 along the axes on which `to` has room for one element only.
  static TensorView cut_like(const TensorView& to, TensorView from) {
    if (to.size == from.size) from.size = to.without_broadcast().size;
    return from;
  }

  static Query non_finite_query(DType dtype, Tolerate tolerate) {
    const uint64_t exponent = non_finite_bits(dtype);
    if (!has_infinity(dtype)) return {.wanted = {exponent, exponent}};
    const uint64_t sign = 1ULL << (8 * size_of(dtype) - 1);
    Query query{.wanted = {exponent, exponent}, .special = {~sign, exponent}};
    if (tolerate == Tolerate::infinity) query.excused = query.special;
    if (tolerate == Tolerate::minus_infinity) query.excused = {~0ULL, sign | exponent};
    return query;
  }

  void convert(const TensorView& to, const TensorView& from, bool scaled, float factor) {
    Walk walk = Walk::along(to.without_broadcast());
    const ConvertRule rule{walk.add(to.without_broadcast()), walk.add(cut_like(to, from)), scaled, factor};
    apply(walk, rule);
  }

  SearchState search(const TensorView& tensor, const Query& query, uint8_t* rows) {
    Walk walk = Walk::along(tensor);
    const TensorView view = walk.add(tensor);
    return by_width(tensor.dtype,
                    [&]<class Word>(Word) { return apply(walk, SearchRule<Word>{view, query, rows}); });
  }

  Hits locate(const TensorView& tensor, const Query& query, const Sightings& hits) {
    if (hits.count == 0) return {};
    return {hits.count, position(hits.first, tensor),
            collect<uint8_t>(rows_of(tensor), [&](uint8_t* rows) { search(tensor, query, rows); })};
  }

  /// What `pass` leaves in `count` items of device memory that start as 0.
  template <class Item, class Pass>
  std::vector<Item> collect(int64_t count, const Pass& pass) {
    const size_t bytes = count * sizeof(Item);
    const Buffer memory = allocate(bytes);
    fill({memory.get(), bytes}, 0);
    pass(reinterpret_cast<Item*>(memory.get()));
    std::vector<Item> items(count);
    download(items.data(), memory.get(), bytes);
    return items;
  }

  Excess excess(const Peak& peak, int64_t count, const TensorView& actual, const TensorView& expected) {
    if (peak.flat == kNowhere) return {};
    const Dims index = position(peak.flat, actual);
    if (count == 0) return {peak.value, index};
    return {peak.value, index, element(actual, index), element(expected, index), count};
  }

  double element(const TensorView& view, const Dims& index) {
    const int64_t width = size_of(view.dtype);
    alignas(8) std::byte bits[8]{};
    download(bits, static_cast<const std::byte*>(view.data) + view.offset(index) * width, width);
    return load(bits, view.dtype, 0);
  }
};

}  // namespace attn::rules
