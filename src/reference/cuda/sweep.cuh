#pragma once

// The second half of a sweep: from scores to weights, and from their sums to results. Unlike the CPU, the out
// pass meets each key once, and rescales its sums when a row's scores outgrow their shift.

#include "reference/cuda/scorer.cuh"
#include "reference/cuda/wide_scorer.cuh"

namespace attn::reference::cuda {

template <Variant kVariant, Target kTarget, bool kSumming = true, bool kScoring = true>
using WalkOf = std::conditional_t<kVariant == Variant::wide, WideScorer<kSumming>,
                                  Scorer<kVariant, kTarget, kSumming, kScoring>>;

/// The block's total of each thread's `sums`, for owner threadIdx.x. It reuses the memory of the weights.
template <class Seat>
__device__ RowSums gather_row_sums(WeightTile<Seat>& memory, const RowSums (&sums)[2]) {
  constexpr int kHolders = 4 * Seat::kHolders;
  static_assert(sizeof(RowSums) * kHolders * Seat::kOwners <= sizeof memory);
  const Seat seat;
  auto* all = reinterpret_cast<RowSums*>(&memory);
#pragma unroll
  for (int h = 0; h < 2; ++h)
    all[(seat.holder() * 4 + seat.member) * Seat::kOwners + seat.owner(h)] = sums[h];
  __syncthreads();  // The first warp reads what all have stored.
  RowSums total;
#pragma unroll 1
  for (int i = 0; i < kHolders && threadIdx.x < Seat::kOwners; ++i)
    total.add(all[i * Seat::kOwners + threadIdx.x]);
  return total;
}

template <Variant kVariant, Target kTarget, LinkEnd kEnd = LinkEnd::none>
class Sweep {
  static constexpr bool kSends = kEnd == LinkEnd::sender;
  static constexpr bool kReceives = kEnd == LinkEnd::receiver;
  using Walk = WalkOf<kVariant, kTarget, true, !kReceives>;
  using Seat = typename Walk::Seat;
  using Memory = typename Walk::Memory;
  static constexpr bool kKeysOwn = keys_own(kTarget);
  static constexpr int kKinds = kTarget == Target::dq ? 3 : 2;

 public:
  __device__ Sweep(const Call& call, const Plan& plan, Memory& shared, int split, int layer)
      : call_(call),
        plan_(plan),
        s_(shared),
        split_(split),
        walk_(call, plan, shared, split, kTarget == Target::out ? plan.splits : 1, layer),
        link_(shared) {}

  __device__ void run() {
    if (threadIdx.x < Seat::kOwners) start_owner(threadIdx.x);
    if constexpr (kSends || kReceives) link_.meet();
    __syncthreads();  // All read the first tiles, and the owners' state.
    while (!walk_.done()) {
      PerPair<Score> scores;
      PerPair<double> partner_dots = {};
      walk_.find(scores, partner_dots);
      if constexpr (kTarget == Target::out) follow_scores(scores);
      PerPair<int> levels[kKinds];
      weigh(scores, partner_dots, levels);
      publish(levels);
      if constexpr (kReceives) link_.release();
      walk_.advance(sums_);
    }
    if constexpr (kTarget == Target::out) {
      store_partial();
    } else {
      store_gradient();
    }
  }

 private:
  __device__ int columns() const { return call_.columns_of(operand_of(kTarget)); }

  __device__ void start_owner(int owner) {
    s_.unit[owner] = Level::kLowestUnit;
    s_.tainted[owner] = false;
    if constexpr (kTarget == Target::out) {
      QueryFacts& facts = s_.owner_facts.queries[owner];
      const RowSums known = known_sums(call_, plan_, s_.task, s_.task.owners.begin + owner, facts);
      s_.top[owner] = known.top;
      s_.floor[owner] = probability_floor(call_, known.p);
      facts.state.shift = shift_for(known.top);
    }
  }

