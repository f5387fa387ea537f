#pragma once

// The first half of a sweep: it walks over the streamed tiles, and finds the scores and dP of each.
//
// A streamed tile has two parts. One is the operand of the pass, and the other leads: only its product with
// the owners is needed. The lean variant stores each part while it multiplies by the other.

#include "reference/cuda/link.cuh"
#include "reference/cuda/walker.cuh"

namespace attn::reference::cuda {

template <bool kKeysOwn>
struct TileMemory : SweepMemory<Seat, kKeysOwn> {
  ExactTile owners[2], streamed[2];  ///< [part]
  RoughTile operand;

  LinkBarriers link_barriers;
  /// The block that receives its probabilities has no use for its own keys.
  __device__ Letters& letters() {
    static_assert(sizeof(Letters) <= sizeof(ExactTile));
    return reinterpret_cast<Letters&>(owners[kMain]);
  }
};

/// `kSumming`: the operand of the pass is loaded too. Without `kScoring`, the lean variant finds dP alone.
template <Variant kVariant, Target kTarget, bool kSumming = true, bool kScoring = true>
class Scorer : public Walker<Seat, keys_own(kTarget)> {
  using Base = Walker<Seat, keys_own(kTarget)>;
  using Base::call_, Base::plan_, Base::seat_, Base::first_, Base::end_, Base::parity_;
  using Base::in_band, Base::key_of, Base::next;

 public:
  using Base::query, Base::streamed;
  static constexpr bool kKeysOwn = keys_own(kTarget);
  using Memory = TileMemory<kKeysOwn>;
  static constexpr int kOperand = weighs_by_ds(kTarget) ? kMain : kPartner;
  static constexpr int kLeader = weighs_by_ds(kTarget) ? kPartner : kMain;

  /// So many blocks share a tile of owners. Each takes one chunk of the result's columns.
  ATTN_HD static int layers_for(int columns) { return (columns + kChunk - 1) / kChunk; }

  __device__ Scorer(const Call& call, const Plan& plan, Memory& shared, int split, int splits, int layer)
      : Base(call, plan, shared, split, splits, 0), s_(shared), first_column_(layer * kChunk) {
    first_ = seen_from(first_);
    this->load_first_facts(seen_from(first_ + kTile));
    if constexpr (is_lean(kVariant)) load_first_tiles();
  }

  __device__ int first_column() const { return first_column_; }
  __device__ int owner_of(int i) const { return i / 16 * 16 + i % 4 / 2 * 8 + seat_.group; }
  __device__ int column_of(int i) const {
    return first_column_of(seat_, i / 4 % 4) + 2 * seat_.member + i % 2;
  }

  /// Of one of the thread's eight. A pair outside the band gives the first, which every input has.
  __device__ Pair pair(int i) const {
    const int owner = seat_.owner(i % 4 / 2);
    const int row = seat_.streamed(i / 4, i % 2);
    return in_band(owner, row) ? Pair{query(owner, row).head, query(owner, row).row, key_of(owner, row)}
                               : Pair{};
  }

  /// Pass a barrier before the first call.
  __device__ void find(PerPair<Score>& scores, PerPair<double>& partner_dots) {
    PerPair<double> dots = {};
    if constexpr (is_lean(kVariant)) {
      multiply_whole_rows(dots, partner_dots);
    } else {
      multiply_in_chunks(dots, partner_dots);
    }
    to_scores(scores, dots);
  }

  /// Goes on to the next tile. All threads must have finished with this one's scores and facts.
  __device__ void advance() {
    advance_beside([](auto strips, const auto& alongside) {
#pragma unroll
      for (int strip = 0; strip < strips; ++strip) alongside(strip);
    });
  }
  /// The same, after adding the weights times this tile's operand, in whose shadow the next tile is moved.
  template <int kKinds>
  __device__ void advance(Sums<Scorer, kKinds>& sums) {
    advance_beside([&](auto strips, const auto& alongside) {
      constexpr int kStrips = decltype(strips)::value;
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        if (quarter < kStrips) alongside(quarter);
        add_values<kVariant, kStrips>(sums.exact, seat_, s_.weights, s_.streamed[kOperand], quarter);
      }
      add_errors<kStrips>(sums.rough, seat_, s_.weights, s_.operand, 0);
      add_errors<kStrips>(sums.rough, seat_, s_.weights, s_.operand, 1);
    });
  }

 private:
  static constexpr int kOwnerParts = weighs_by_ds(kTarget) ? 2 : 1;

