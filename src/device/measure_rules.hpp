#pragma once

// What the operations that measure a tensor do with each element, on any device. `traverse` gives the
// protocol. Positions are row-major numbers, so that "first" does not depend on the order of the walk.

#include <atomic>
#include <limits>

#include "core/distribution.hpp"
#include "core/thresholds.hpp"
#include "device/packet.hpp"

namespace attn::rules {

inline constexpr int64_t kNowhere = std::numeric_limits<int64_t>::max();
inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

ATTN_INLINE bool is_finite(double value) { return fabs(value) < kInfinity; }

/// Several threads may mark one flag.
ATTN_INLINE void mark(uint8_t& flag) {
#ifdef __CUDA_ARCH__
  if (flag == 0) flag = 1;  // Reading first keeps them from queueing at one cache line.
#else
  std::atomic_ref(flag).store(1, std::memory_order_relaxed);
#endif
}

/// For values that are not negative, whose bits sort as they do.
ATTN_INLINE void raise_to(float& largest, float value) {
#ifdef __CUDA_ARCH__
  atomicMax(reinterpret_cast<int*>(&largest), __float_as_int(value));
#else
  const std::atomic_ref shared(largest);
  for (float seen = shared.load(); seen < value && !shared.compare_exchange_weak(seen, value);) {
  }
#endif
}

struct Sightings {
  int64_t count = 0;
  int64_t first = kNowhere;

  ATTN_INLINE void merge(const Sightings& other) {
    count += other.count;
    if (other.first < first) first = other.first;
  }
};

/// The largest value, at the first place that has it.
struct Peak {
  double value = 0;
  int64_t flat = kNowhere;

  ATTN_INLINE void merge(const Peak& other) {
    if (other.value > value || (other.value == value && other.flat < flat)) *this = other;
  }
};

/// Some bit patterns: those that equal `bits` under `mask`.
struct Pattern {
  uint64_t mask = 0;
  uint64_t bits = 1;  ///< With no mask, this matches nothing.

  template <class Word>
  ATTN_INLINE bool matches(Word word) const {
    return (word & static_cast<Word>(mask)) == static_cast<Word>(bits);
  }
};

struct Query {
  Pattern wanted;
  Pattern excused;
  Pattern special;        ///< Hits that are also counted apart.
  bool inverted = false;  ///< Wants what does not match; for elements of one byte.
};

struct SearchState {
  Sightings hits;
  int64_t last = 0;
  int64_t special = 0;

  ATTN_INLINE void merge(const SearchState& other) {
    hits.merge(other.hits);
    if (other.last > last) last = other.last;
    special += other.special;
  }
};

template <class Word>
struct SearchRule {
  using State = SearchState;
  static constexpr int kDepth = sizeof(Word) <= 2 ? 4 : 2;
  TensorView tensor;
  Query query;
  uint8_t* rows;  ///< May be null.

  ATTN_INLINE bool is_wanted(Word word) const {
    return query.wanted.matches(word) != (sizeof(Word) == 1 && query.inverted);
  }
  ATTN_INLINE Packet<Word> fetch(const Spot& spot) const { return Packet<Word>::read(tensor, spot); }
  ATTN_INLINE void visit(State& state, const Spot& spot, const Packet<Word>& packet) const {
    bool any = false;
    ATTN_UNROLL
    for (int i = 0; i < kLanes; ++i) any |= is_wanted(packet.lane(i));
    if (!any) return;
    // Reading the elements again, from the cache, keeps this rare path small.
    const Word* words = spot.address<Word>(tensor);
    const int64_t flat = spot.walk.flat(spot.place);
    const int64_t before = state.hits.count;
    ATTN_NO_UNROLL
    for (int i = 0; i < spot.lanes(); ++i) {
      const Word word = words[i * tensor.stride[kColumn]];
      if (!is_wanted(word) || query.excused.matches(word)) continue;
      state.merge({{1, flat + i}, flat + i, query.special.matches(word) ? 1 : 0});
    }
    if (rows != nullptr && state.hits.count != before) mark(rows[spot.walk.row(spot.place)]);
  }
};

struct HashState {
  uint64_t sum = 0;
  ATTN_INLINE void merge(const HashState& other) { sum += other.sum; }
};

/// A sum over the packets, so that their order does not matter.
template <class Word>
struct HashRule {
  using State = HashState;
  static constexpr int kDepth = sizeof(Word) <= 2 ? 4 : 1;
  TensorView tensor;

