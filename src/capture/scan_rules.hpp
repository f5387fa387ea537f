#pragma once

// One read of a tensor that finds its NaN and Inf, its largest value and a hash. The CPU and the GPU share
// it.

#include <cfloat>

#include "capture/call.hpp"
#include "core/distribution.hpp"
#include "device/packet.hpp"

namespace attn::capture {

/// What a scan found in one tensor. All zeros is the state before any element.
struct Sight {
  unsigned long long hash;  ///< Of bits and addresses, so it only compares the same memory at two times.
  unsigned long long nans;
  unsigned long long infinities;
  unsigned long long inverted_first;  ///< The complement of the first one's row-major number.
  unsigned peak_bits;                 ///< Of the largest finite magnitude as a float, which sort as it does.

  ATTN_HD bool is_bad() const { return inverted_first != 0; }
  ATTN_HD int64_t first() const { return is_bad() ? static_cast<int64_t>(~inverted_first) : 0; }
  ATTN_HD float peak() const { return bits_as<float>(peak_bits); }
  /// `flat` is its row-major number.
  ATTN_HD void add(double value, int64_t flat) {
    if (fabs(value) <= DBL_MAX) {
      peak_bits = std::max(peak_bits, bits_as<unsigned>(static_cast<float>(fmin(fabs(value), FLT_MAX))));
      return;
    }
    ++(value == value ? infinities : nans);
    inverted_first = std::max(inverted_first, ~static_cast<unsigned long long>(flat));
  }
  ATTN_HD void merge(const Sight& other) {
    hash += other.hash;
    nans += other.nans;
    infinities += other.infinities;
    if (other.inverted_first > inverted_first) inverted_first = other.inverted_first;
    if (other.peak_bits > peak_bits) peak_bits = other.peak_bits;
  }
};

/// The rows that belong to a sequence. The tables are read only when a value is not finite.
struct LiveRows {
  const int32_t* offsets = nullptr;
  const int32_t* used = nullptr;
  int64_t sequences = 0;

  ATTN_HD bool hold(const Dims& index) const {
    const int64_t row = index[kRow];
    if (offsets == nullptr) return used == nullptr || row < used[index[kBatch]];
    if (row < offsets[0] || row >= offsets[sequences]) return false;
    if (used == nullptr) return true;
    int64_t low = 0;
    for (int64_t high = sequences; high - low > 1;)
      (offsets[(low + high) / 2] <= row ? low : high) = (low + high) / 2;
    return row - offsets[low] < used[low];
  }
};

/// The rows of the role's tensor that `tensors` gives to some sequence.
LiveRows live_rows(const Tensors& tensors, Role role);

struct Target {
  Role role = Role::q;
  rules::Walk walk{Dims{}};
  TensorView view;  ///< With its axes in the walk's order.
  LiveRows live;
  Tolerate tolerate = Tolerate::nothing;
  bool hashes = true;
  bool looks = true;  ///< For NaN and Inf.

  ATTN_HD bool is_plain() const {
    return walk.whole && (view.dtype == DType::f16 || view.dtype == DType::bf16 || view.dtype == DType::f32);
  }
};

/// Any packet, element by element. It is not inlined, to keep the registers of the common path few.
ATTN_HD inline __attribute__((noinline)) Sight inspect_packet(const Target& target, rules::Place place) {
  const rules::Spot spot{target.walk, place, false};
  const TensorView& view = target.view;
  Dims index{};
  int64_t offset = rules::Walk::column(place) * view.stride[kColumn];
  for (int axis = 0; axis < 3; ++axis) {
    index[target.walk.order[axis]] = place[axis];
    offset += place[axis] * view.stride[axis];
  }
  Sight sight{};
  for (int lane = 0; lane < spot.lanes(); ++lane, offset += view.stride[kColumn]) {
    const double value = load(view.data, view.dtype, offset);
    sight.hash += mix(bits_as<uint64_t>(value), offset);
    const bool tolerated = target.tolerate == Tolerate::infinity
                               ? value == value
                               : target.tolerate == Tolerate::minus_infinity && value < 0;
    if (fabs(value) <= DBL_MAX || (target.looks && !tolerated && target.live.hold(index)))
      sight.add(value, target.walk.flat(place) + lane);
  }
  return sight;
}

struct AnyPackets {
  using State = Sight;
  const Target& target;

