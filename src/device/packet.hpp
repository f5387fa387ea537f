#pragma once

// Loads and stores of a packet's eight elements. They touch nothing else: what lies beside may be unmapped.

#include "device/walk.hpp"

namespace attn::rules {

/// The bits of eight elements. `Word` is the unsigned integer of their width.
template <class Word>
struct alignas(sizeof(Word) == 1 ? 8 : 16) Packet {
  static constexpr int kChunks = sizeof(Word);
  static constexpr int kPerChunk = 8 / sizeof(Word);
  uint64_t chunks[kChunks];

  ATTN_INLINE Word lane(int i) const { return static_cast<Word>(chunks[i / kPerChunk] >> shift(i)); }
  /// The lane must be 0.
  ATTN_INLINE void put(int i, Word word) { chunks[i / kPerChunk] |= uint64_t{word} << shift(i); }

  /// Lanes past the end of the row are 0.
  ATTN_INLINE static Packet read(const TensorView& view, const Spot& spot) {
    const Word* from = spot.address<Word>(view);
    Packet packet{};
    if (spot.whole) {
#ifdef __CUDA_ARCH__
      packet = *reinterpret_cast<const Packet*>(from);
#else
      memcpy(&packet, from, sizeof packet);
#endif
      return packet;
    }
    ATTN_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i < spot.lanes()) packet.put(i, from[i * view.stride[kColumn]]);
    }
    return packet;
  }

  ATTN_INLINE void write(const TensorView& view, const Spot& spot) const {
    Word* to = spot.address<Word>(view);
    if (spot.whole) {
#ifdef __CUDA_ARCH__
      *reinterpret_cast<Packet*>(to) = *this;
#else
      memcpy(to, this, sizeof *this);
#endif
      return;
    }
    ATTN_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i < spot.lanes()) to[i * view.stride[kColumn]] = lane(i);
    }
  }

 private:
  ATTN_INLINE static int shift(int i) { return i % kPerChunk * 8 * static_cast<int>(sizeof(Word)); }
};

/// The values of eight elements of any dtype.
struct Values {
  double lanes[kLanes];

  ATTN_INLINE static Values read(const TensorView& view, const Spot& spot) {
    switch (view.dtype) {
#define ATTN_DECODE(name, Element, Word) \
  case DType::name:                      \
    return decode<DType::name, Element, Word>(view, spot);
      ATTN_EACH_DTYPE(ATTN_DECODE)
#undef ATTN_DECODE
    }
    return {};
  }

  ATTN_INLINE void write(const TensorView& view, const Spot& spot) const {
    switch (view.dtype) {
#define ATTN_ENCODE(name, Element, Word) \
  case DType::name:                      \
    return encode<DType::name, Element, Word>(view, spot);
      ATTN_EACH_DTYPE(ATTN_ENCODE)
#undef ATTN_ENCODE
    }
  }

 private:
  template <DType kDType, class Element, class Word>
  ATTN_INLINE static Values decode(const TensorView& view, const Spot& spot) {
    const auto packet = Packet<Word>::read(view, spot);
    Values values;
    ATTN_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      const auto element = bits_as<Element>(packet.lane(i));
      values.lanes[i] = load(&element, kDType, 0);
    }
    return values;
  }

  template <DType kDType, class Element, class Word>
  ATTN_INLINE void encode(const TensorView& view, const Spot& spot) const {
    Packet<Word> packet{};
    ATTN_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      Element element;
      store(&element, kDType, 0, lanes[i]);
      packet.put(i, bits_as<Word>(element));
    }
    packet.write(view, spot);
  }
};

}  // namespace attn::rules