  ATTN_INLINE Packet<Word> fetch(const Spot& spot) const { return Packet<Word>::read(tensor, spot); }
  ATTN_INLINE void visit(State& state, const Spot& spot, const Packet<Word>& packet) const {
    uint64_t hash = mix(0, spot.walk.flat(spot.place));
    ATTN_UNROLL
    for (const uint64_t chunk : packet.chunks) hash = mix(hash ^ chunk);
    state.sum += hash;
  }
};

struct LargestRule {
  using State = Peak;
  static constexpr int kDepth = 1;
  TensorView tensor;

  ATTN_INLINE Values fetch(const Spot& spot) const { return Values::read(tensor, spot); }
  ATTN_INLINE static void visit(State& state, const Spot& spot, const Values& values) {
    ATTN_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i < spot.lanes()) state.merge({fabs(values.lanes[i])});
    }
  }
};

struct DifferenceState {
  Sightings hits;
  Peak largest;

  ATTN_INLINE void merge(const DifferenceState& other) {
    hits.merge(other.hits);
    largest.merge(other.largest);
  }
};

template <class Word>
struct DifferenceRule {
  using State = DifferenceState;
  static constexpr int kDepth = sizeof(Word) <= 2 ? 2 : 1;
  TensorView a;
  TensorView b;
  uint8_t* rows;  ///< Null to stop at "they differ", with a count that is only known not to be 0.
  uint8_t* columns;

  struct Pair {
    Packet<Word> a;
    Packet<Word> b;
  };
  ATTN_INLINE Pair fetch(const Spot& spot) const {
    return {Packet<Word>::read(a, spot), Packet<Word>::read(b, spot)};
  }
  ATTN_INLINE void visit(State& state, const Spot& spot, const Pair& pair) const {
    uint64_t changed = 0;
    ATTN_UNROLL
    for (int i = 0; i < Packet<Word>::kChunks; ++i) changed |= pair.a.chunks[i] ^ pair.b.chunks[i];
    if (changed == 0) return;
    if (rows == nullptr) {
      state.hits.count = 1;
      return;
    }
    mark(rows[spot.walk.row(spot.place)]);
    ATTN_NO_UNROLL
    for (int i = 0; i < spot.lanes(); ++i) {
      const Word* left = spot.address<Word>(a) + i * a.stride[kColumn];
      const Word* right = spot.address<Word>(b) + i * b.stride[kColumn];
      if (*left == *right) continue;
      const int64_t flat = spot.walk.flat(spot.place) + i;
      state.merge({{1, flat}, {distance(load(left, a.dtype, 0), load(right, a.dtype, 0)), flat}});
      mark(columns[Walk::column(spot.place) + i]);
    }
  }
  ATTN_INLINE static double distance(double x, double y) {
    if (is_finite(x) && is_finite(y)) return fabs(x - y);
    return std::isnan(x) && std::isnan(y) ? 0 : kInfinity;
  }
};

struct CompareState {
  int64_t checked = 0;
  int64_t unchecked = 0;
  Peak typical;
  Peak worst;
  int64_t beyond_typical = 0;
  int64_t beyond_worst = 0;
  Sightings non_finite;
  Sightings lost_nans;
  double expected_squares = 0;
  double allowance_squares = 0;
  double error_squares = 0;
  double error_dot_expected = 0;
  double ratio_squares = 0;

  ATTN_INLINE void merge(const CompareState& other) {
    checked += other.checked;
    unchecked += other.unchecked;
    typical.merge(other.typical);
    worst.merge(other.worst);
    beyond_typical += other.beyond_typical;
    beyond_worst += other.beyond_worst;
    non_finite.merge(other.non_finite);
    lost_nans.merge(other.lost_nans);
    expected_squares += other.expected_squares;
    allowance_squares += other.allowance_squares;
    error_squares += other.error_squares;
    error_dot_expected += other.error_dot_expected;
    ratio_squares += other.ratio_squares;
  }
};

