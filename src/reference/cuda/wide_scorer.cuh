#pragma once

// The walk of the out pass for rows of more than kChunk columns, as latent attention has them. A block keeps
// few queries and all their columns, so that each score is found once. Each element of K and V serves one
// lane alone, and goes straight from global memory to its registers.

#include "reference/cuda/walker.cuh"

namespace attn::reference::cuda {

using WideSeat = Seating<16, 128>;

struct WideMemory : SweepMemory<WideSeat, false> {
  alignas(16) uint32_t q[kOwners][kWidestKey + 4];  ///< As in an ExactTile.
};

/// It works in rounds of 16 keys by 64 columns for each warp, and fetches a round's packets during the one
/// before. Which of the summed indices a lane stands for is free, so its packet's c-th element goes to the
/// c-th product.
template <bool kSumming>
class WideScorer : public Walker<WideSeat, false> {
 public:
  using Memory = WideMemory;
  static constexpr int kOperand = kPartner;

  /// So many blocks share a tile of owners. Each takes some of them.
  ATTN_HD static int layers_for(int /*columns*/) { return kTile / Seat::kOwners; }

  __device__ WideScorer(const Call& call, const Plan& plan, Memory& shared, int split, int splits, int layer)
      : Walker(call, plan, shared, split, splits, layer * Seat::kOwners), s_(shared) {
    load_first_facts(first_ + Seat::kStreamed);
    fetch_keys(streamed(), 0);
    load_queries();
  }

  __device__ int first_column() const { return 0; }
  __device__ int owner_of(int i) const { return seat_.owner(i % 4 / 2); }
  __device__ int column_of(int i) const {
    return own_column() + (2 * seat_.member + i % 2) * kPacket + i / 4;
  }

  /// Pass a barrier before the first call.
  __device__ void find(PerPair<Score>& scores, PerPair<double>& /*partner_dots*/) {
    PerPair<double> dots = {};
#pragma unroll 1
    for (int first = 0; first < call_.head_dim; first += kRound) {
      const Round keys = ahead_;
      if (first + kRound < call_.head_dim) {
        fetch_keys(streamed(), first + kRound);
      } else if (kSumming) {
        fetch_values(0);
      }
#pragma unroll
      for (int strip = 0; strip < 2; ++strip) add_dots(dots, keys.packets[strip], first + strip * kStrip);
    }
    to_plain_scores(scores, dots);
    wait_for_copies();
  }

  /// Goes on to the next tile. Pass a barrier after find().
  __device__ void advance() {
    fetch_keys(next(), 0);
    leave_tile();
  }
  /// The same, after adding the weights times this tile's values.
  __device__ void advance(Sums<WideScorer, 2>& sums) {
    const int rounds = own_column() < call_.v_dim ? min((end_ - first_ + 15) / 16, Seat::kHolders) : 0;
    if (rounds == 0) fetch_keys(next(), 0);
#pragma unroll 1
    for (int round = 0; round < rounds; ++round) {
      const Round values = ahead_;
      if (round + 1 < rounds) {
        fetch_values(round + 1);
      } else {
        fetch_keys(next(), 0);
      }
      add_values(sums, values, round);
    }
    leave_tile();
  }

 private:
  static constexpr int kRound = 2 * kStrip;
  static_assert(kWidestKey % kRound == 0 && kWidestValue == kRound * Seat::kHolders);
  struct Round {
    uint4 packets[2][2];  ///< [strip][n] of K, or [n][j] of V.
  };

  __device__ int own_column() const { return kRound * seat_.warp; }
  __device__ int value_row(int round, int n, int j) const {
    return 16 * round + 8 * n + 2 * seat_.member + j;
  }

  __device__ void load_queries() {
    constexpr int kPackets = kWidestKey / kPacket;
    for (int i = threadIdx.x; i < Seat::kOwners * kPackets; i += Seat::kThreads) {
      const int owner = i / kPackets;
      const int column = i % kPackets * kPacket;
      float x[kPacket];
      unpack(x, packet_at(s_.owner_facts.rows[kMain][owner].data, column, call_.head_dim),
             call_.inputs[Role::q].dtype);
      store_upper_halves(&s_.q[owner][column], x);
    }
  }

  __device__ void fetch_keys(const StreamedFacts& facts, int first) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      ahead_.packets[i / 2][i % 2] =
          packet_at(facts.rows[kMain][16 * seat_.warp + 8 * (i % 2) + seat_.group].data,
                    first + i / 2 * kStrip + seat_.member * kPacket, call_.head_dim);
    }
  }
  __device__ void fetch_values(int round) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      ahead_.packets[i / 2][i % 2] = packet_at(streamed().rows[kPartner][value_row(round, i / 2, i % 2)].data,
                                               own_column() + seat_.group * kPacket, call_.v_dim);
    }
  }

  __device__ void add_dots(PerPair<double>& dots, const uint4 (&keys)[2], int first) const {
    float x[2][kPacket];
    alignas(16) uint32_t q[2][kPacket];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      unpack(x[i], keys[i], call_.inputs[Role::k].dtype);
      const auto* from =
          reinterpret_cast<const uint4*>(&s_.q[seat_.owner(i)][first + seat_.member * kPacket]);
      reinterpret_cast<uint4*>(q[i])[0] = from[0];
      reinterpret_cast<uint4*>(q[i])[1] = from[1];
    }
#pragma unroll
    for (int c = 0; c < kPacket; ++c) {
      const double a[] = {widen<Variant::wide>(q[0][c]), widen<Variant::wide>(q[1][c])};
#pragma unroll
      for (int n = 0; n < 2; ++n) multiply_add(dots[n], a, x[n][c]);
    }
  }

  __device__ void add_values(Sums<WideScorer, 2>& sums, const Round& values, int round) const {
    uint32_t rough[2][kPacket];
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      float x[2][kPacket];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        unpack(x[j], values.packets[n][j], call_.inputs[Role::v].dtype);
        const double2 both = s_.weights.exact[round][2 * n + j][seat_.lane];
        const float factor = streamed().rows[kPartner][value_row(round, n, j)].inverse_size();
#pragma unroll
        for (int c = 0; c < kPacket; ++c) {
          multiply_add(sums.exact[c], {both.x, both.y}, x[j][c]);
          x[j][c] *= factor;
        }
      }
#pragma unroll
      for (int c = 0; c < kPacket; ++c) rough[n][c] = pack_bf16(x[0][c], x[1][c]);
    }
#pragma unroll
    for (int kind = 0; kind < 2; ++kind) {
      const uint4 errors = s_.weights.rough[kind][round][seat_.lane];
#pragma unroll
      for (int c = 0; c < kPacket; ++c)
        multiply_add(sums.rough[kind][c], errors, rough_factor(kind, rough[0][c]),
                     rough_factor(kind, rough[1][c]));
    }
  }

  __device__ void leave_tile() {
    __syncthreads();  // This tile's facts and weights are overwritten.
    // No copy may be left on its way when the block ends. Old facts serve a fetch that nothing uses.
    if (const int later = first_ + 2 * Seat::kStreamed; later < end_)
      request(s_.streamed_facts[parity_], later, end_);
    first_ += Seat::kStreamed;
    parity_ ^= 1;
  }

  Memory& s_;
  Round ahead_;
};

}  // namespace attn::reference::cuda