  /// work(strips, alongside) may still read the operand, and must call alongside(strip) for each strip.
  template <class Work>
  __device__ void advance_beside(const Work& work) {
    // With a constant step spelled out, ptxas overlaps the last products with the barrier, which is worth 4%.
    const int step = runs_programs(kVariant) ? seen_from(first_ + kTile) - first_ : kTile;
    this->request(s_.streamed_facts[parity_], seen_from(first_ + (step + kTile)), end_);
    with_strips<kVariant>(width(), [&](auto strips) {
      work(strips, [&](int strip) {
        if constexpr (is_lean(kVariant)) {
          store(strip, kLeader);
          if (kSumming) fetch(strip, kOperand, next());
        }
      });
    });
    first_ += step;
    parity_ ^= 1;
    wait_for_copies();
    __syncthreads();  // All read the new leader and facts, and the next operand overwrites this one.
  }

  /// The bits of Plan::seen for the tile that begins at this number, and the later ones of its word.
  __device__ uint2 seen_bits(int first) const {
    const int tile = first / kTile;
    const uint2 bits =
        __ldg(plan_.seen[kKeysOwn] + s_.task.seen_row * plan_.seen_pitch[kKeysOwn] + tile / 32);
    return {bits.x >> tile % 32, bits.y >> tile % 32};
  }
  /// The first tile from this one on in which the mask shows anything.
  __device__ int seen_from(int first) const {
    if constexpr (runs_programs(kVariant)) {
      for (; call_.visible.count > 0 && first < end_; first += (32 - first / kTile % 32) * kTile) {
        if (const uint32_t some = seen_bits(first).x)
          return first + (__ffs(static_cast<int>(some)) - 1) * kTile;
      }
    }
    return first;
  }

  __device__ int width() const { return columns(kOperand) - first_column_; }
  __device__ const TensorView& input(bool owners, int part) const {
    return call_.inputs[role_of(owners == kKeysOwn, part)];
  }
  __device__ int columns(int part) const { return part == kMain ? call_.head_dim : call_.v_dim; }
  __device__ RoughTile* rough_for(int part) const {
    return kSumming && part == kOperand ? &s_.operand : nullptr;
  }

  __device__ void fetch(int strip, int part, const typename Base::StreamedFacts& facts) {
    packets_.fetch(strip, facts.rows[part], columns(part));
  }
  __device__ void store(int strip, int part) const {
    packets_.store(strip, s_.streamed[part], rough_for(part), streamed().rows[part],
                   input(false, part).dtype);
  }

  /// The owners and the first leader. The first operand is left on its way.
  __device__ void load_first_tiles() {
#pragma unroll 1
    for (int i = kScoring ? kMain : kPartner; i <= kOwnerParts; ++i) {
      const bool owners = i < kOwnerParts;
      const int part = owners ? i : kLeader;
      const RowFacts* rows = owners ? s_.owner_facts.rows[part] : streamed().rows[part];
#pragma unroll
      for (int strip = 0; strip < Packets::kStrips; ++strip) packets_.fetch(strip, rows, columns(part));
#pragma unroll
      for (int strip = 0; strip < Packets::kStrips; ++strip) {
        packets_.store(strip, owners ? s_.owners[part] : s_.streamed[part], nullptr, rows,
                       input(owners, part).dtype);
      }
    }
#pragma unroll
    for (int strip = 0; kSumming && strip < Packets::kStrips; ++strip) fetch(strip, kOperand, streamed());
  }

  __device__ void multiply_whole_rows(PerPair<double>& dots, PerPair<double>& partner_dots) {
    with_strips<kVariant>(width(), [&](auto strips) {
#pragma unroll
      for (int strip = 0; strip < strips; ++strip) {
        const auto move = [&] {
          if (kSumming) store(strip, kOperand);
          fetch(strip, kLeader, next());
        };
        // dq is the shortest of registers, and runs faster in this order.
        if (kTarget != Target::dq) move();
        add_dots<kVariant>(kLeader == kMain ? dots : partner_dots, seat_, s_.owners[kLeader],
                           s_.streamed[kLeader], strip);
        if (kTarget == Target::dq) move();
      }
      if constexpr (weighs_by_ds(kTarget) && kScoring) {
        __syncthreads();  // Each warp reads rows of the operand that the others stored.
#pragma unroll
        for (int strip = 0; strip < strips; ++strip)
          add_dots<kVariant>(dots, seat_, s_.owners[kMain], s_.streamed[kMain], strip);
      }
    });
  }

