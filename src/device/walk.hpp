#pragma once

// The order in which a device visits a tensor: in packets of eight columns, and through the rows as they lie
// in memory. The CPU and the GPU share it, and differ only in how they deal out the packets.

#include "core/tensor.hpp"

#ifdef __CUDA_ARCH__
#define ATTN_UNROLL _Pragma("unroll")
#define ATTN_NO_UNROLL _Pragma("unroll 1")
#elif defined(__CUDACC__)
#define ATTN_UNROLL
#define ATTN_NO_UNROLL
#else
#define ATTN_UNROLL _Pragma("GCC unroll 8")
#define ATTN_NO_UNROLL
#endif
#define ATTN_INLINE ATTN_HD inline __attribute__((always_inline))

namespace attn::rules {

inline constexpr int kLanes = 8;

/// A packet's position: three outer axes in the walk's order, then its number in the row. Each is below
/// 2^31, which keeps stepping cheap on a GPU; offsets have 64 bits.
using Place = std::array<uint32_t, 4>;

struct Walk {
  std::array<int, 3> order{kBatch, kHead, kRow};
  Place extent{};
  int64_t columns = 0;
  int64_t packets = 0;
  Dims row_stride{};  ///< Takes a place to its row's number in (batch, head, row) order.
  /// In every view, every packet is full, contiguous and aligned, so that it moves as vectors.
  bool whole = true;

  /// In (batch, head, row) order.
  explicit Walk(const Dims& size);
  /// In the order in which `view` lies in memory.
  static Walk along(const TensorView& view);
  /// Enrols a view of the walk's size, and returns it with its axes in the walk's order.
  TensorView add(const TensorView& view);

  ATTN_HD Place place_of(int64_t packet) const {
    const Dims digits = unflatten(packet, {extent[0], extent[1], extent[2], extent[3]});
    return {static_cast<uint32_t>(digits[0]), static_cast<uint32_t>(digits[1]),
            static_cast<uint32_t>(digits[2]), static_cast<uint32_t>(digits[3])};
  }
  /// Long addition, which spares three divisions per packet.
  ATTN_INLINE void advance(Place& place, const Place& step) const {
    uint32_t carry = 0;
    ATTN_UNROLL
    for (int axis = 3; axis > 0; --axis) {
      place[axis] += step[axis] + carry;
      carry = place[axis] >= extent[axis] ? 1 : 0;
      if (carry != 0) place[axis] -= extent[axis];
    }
    place[0] += step[0] + carry;
  }
  ATTN_INLINE static int64_t column(const Place& place) { return int64_t{place[3]} * kLanes; }
  ATTN_INLINE int64_t row(const Place& place) const {
    return place[0] * row_stride[0] + place[1] * row_stride[1] + place[2] * row_stride[2];
  }
  /// The row-major number of the packet's first element.
  ATTN_INLINE int64_t flat(const Place& place) const { return row(place) * columns + column(place); }

 private:
  Walk(const Dims& size, const std::array<int, 3>& outer_order);
};

/// One packet of a walk. `whole` is a constant wherever this is inlined.
struct Spot {
  const Walk& walk;
  Place place;
  bool whole;

  ATTN_INLINE int lanes() const {
    const int64_t left = walk.columns - Walk::column(place);
    return whole || left >= kLanes ? kLanes : static_cast<int>(left);
  }
  template <class Word>
  ATTN_INLINE Word* address(const TensorView& view) const {
    return static_cast<Word*>(view.data) + place[0] * view.stride[0] + place[1] * view.stride[1] +
           place[2] * view.stride[2] + Walk::column(place) * (whole ? 1 : view.stride[3]);
  }
};

/// Runs an operation on packets first, first + step and so on, below `end`. An operation has
///   State             what it accumulates, with merge(); NoState if it only writes
///   fetch(spot)       the loads for one packet
///   visit(state, spot, fetched)
/// kDepth packets are fetched before any is visited, to keep that many loads in flight.
template <bool kWhole, int kDepth, class Operation>
ATTN_INLINE void traverse(const Walk& walk, const Operation& operation, typename Operation::State& state,
                          int64_t first, int64_t end, int64_t step, const Place& step_place) {
  if (first >= end) return;
  Place next = walk.place_of(first);
  if constexpr (kDepth > 1) {
    for (; first + (kDepth - 1) * step < end; first += kDepth * step) {
      Place places[kDepth];
      decltype(operation.fetch({walk, next, kWhole})) fetched[kDepth];
      ATTN_UNROLL
      for (int i = 0; i < kDepth; ++i) {
        places[i] = next;
        fetched[i] = operation.fetch({walk, next, kWhole});
        walk.advance(next, step_place);
      }
      ATTN_UNROLL
      for (int i = 0; i < kDepth; ++i) operation.visit(state, {walk, places[i], kWhole}, fetched[i]);
    }
  }
  ATTN_NO_UNROLL
  for (; first < end; first += step) {
    const Spot spot{walk, next, kWhole};
    operation.visit(state, spot, operation.fetch(spot));
    walk.advance(next, step_place);
  }
}

template <class Rule>
struct Errand {
  Walk walk;
  Rule rule;
};

struct NoState {
  ATTN_HD void merge(const NoState& /*other*/) {}
};

}  // namespace attn::rules