  ATTN_INLINE static int fetch(const rules::Spot& /*spot*/) { return 0; }
  ATTN_INLINE void visit(Sight& sight, const rules::Spot& spot, int /*fetched*/) const {
    sight.merge(inspect_packet(target, spot.place));
  }
};

/// Whole packets of fp16, bf16 or fp32, as 32-bit words. It only tells whether a closer look is needed.
template <class Word, bool kIsBias>
struct PlainPackets {
  struct State {
    unsigned long long hash = 0;
    /// Magnitudes sort as their bits do, with Inf and NaN on top. Two of them, for 16 bits.
    uint32_t peak = 0;
  };
  struct Fetched {
    rules::Packet<Word> packet;
    uint32_t address;
  };
  const TensorView& view;

  ATTN_INLINE static uint32_t larger(uint32_t peak, uint32_t word) {
    if constexpr (sizeof(Word) == 4) return std::max(peak, word & 0x7fffffffU);
#ifdef __CUDA_ARCH__
    return __vmaxu2(peak, word & 0x7fff7fffU);
#else
    return std::max(peak & 0xffffU, word & 0x7fffU) | std::max(peak & 0xffff0000U, word & 0x7fff0000U);
#endif
  }
  /// Half of a mask is -inf, which must not ask for a closer look.
  ATTN_INLINE uint32_t excused(uint32_t word) const {
    if constexpr (!kIsBias) return word;
    if constexpr (sizeof(Word) == 4) return word == 0xff800000U ? 0 : word;
    const uint32_t masked = view.dtype == DType::f16 ? 0xfc00U : 0xff80U;
    return ((word & 0xffffU) == masked ? 0 : word & 0xffffU) |
           (word >> 16 == masked ? 0 : word & 0xffff0000U);
  }
  ATTN_INLINE Fetched fetch(const rules::Spot& spot) const {
    const auto address = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(spot.address<Word>(view)));
    return {rules::Packet<Word>::read(view, spot), address};
  }
  /// The hash sums products of words plus keys, as NH does: a changed word is missed with a chance of 2^-32.
  ATTN_INLINE void visit(State& state, const rules::Spot& /*spot*/, const Fetched& fetched) const {
    uint32_t key = fetched.address * 0x9e3779b1U;
    ATTN_UNROLL
    for (const uint64_t chunk : fetched.packet.chunks) {
      const auto low = static_cast<uint32_t>(chunk);
      const auto high = static_cast<uint32_t>(chunk >> 32);
      state.hash += uint64_t{low + key} * (high + (key ^ 0x85ebca6bU));
      state.peak = larger(larger(state.peak, excused(low)), excused(high));
      key += 0x27d4eb2fU;
    }
  }
  ATTN_INLINE float peak_of(const State& state) const {
    if constexpr (sizeof(Word) == 4) return bits_as<float>(state.peak);
    const auto bits = static_cast<uint16_t>(std::max(state.peak & 0xffffU, state.peak >> 16));
    return view.dtype == DType::f16 ? f16_to_float(bits) : bf16_to_float(bits);
  }
};

/// Packets first, first + step and so on, below `end`.
struct Share {
  int64_t first, end, step;
  rules::Place step_place;
};

template <class Word, bool kIsBias>
ATTN_INLINE Sight glance(const Target& target, const Share& share) {
  const PlainPackets<Word, kIsBias> rule{target.view};
  typename PlainPackets<Word, kIsBias>::State state;
  rules::traverse<true, 8 / sizeof(Word)>(target.walk, rule, state, share.first, share.end, share.step,
                                          share.step_place);
  return {state.hash, 0, 0, 0, bits_as<unsigned>(rule.peak_of(state))};
}

/// A share in which the glance meets NaN or Inf is read again, element by element.
ATTN_INLINE Sight scan_share(const Target& target, const Share& share) {
  Sight quick{};
  if (target.is_plain()) {
    const bool wide = target.view.dtype == DType::f32;
    if (target.role == Role::bias) {
      quick = wide ? glance<uint32_t, true>(target, share) : glance<uint16_t, true>(target, share);
    } else {
      quick = wide ? glance<uint32_t, false>(target, share) : glance<uint16_t, false>(target, share);
    }
    if (!target.hashes) quick.hash = 0;
    if (!target.looks) quick.peak_bits = 0;
    if (quick.peak() <= FLT_MAX) return quick;
  }
  Sight sight{};
  rules::traverse<false, 1>(target.walk, AnyPackets{target}, sight, share.first, share.end, share.step,
                            share.step_place);
  if (target.is_plain() || !target.hashes) sight.hash = quick.hash;
  return sight;
}

}  // namespace attn::capture