  /// Each round loads up to two tiles, through one copy of the loader's code. The last may load just the
  /// operand.
  __device__ void multiply_in_chunks(PerPair<double>& dots, PerPair<double>& partner_dots) {
    const int main_rounds = static_cast<int>(ceil_div(call_.head_dim, kChunk));
    const int products =
        main_rounds + (weighs_by_ds(kTarget) ? static_cast<int>(ceil_div(call_.v_dim, kChunk)) : 0);
    const bool operand_loaded = !kSumming || (weighs_by_ds(kTarget) && main_rounds == 1);
#pragma unroll 1
    for (int round = 0; round < products + (operand_loaded ? 0 : 1); ++round) {
      const bool product = round < products;
      const int part = !product ? kOperand : round < main_rounds ? kMain : kPartner;
      const int first = !product ? first_column_ : (part == kMain ? round : round - main_rounds) * kChunk;
      const bool owners_too = product && (columns(part) > kChunk || !owners_loaded_);
#pragma unroll 1
      for (int owners = 0; owners <= static_cast<int>(owners_too); ++owners) {
        load_chunk(owners ? s_.owners[part] : s_.streamed[part], owners ? nullptr : rough_for(part),
                   owners ? s_.owner_facts.rows[part] : streamed().rows[part], input(owners, part), first);
      }
      if (!product) break;
      __syncthreads();  // Each warp reads columns that the others stored.
#pragma unroll 1
      for (int strip = 0; strip * kStrip < min(columns(part) - first, kChunk); ++strip) {
        if (part == kMain) {
          add_dots<kVariant>(dots, seat_, s_.owners[kMain], s_.streamed[kMain], strip);
        } else {
          add_dots<kVariant>(partner_dots, seat_, s_.owners[kPartner], s_.streamed[kPartner], strip);
        }
      }
      if (columns(part) > kChunk) __syncthreads();  // Another round overwrites these tiles.
    }
    owners_loaded_ = true;
  }

  __device__ void to_scores(PerPair<Score>& scores, const PerPair<double>& dots) const {
    this->to_plain_scores(scores, dots);
    if constexpr (runs_programs(kVariant)) {
      if (call_.plain) return;
      if (plan_.diagonals.entries != nullptr) add_relative_bias(scores);
      const bool masks = call_.visible.count > 0 && (seen_bits(first_).y & 1) == 0;
      if (masks || call_.score.count > 0 || !is_lean(kVariant)) return run_program(scores, masks);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        Score& score = scores[i / 4][i % 4];
        score = score_of(call_, {score.value, score.error, 1});
      }
    }
  }

  __device__ void add_relative_bias(PerPair<Score>& scores) const {
    PerPair<double2> terms;
#pragma unroll
    for (int i = 0; i < 8; ++i) terms[i / 4][i % 4] = plan_.diagonals.at(s_.task.unit.index, pair(i));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      Score& score = scores[i / 4][i % 4];
      const double2 term = terms[i / 4][i % 4];
      const arithmetic::Estimate sum =
          arithmetic::estimate_of(Op::add, DType::f32, kSingleRoundoff, score.value + term.x,
                                  {score.value, score.error}, {term.x, term.y}, {});
      if (score.value != -kInfinity) score = {sum.value, sum.error};
    }
  }

  /// The registers of a routine lie in local memory. More pairs at once would make the sums spill.
  __device__ void run_program(PerPair<Score>& scores, bool masks) const {
    constexpr bool kSlopes = weighs_by_ds(kTarget);
    constexpr int kLanes = kSlopes ? 2 : 4;
    Registers<kLanes, kSlopes> registers;
    const Surroundings around = s_.task.unit.surroundings(call_);
#pragma unroll
    for (int first = 0; first < 8; first += kLanes) {
      const auto pair_of = [&](int lane) { return pair(first + lane); };
      const auto own = [&](int lane) -> Score& { return scores[(first + lane) / 4][(first + lane) % 4]; };
      const auto product = [&](int lane) {
        return arithmetic::Estimate{own(lane).value, own(lane).error, 1};
      };
      bool seen[kLanes];
#pragma unroll
      for (int lane = 0, i = first; lane < kLanes; ++lane, ++i)
        seen[lane] = in_band(seat_.owner(i % 4 / 2), seat_.streamed(i / 4, i % 2));
      if (masks) {
        run(call_.visible, around, registers, pair_of, product,
            [&](int lane, const arithmetic::Estimate& visible) { seen[lane] &= visible.value != 0; });
      }
      const auto take = [&](int lane, const arithmetic::Estimate& logit) {
        own(lane) = seen[lane] ? score_of(call_, logit) : Score{-kInfinity, 0};
        if (!is_lean(kVariant)) own(lane).keep = keep_of(call_, s_.task.unit, pair_of(lane));
      };
      if (call_.score.count > 0) {
        run(call_.score, around, registers, pair_of, product, take);
      } else {
#pragma unroll
        for (int lane = 0; lane < kLanes; ++lane) take(lane, product(lane));
      }
    }
  }

  Memory& s_;
  int first_column_;
  bool owners_loaded_ = false;
  Packets packets_;
};

}  // namespace attn::reference::cuda