struct CompareRule {
  using State = CompareState;
  static constexpr int kDepth = 1;
  TensorView actual;
  TensorView value;
  TensorView typical;
  TensorView worst;
  double range;
  float* row_ratios;  ///< May be null.

  struct Fetched {
    Packet<uint64_t> value;
    Packet<uint32_t> typical;
    Packet<uint32_t> worst;
    Values actual;  ///< Last, since decoding waits for its load.
  };
  ATTN_INLINE Fetched fetch(const Spot& spot) const {
    return {Packet<uint64_t>::read(value, spot), Packet<uint32_t>::read(typical, spot),
            Packet<uint32_t>::read(worst, spot), Values::read(actual, spot)};
  }
  ATTN_INLINE void visit(State& state, const Spot& spot, const Fetched& fetched) const {
    const int64_t flat = spot.walk.flat(spot.place);
    double largest = 0;
    ATTN_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i >= spot.lanes()) break;
      const double ratio =
          judge(state, flat + i, fetched.actual.lanes[i], bits_as<double>(fetched.value.lane(i)),
                bits_as<float>(fetched.typical.lane(i)), bits_as<float>(fetched.worst.lane(i)));
      if (ratio > largest) largest = ratio;
    }
    if (row_ratios != nullptr) raise_to(row_ratios[spot.walk.row(spot.place)], static_cast<float>(largest));
  }

 private:
  /// Returns the element's entry in the map of rows.
  ATTN_INLINE double judge(State& state, int64_t flat, double got, double wanted, double typical_allowance,
                           double worst_allowance) const {
    if (worst_allowance < 0) return 0;
    const double error = got - wanted;
    const double distance = fabs(error);
    if (!is_finite(distance + typical_allowance)) {
      return judge_non_finite(state, flat, got, wanted, typical_allowance, worst_allowance);
    }
    ++state.checked;
    state.expected_squares += wanted * wanted;
    state.allowance_squares += typical_allowance * typical_allowance;
    if (distance == 0) return 0;
    const double ratio = distance / typical_allowance;
    state.error_squares += error * error;
    state.error_dot_expected += error * wanted;
    state.ratio_squares += ratio * ratio;
    if (distance > typical_allowance) ++state.beyond_typical;
    if (distance > worst_allowance) ++state.beyond_worst;
    if (ratio >= state.typical.value) state.typical.merge({ratio, flat});
    // Divides only when the quotient may be a record.
    if (distance >= 0.999 * state.worst.value * worst_allowance || worst_allowance == 0) {
      state.worst.merge({distance / worst_allowance, flat});
    }
    return ratio;
  }

  ATTN_INLINE double judge_non_finite(State& state, int64_t flat, double got, double wanted,
                                      double typical_allowance, double worst_allowance) const {
    // An allowance of NaN beside a finite value says nothing either.
    const bool unchecked =
        typical_allowance == kInfinity || (std::isnan(typical_allowance) && is_finite(wanted));
    state.unchecked += unchecked ? 1 : 0;
    state.checked += unchecked ? 0 : 1;
    if (std::isnan(wanted)) {
      if (is_finite(got)) state.lost_nans.merge({1, flat});
      return 0;
    }
    if (is_finite(got)) {
      if (unchecked || (wanted == -kInfinity && got <= threshold::kEmptyRowLse)) return 0;
      ++state.beyond_typical;
      ++state.beyond_worst;
      state.typical.merge({kInfinity, flat});
      state.worst.merge({kInfinity, flat});
      return kInfinity;
    }
    const double reach = fabs(wanted) + (is_finite(worst_allowance) ? worst_allowance : 0);
    const bool overflowed = (got > 0) == (wanted > 0) && reach > range;
    if (!std::isnan(got) && (overflowed || wanted == -kInfinity)) return 0;
    state.non_finite.merge({1, flat});
    return kInfinity;
  }
};

}  // namespace attn::rules
