#pragma once

// dk and dv weigh by the same probabilities. Where blocks can form clusters, the block that sums dv sends
// them to the one that sums dk, which is spared the product of Q and K.

#include "reference/cuda/tiles.cuh"

namespace attn::reference::cuda {

enum class LinkEnd { none, sender, receiver };

/// A warp talks only to the same warp of the other block, and may be kSlots tiles ahead of it.
inline constexpr int kSlots = 2;
using Letters = double2[kSlots][kWarps][4][32];
/// In the receiver: the letter has come. In the sender: it has been read.
using LinkBarriers = uint64_t[kSlots][kWarps];

template <LinkEnd kEnd>
class Link {
 public:
  template <class Memory>
  __device__ explicit Link(Memory& /*unused*/) {}
};

#if __CUDA_ARCH__ >= 900
inline constexpr bool kHasClusters = true;

class LinkBase {
 public:
  /// The letters and barriers lie at the same places in the two blocks.
  template <class Memory>
  __device__ explicit LinkBase(Memory& shared) : letters_(shared.letters()), barriers_(shared.link_barriers) {
    if (threadIdx.x < kSlots * kWarps) {
      const uint32_t barrier = shared_address(&barriers_[threadIdx.x / kWarps][threadIdx.x % kWarps]);
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier) : "memory");
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
  }

  /// Waits for all threads of both blocks. They must meet before the first letter and after the last.
  __device__ static void meet() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  }

  __device__ static void set_in_other_block(bool& flag) {
    asm volatile("st.shared::cluster.u8 [%0], 1;" ::"r"(in_other_block(&flag)) : "memory");
  }

 protected:
  __device__ static uint32_t in_other_block(const void* pointer) {
    uint32_t address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(shared_address(pointer)), "r"(blockIdx.y ^ 1));
    return address;
  }
  __device__ uint64_t* barrier() const { return &barriers_[tile_ % kSlots][Seat{}.warp]; }
  __device__ double2* letter(int i) const { return &letters_[tile_ % kSlots][Seat{}.warp][i][Seat{}.lane]; }
  __device__ uint32_t lap() const { return tile_ / kSlots; }

  /// The lap before the first counts as over.
  __device__ void wait_for_lap(uint32_t lap) const {
    asm volatile(
        "{ .reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;"
        " @!over bra again; }" ::"r"(shared_address(barrier())),
        "r"(lap & 1)
        : "memory");
  }

  Letters& letters_;
  LinkBarriers& barriers_;
  uint32_t tile_ = 0;
};

template <>
class Link<LinkEnd::sender> : public LinkBase {
 public:
  using LinkBase::LinkBase;

  __device__ void send(const PerPair<double>& p) {
    wait_for_lap(lap() - 1);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f64 [%0], {%1, %2}, [%3];" ::"r"(
              in_other_block(letter(i))),
          "d"(p[i / 2][i % 2 * 2]), "d"(p[i / 2][i % 2 * 2 + 1]), "r"(in_other_block(barrier()))
          : "memory");
    }
    ++tile_;
  }
};

template <>
class Link<LinkEnd::receiver> : public LinkBase {
 public:
  using LinkBase::LinkBase;

  __device__ void receive(PerPair<double>& p) const {
    if (Seat{}.lane == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier())),
                   "n"(sizeof letters_[0][0])
                   : "memory");
    }
    wait_for_lap(lap());
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const double2 both = *letter(i);
      p[i / 2][i % 2 * 2] = both.x;
      p[i / 2][i % 2 * 2 + 1] = both.y;
    }
  }

  /// Frees the slot. Pass a barrier after receive().
  __device__ void release() {
    if (Seat{}.lane == 0)
      asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_other_block(barrier()))
                   : "memory");
    ++tile_;
  }
};
#else
inline constexpr bool kHasClusters = false;
#endif

}  // namespace attn::reference::cuda