  /// Leaves the largest of each owner's `values` in s_.proposed.
  __device__ void propose(const double (&values)[2]) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      s_.proposed[seat_.holder()][seat_.owner(h)] =
          merge_members(values[h], [](double a, double b) { return greater(a, b); });
    }
    __syncthreads();  // The first warp decides for all.
  }
  __device__ double proposed(int owner) const {
    double largest = s_.proposed[Seat::kHolders - 1][owner];
#pragma unroll
    for (int holder = Seat::kHolders - 2; holder >= 0; --holder)
      largest = greater(s_.proposed[holder][owner], largest);
    return largest;
  }

  __device__ void follow_scores(const PerPair<Score>& scores) {
    bool outgrown = false;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      outgrown |= scores[i / 4][i % 4].value > s_.top[seat_.owner(i % 4 / 2)] + kShiftSlack;
    if (!__syncthreads_or(outgrown)) return;
    double tops[2] = {-kInfinity, -kInfinity};
#pragma unroll
    for (int i = 0; i < 8; ++i) tops[i % 4 / 2] = greater(scores[i / 4][i % 4].value, tops[i % 4 / 2]);
    propose(tops);
    if (const int owner = threadIdx.x; owner < Seat::kOwners) {
      const double top = greater(proposed(owner), s_.top[owner]);
      const double factor = exp_negative(s_.top[owner] - shift_for(top));
      // The errors shrink with the values. Their unit takes the factor's exponent, and their sums the rest.
      const int drop = factor > 0 ? min(std::ilogb(factor) + 1, 0) : 2 * Level::kLowestUnit;
      const int unit = max(s_.unit[owner] + drop, Level::kLowestUnit);
      s_.value_factor[owner] = factor;
      s_.error_factor[owner] = static_cast<float>(std::scalbn(factor, s_.unit[owner] - unit));
      s_.unit[owner] = unit;
      s_.top[owner] = top;
      s_.owner_facts.queries[owner].state.shift = shift_for(top);
    }
    __syncthreads();  // All apply the factors.
    sums_.scale_values(walk_, s_.value_factor);
    sums_.scale_errors(walk_, s_.error_factor);
#pragma unroll
    for (int h = 0; h < 2; ++h) row_sums_[h].scale(s_.value_factor[seat_.owner(h)]);
  }

  __device__ double probability(const Score& score, const RowState& state, int h) {
    const double log_p = score.value - state.shift - (kTarget == Target::out ? 0 : state.log_sum);
    if (kKeysOwn) tainted_[h] |= log_p > state.taint_above;
    return s_.exp(log_p);
  }

  __device__ void weigh(const PerPair<Score>& scores, const PerPair<double>& partner_dots,
                        PerPair<int> (&levels)[kKinds]) {
    const ErrorModel& model = call_.model;
    PerPair<double> probabilities, values;
    if constexpr (kReceives) link_.receive(probabilities);
    if constexpr (kSends) {  // First of all, since the other block waits for them.
#pragma unroll
      for (int i = 0; i < 8; ++i)
        probabilities[i / 4][i % 4] =
            probability(scores[i / 4][i % 4],
                        walk_.query(seat_.owner(i % 4 / 2), seat_.streamed(i / 4, i % 2)).state, i % 4 / 2);
      link_.send(probabilities);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int n = i / 4;
      const int h = i % 4 / 2;
      const int owner = seat_.owner(h);
      const int row = seat_.streamed(n, i % 2);
      const Score& score = scores[n][i % 4];
      const RowState& state = walk_.query(owner, row).state;
      if (!kReceives && !kSends) probabilities[n][i % 4] = probability(score, state, h);
      const double p = probabilities[n][i % 4];
      const double rel = kKeysOwn ? state.rel + group_rel(call_) : state.rel;
      const double error = probability_error(
          p, rel + score.error, kTarget == Target::out ? s_.floor[owner] : model.probability_underflow);
      if (kTarget == Target::out) row_sums_[h].add_key(p, score.error, error, model.probability_underflow);
      Weight weight = weigh_probability(p, error, score, model.one_sided_sum);
      if (weighs_by_ds(kTarget)) {
        const double keep = is_lean(kVariant) ? 1 : score.keep * call_.keep_scale;
        const double gap = partner_dots[n][i % 4] * keep - state.delta;
        const double gap_error = model.product * s_.owner_facts.rows[kPartner][owner].norm() * keep *
                                 walk_.streamed().rows[kPartner][row].norm();
        weight = weigh_gradient(p, error, score, gap, gap_error, call_.gradient_floor, model.one_sided_sum);
        if constexpr (kTarget == Target::dq && !is_lean(kVariant)) {
          if (call_.addend_gradient && walk_.first_column() == 0 && score.value != -kInfinity) {
            const Pair at = walk_.pair(i);
            add_term(call_, call_.addend_gradient, {s_.task.unit.index, at.head, at.row, at.key}, p, error,
                     gap, gap_error, state);
          }
        }
        add_delta_error(weight, kTarget, p * score.slope, state.delta_rss, state.delta_sum);
      }
      const int exponent = walk_.streamed().rows[Walk::kOperand][row].exponent - s_.unit[owner];
      values[n][i % 4] = weight.value;
      levels[kRandom][n][i % 4] = Level::of(weight.random, exponent);
      levels[kBound][n][i % 4] = Level::of(weight.bound, exponent);
      // Times the error of D, the mean key is an error like the others, and shares their unit.
      if constexpr (kTarget == Target::dq)
        levels[kMean][n][i % 4] =
            Level::of(p * (runs_programs(kVariant) ? fmax(score.slope, 0.0) : 1) * state.delta_sum, exponent);
    }
    s_.weights.put(seat_, values);
  }

  /// Stores the errors of the weights, after raising the units that they outgrow. Ends with a barrier.
  __device__ void publish(PerPair<int> (&levels)[kKinds]) {
    int peaks[2] = {0, 0};
#pragma unroll
    for (int kind = 0; kind < kKinds; ++kind) {
      s_.weights.put(seat_, kind, levels[kind]);
#pragma unroll
      for (int i = 0; i < 8; ++i) peaks[i % 4 / 2] = max(peaks[i % 4 / 2], levels[kind][i / 4][i % 4]);
    }
    if (!__syncthreads_or(max(peaks[0], peaks[1]) > Level::kHighest)) return;
    propose({static_cast<double>(peaks[0]), static_cast<double>(peaks[1])});
    const auto rise = [&](int owner) {
      return max(static_cast<int>(proposed(owner)) - Level::kAfterRise, 0) / Level::kDoubling;
    };
    if (const int owner = threadIdx.x; owner < Seat::kOwners) {
      s_.unit[owner] += rise(owner);
      s_.error_factor[owner] = Level::to_float(Level::kOne - rise(owner) * Level::kDoubling);
    }
#pragma unroll
    for (int kind = 0; kind < kKinds; ++kind) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        levels[kind][i / 4][i % 4] -= rise(seat_.owner(i % 4 / 2)) * Level::kDoubling;
      s_.weights.put(seat_, kind, levels[kind]);
    }
    __syncthreads();  // All apply the factors, and read the weights.
    sums_.scale_errors(walk_, s_.error_factor);
  }

  __device__ void store_partial() {
    const Task& task = s_.task;
#pragma unroll
    for (int h = 0; h < 2; ++h) row_sums_[h].top = s_.top[seat_.owner(h)];
    const RowSums total = gather_row_sums(s_.weights, row_sums_);
    if (const int owner = threadIdx.x; owner < task.owners.size() && walk_.first_column() == 0) {
      plan_.partial_rows[split_ * plan_.total.row[0] + task.first_row[0] + task.owners.begin + owner] = {
          total, s_.unit[owner]};
    }
    for_each_element([&](int64_t number) { return partial_row(call_, plan_, task, split_, number); },
                     [&](int, int64_t at, const auto& item) {
                       plan_.partial.value[at] = item.exact;
                       plan_.partial.typical[at] = item.rough[kRandom];
                       plan_.partial.worst[at] = item.rough[kBound];
                     });
  }

  __device__ void store_gradient() {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if (!tainted_[h]) continue;
      s_.tainted[seat_.owner(h)] = true;
      if constexpr (kSends) link_.set_in_other_block(s_.tainted[seat_.owner(h)]);
    }
    if constexpr (kSends || kReceives) link_.meet();
    for_each_element(
        [&](int64_t number) { return s_.task.unit.result_row(call_, kKeysOwn, number); },
        [&](int owner, int64_t at, const auto& item) {
          const double unit = std::scalbn(1.0, s_.unit[owner]);
          const RowState* state = kKeysOwn ? nullptr : &s_.owner_facts.queries[owner].state;
          double mean_key = 0;
          if constexpr (kTarget == Target::dq) {
            if (state->delta_sum > 0) mean_key = item.rough[kMean] * unit / state->delta_sum;
          }
          const Element element =
              gradient_element(call_, kTarget, item.exact, (item.rough[kRandom] + kLostSquares) * unit * unit,
                               (item.rough[kBound] + kLostBound) * unit, state, mean_key);
          store_element(call_, kTarget, at, element, kKeysOwn ? s_.tainted[owner] : state->unchecked);
        });
  }

  /// Calls visit(owner, at, item) for the thread's elements, with `at` in dense rows that `row_of` numbers.
  template <class RowOf, class Visit>
  __device__ void for_each_element(const RowOf& row_of, const Visit& visit) {
    const Range owners = s_.task.owners;
    if (const int owner = threadIdx.x; owner < owners.size()) {
      s_.first_element[owner] = row_of(owners.begin + owner) * columns() + walk_.first_column();
    }
    __syncthreads();  // Each thread has elements of several owners.
    sums_.for_each(walk_, [&](int owner, int column, const auto& item) {
      if (owner < owners.size() && walk_.first_column() + column < columns())
        visit(owner, s_.first_element[owner] + column, item);
    });
  }

  const Call& call_;
  const Plan& plan_;
  Memory& s_;
  Seat seat_;
  int split_;
  Walk walk_;
  Link<kEnd> link_;
  Sums<Walk, kKinds> sums_;
  RowSums row_sums_[2];
  bool tainted_[2] = {};
};

}  // namespace attn::reference::cuda
