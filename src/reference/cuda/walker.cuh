#pragma once

// The way of one block over its streamed rows, and what it keeps in shared memory of them and of its owners.

#include "reference/cuda/sums.cuh"

namespace attn::reference::cuda {

template <bool kKeys, int kRows>
struct TileFacts {
  RowFacts rows[2][kRows];  ///< [part]
  QueryFacts queries[kKeys ? 1 : kRows];
};

template <class Seat, bool kKeysOwn>
struct SweepMemory {
  static constexpr int kOwners = Seat::kOwners;

  WeightTile<Seat> weights;
  TileFacts<kKeysOwn, kOwners> owner_facts;
  TileFacts<!kKeysOwn, Seat::kStreamed> streamed_facts[2];  ///< Of even and odd tiles.
  Task task;
  ExpTable exp;

  // For each owner.
  double top[kOwners], floor[kOwners], value_factor[kOwners];
  double proposed[Seat::kHolders][kOwners];
  int64_t first_element[kOwners];
  float error_factor[kOwners];
  int unit[kOwners];
  bool tainted[kOwners];
};

/// What a block may have on any card. Two blocks of this size share a Hopper processor.
inline constexpr int kMostSharedBytes = 99 << 10;

template <class Seating, bool kKeysOwn>
class Walker {
 public:
  using Seat = Seating;
  using StreamedFacts = TileFacts<!kKeysOwn, Seat::kStreamed>;

  __device__ bool done() const { return first_ >= end_; }
  __device__ const StreamedFacts& streamed() const { return known_.streamed_facts[parity_]; }
  __device__ const QueryFacts& query(int owner, int row) const {
    return kKeysOwn ? streamed().queries[row] : known_.owner_facts.queries[owner];
  }

 protected:
  /// The block takes one of `splits` equal runs of the streamed tiles, for the owners from `first_owner` of
  /// its tile on.
  __device__ Walker(const Call& call, const Plan& plan, SweepMemory<Seat, kKeysOwn>& memory, int split,
                    int splits, int first_owner)
      : call_(call), plan_(plan), known_(memory) {
    constexpr int kStep = Seat::kStreamed;
    Task& task = known_.task;
    if (threadIdx.x == 0) {
      task = find_task(call, plan, kKeysOwn, blockIdx.x);
      const int64_t first = task.owners.begin + first_owner;
      task.owners = Range{first, first + Seat::kOwners}.within(task.owners.end);
    }
    known_.exp.fill();
    __syncthreads();  // All need the task.
    const Range met = task.owners.size() > 0 ? task.unit.met_by(call, kKeysOwn, task.owners) : Range{};
    const int64_t first_tile = met.begin / kStep;
    const int64_t tiles = met.size() == 0 ? 0 : ceil_div(met.end, kStep) - first_tile;
    const int64_t share = ceil_div(tiles, splits);
    first_ = static_cast<int>(lesser((first_tile + split * share) * kStep, met.end));
    end_ = static_cast<int>(lesser(first_ + share * kStep, met.end));
  }

  /// `second` is where the tile after the first begins.
  __device__ void load_first_facts(int second) {
    const Range& owners = known_.task.owners;
    request(known_.owner_facts, static_cast<int>(owners.begin), static_cast<int>(owners.end));
    request(known_.streamed_facts[0], first_, end_);
    request(known_.streamed_facts[1], second, end_);
    wait_for_copies();
    __syncthreads();  // The facts say where the rows lie.
  }

  template <bool kKeys, int kRows>
  __device__ void request(TileFacts<kKeys, kRows>& facts, int first, int end) const {
    static_assert(2 * kRows <= Seat::kThreads);
    const int64_t base = known_.task.first_row[kKeys];
    if (const int part = threadIdx.x / kRows, row = threadIdx.x % kRows; part < 2) {
      const bool live = first + row < end;
      copy_async(&facts.rows[part][row], plan_.rows[kKeys][part] + (live ? base + first + row : 0), live);
    }
    if constexpr (!kKeys) {
      constexpr int kPieces = sizeof(QueryFacts) / sizeof(uint4);
      for (int i = Seat::kThreads - 1 - threadIdx.x; i < kRows * kPieces; i += Seat::kThreads) {
        const bool live = first + i / kPieces < end;
        copy_async(reinterpret_cast<uint4*>(facts.queries) + i,
                   reinterpret_cast<const uint4*>(plan_.queries) + (live ? (base + first) * kPieces + i : 0),
                   live);
      }
    }
  }

  __device__ const StreamedFacts& next() const { return known_.streamed_facts[parity_ ^ 1]; }
  __device__ int key_of(int owner, int row) const {
    return kKeysOwn ? static_cast<int>(known_.task.owners.begin) + owner : first_ + row;
  }
  __device__ bool in_band(int owner, int row) const {
    const int key = key_of(owner, row);
    return key >= query(owner, row).first_key && key < query(owner, row).end_key;
  }

  __device__ void to_plain_scores(PerPair<Score>& scores, const PerPair<double>& dots) const {
    const double scale = known_.task.unit.scale;
    const double product = call_.model.product * std::abs(scale);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int owner = seat_.owner(i % 4 / 2);
      const int row = seat_.streamed(i / 4, i % 2);
      const double size =
          product * known_.owner_facts.rows[kMain][owner].norm() * streamed().rows[kMain][row].norm();
      scores[i / 4][i % 4] = plain_score(dots[i / 4][i % 4] * scale, size, in_band(owner, row));
    }
  }

  const Call& call_;
  const Plan& plan_;
  SweepMemory<Seat, kKeysOwn>& known_;
  Seat seat_;
  int first_, end_;  ///< The streamed numbers that are left.
  int parity_ = 0;
};

}  // namespace attn::reference::cuda
