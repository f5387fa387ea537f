// The reference on the CPU. All arithmetic is fp64, whose range holds the square of any error.

#include <algorithm>

#include "attention/host_program.hpp"
#include "reference/cpu_rows.hpp"
#include "reference/totals.hpp"

namespace attn::reference {
namespace {

/// Below so many multiplications, waking other threads costs more than it saves.
constexpr double kWorthThreads = 1 << 19;

/// One entry for each query of a tile.
struct Queries {
  std::array<Query, kLineLength> places;
  Line first_key, end_key;
  Line shift, log_sum, rel, floor, taint_above, delta, delta_rss, delta_sum;
};

/// Everything is [streamed row][owner], or [column][owner].
struct Workspace {
  Rows owner, owner_partner, streamed, streamed_partner;
  std::vector<Line> owner_lines, partner_lines;
  Queries queries;
  using Tile = std::array<Line, kLineLength>;
  Tile scores, errors, slopes, slope_errors, keeps, gaps;
  Tile weights, squares, bounds, probabilities;
  std::vector<Line> value_sums, square_sums, bound_sums, mean_keys;
  Line top, p, score_error, error, error_squares, flushed, tainted;
};

/// The work of one tile of owners in one pass.
template <Target kTarget>
class Sweep {
  static constexpr bool kKeysOwn = keys_own(kTarget);
  // Scores multiply Q by K, and dP multiplies their partners, dO by V.
  static constexpr Role kOwner = kKeysOwn ? Role::k : Role::q;
  static constexpr Role kOwnerPartner = kKeysOwn ? Role::v : Role::dout;
  static constexpr Role kStreamed = kKeysOwn ? Role::q : Role::k;
  static constexpr Role kStreamedPartner = kKeysOwn ? Role::dout : Role::v;

 public:
  Sweep(const Call& call, const Unit& unit, Range owners, std::span<RowState> states, Workspace& workspace)
      : call_(call),
        unit_(unit),
        owners_(owners),
        states_(states),
        w_(workspace),
        count_(static_cast<int>(owners.size())),
        lanes_(static_cast<int>(round_up(count_, kOwnerStep))),
        columns_(call.columns_of(operand_of(kTarget))) {}

  void run() {
    start();
    const Range met = unit_.met_by(call_, kKeysOwn, owners_);
    const auto for_each_tile = [&](const auto& step) {
      for (int64_t first = met.begin; first < met.end; first += kLineLength) {
        const Range tile{first, std::min(first + kLineLength, met.end)};
        const Seen seen =
            seen_in(call_.visible, unit_.surroundings(call_),
                    kKeysOwn ? unit_.block(call_, tile, owners_) : unit_.block(call_, owners_, tile));
        if (seen == Seen::none) continue;
        find_scores(tile, seen);
        step(tile);
      }
    };
    if constexpr (kTarget == Target::out) {
      for_each_tile([&](Range tile) { add_to_normaliser(static_cast<int>(tile.size())); });
      fix_normaliser();
    }
    for_each_tile([&](Range tile) { accumulate(tile); });
    if constexpr (kTarget == Target::out) {
      store_out();
    } else {
      store_gradient();
    }
  }

 private:
  void start() {
    w_.owner.load(call_, unit_, kOwner, owners_);
    w_.owner.transpose_to(w_.owner_lines);
    if (weighs_by_ds(kTarget) || (kTarget == Target::out && call_.backward)) {
      w_.owner_partner.load(call_, unit_, kOwnerPartner, owners_);
      if (weighs_by_ds(kTarget)) w_.owner_partner.transpose_to(w_.partner_lines);
    }
    if (!kKeysOwn) describe_queries(owners_);
    for (std::vector<Line>* sums : {&w_.value_sums, &w_.square_sums, &w_.bound_sums, &w_.mean_keys}) {
      sums->resize(std::max<size_t>(sums->size(), round_up(columns_, kLineStep)));
      for (int c = 0; c < columns_; ++c) std::fill_n((*sums)[c].at, lanes_, 0.0);
    }
    w_.p = w_.score_error = w_.error = w_.error_squares = w_.flushed = w_.tainted = {};
    std::fill_n(w_.top.at, kLineLength, -kInfinity);
  }

  void describe_queries(Range numbers) {
    Queries& q = w_.queries;
    q.end_key = q.first_key = {};
    for (int i = 0; i < numbers.size(); ++i) {
      const Query query = q.places[i] = unit_.query(call_, numbers.begin + i);
      const Range keys = unit_.band.keys_of({query.row, query.row + 1});
      q.first_key[i] = static_cast<double>(keys.begin);
      q.end_key[i] = static_cast<double>(keys.end);
      if (kTarget == Target::out) continue;
      const RowState& row = states_[unit_.result_row(call_, false, numbers.begin + i)];
      q.shift[i] = row.shift;
      q.log_sum[i] = row.log_sum;
      q.rel[i] = row.rel + (kKeysOwn ? group_rel(call_) : 0);
      q.floor[i] = call_.model.probability_underflow;
      q.taint_above[i] = row.taint_above;
      q.delta[i] = row.delta;
      q.delta_rss[i] = row.delta_rss;
      q.delta_sum[i] = row.delta_sum;
    }
  }

  void find_scores(Range tile, Seen seen) {
    const auto rows = static_cast<int>(tile.size());
    w_.streamed.load(call_, unit_, kStreamed, tile);
    if (kKeysOwn) describe_queries(tile);
    multiply(w_.scores.data(), false, w_.streamed.by_row(), w_.owner_lines.data(), rows, call_.head_dim,
             lanes_);
    const int64_t first_key = kKeysOwn ? owners_.begin : tile.begin;
    const auto in_band = [&w = w_, first = static_cast<double>(first_key)](int j, int i) {
      const double key = first + (kKeysOwn ? i : j);
      const double begin = w.queries.first_key[kKeysOwn ? j : i];
      const double end = w.queries.end_key[kKeysOwn ? j : i];
      return lesser(key - begin, end - 1 - key) >= 0;
    };
    with_simd(
        [&w = w_, rows, in_band, lanes = lanes_, scale = unit_.scale, product = call_.model.product](auto) {
          for (int j = 0; j < rows; ++j) {
            const double dot_error = product * std::abs(scale) * w.streamed.norms()[j];
#pragma omp simd
            for (int i = 0; i < lanes; ++i) {
              const double size = dot_error * w.owner.norms()[i];
              const double dot = w.scores[j][i] * scale;
              w.scores[j][i] = plain_score(dot, size, in_band(j, i)).value;
              w.errors[j][i] = plain_score(dot, size, true).error;
              w.keeps[j][i] = w.slopes[j][i] = 1;
              w.slope_errors[j][i] = 0;
            }
          }
        });
    for (int j = 0; j < rows && !call_.plain; ++j) {
      std::array<Pair, kLineLength> pairs;
      std::array<int, kLineLength> owners{};
      size_t count = 0;
      for (int i = 0; i < count_; ++i) {
        const Query& query = w_.queries.places[kKeysOwn ? j : i];
        pairs[count] = {static_cast<int>(query.head), static_cast<int>(query.row),
                        static_cast<int>(first_key + (kKeysOwn ? i : j))};
        owners[count] = i;
        count += in_band(j, i) ? 1 : 0;
      }
      run_program(j, {pairs.data(), count}, owners, seen);
    }
  }

  /// For these pairs of streamed row j, whose owners are listed beside them.
  void run_program(int j, std::span<const Pair> pairs, std::span<const int> owners, Seen seen) {
    std::array<arithmetic::Estimate, kLineLength> logits;
    std::array<arithmetic::Estimate, kLineLength> visible;
    for (size_t n = 0; n < pairs.size(); ++n)
      logits[n] = {w_.scores[j][owners[n]], w_.errors[j][owners[n]], 1};
    if (seen != Seen::all) evaluate(call_.visible, unit_.surroundings(call_), pairs, visible);
    evaluate(call_.score, unit_.surroundings(call_), pairs, logits);
    for (size_t n = 0; n < pairs.size(); ++n) {
      const int i = owners[n];
      const Score score =
          seen == Seen::all || visible[n].value != 0 ? score_of(call_, logits[n]) : Score{-kInfinity, 0};
      w_.scores[j][i] = score.value;
      w_.errors[j][i] = score.error;
      w_.slopes[j][i] = score.slope;
      w_.slope_errors[j][i] = score.slope_error;
      w_.keeps[j][i] = keep_of(call_, unit_, pairs[n]);
    }
  }

  void add_to_normaliser(int rows) {
    with_simd([&w = w_, rows, lanes = lanes_](auto) {
      Line top = w.top;
      for (int j = 0; j < rows; ++j) {
#pragma omp simd
        for (int i = 0; i < lanes; ++i) top[i] = greater(w.scores[j][i], top[i]);
      }
#pragma omp simd
      for (int i = 0; i < lanes; ++i) w.p[i] *= exp_negative(w.top[i] - shift_for(top[i]));
      w.top = top;
      for (int j = 0; j < rows; ++j) {
#pragma omp simd
        for (int i = 0; i < lanes; ++i) w.p[i] += exp_negative(w.scores[j][i] - shift_for(top[i]));
      }
    });
  }

  void fix_normaliser() {
    Queries& q = w_.queries;
    for (int i = 0; i < count_; ++i) {
      RowSums sums = sink_sums(call_, q.places[i]);
      sums.add({w_.top[i], w_.p[i]});
      w_.top[i] = sums.top;
      w_.p[i] = sums.p;
      q.shift[i] = shift_for(sums.top);
      q.log_sum[i] = 0;
      q.rel[i] = base_rel(call_);
      q.floor[i] = probability_floor(call_, sums.p);
    }
  }

  /// The constants of weigh(), copied so that the compiler sees that no store changes them.
  struct Constants {
    double one_sided, underflow, keep_scale, product, gradient_floor;
  };

  /// Streamed row j, owner i.
  static void weigh(Workspace& w, const Constants& constants, int j, int i) {
    const Queries& queries = w.queries;
    const int q = kKeysOwn ? j : i;
    const Score score{w.scores[j][i], w.errors[j][i], w.slopes[j][i], w.slope_errors[j][i], w.keeps[j][i]};
    const double log_p = score.value - queries.shift[q] - queries.log_sum[q];
    const double p = exp_negative(log_p);
    const double error = probability_error(p, queries.rel[q] + score.error, queries.floor[q]);
    if (kKeysOwn) w.tainted[i] += log_p > queries.taint_above[q] ? 1.0 : 0.0;
    if (kTarget == Target::out) {
      w.score_error[i] += p * score.error;
      w.error[i] += error;
      w.error_squares[i] += error * error;
      w.flushed[i] += p < constants.underflow ? p : 0;
    }
    Weight weight = weigh_probability(p, error, score, constants.one_sided);
    if (weighs_by_ds(kTarget)) {
      const double keep = score.keep * constants.keep_scale;
      const double gap = w.gaps[j][i] * keep - queries.delta[q];
      const double gap_error =
          constants.product * keep * w.streamed_partner.norms()[j] * w.owner_partner.norms()[i];
      weight = weigh_gradient(p, error, score, gap, gap_error, constants.gradient_floor, constants.one_sided);
      if (kTarget == Target::dq) w.probabilities[j][i] = p * greater(score.slope, 0.0);
      add_delta_error(weight, kTarget, p * score.slope, queries.delta_rss[q], queries.delta_sum[q]);
    }
    w.weights[j][i] = weight.value;
    w.squares[j][i] = weight.random * weight.random;
    w.bounds[j][i] = weight.bound;
  }

  void accumulate(Range tile) {
    const auto rows = static_cast<int>(tile.size());
    w_.streamed_partner.load(call_, unit_, kStreamedPartner, tile);
    if (weighs_by_ds(kTarget)) {
      multiply(w_.gaps.data(), false, w_.streamed_partner.by_row(), w_.partner_lines.data(), rows,
               call_.v_dim, lanes_);
    }
    const ErrorModel& model = call_.model;
    with_simd([&, rows](auto) {
      const Constants constants{model.one_sided_sum, model.probability_underflow, call_.keep_scale,
                                model.product, call_.gradient_floor};
      Workspace& w = w_;
      const int lanes = lanes_;
      for (int j = 0; j < rows; ++j) {
#pragma omp simd
        for (int i = 0; i < lanes; ++i) weigh(w, constants, j, i);
      }
    });
    if (kTarget == Target::dq && call_.addend_gradient) add_to_addend(tile);
    Rows& operand = operand_of(kTarget) == kStreamed ? w_.streamed : w_.streamed_partner;
    const auto add = [&](std::vector<Line>& sums, const Workspace::Tile& weights) {
      multiply(sums.data(), true, operand.by_column(), weights.data(), columns_, rows, lanes_);
    };
    add(w_.value_sums, w_.weights);
    if (kTarget == Target::dq) add(w_.mean_keys, w_.probabilities);
    operand.take_magnitudes();
    add(w_.bound_sums, w_.bounds);
    operand.take_squares();
    add(w_.square_sums, w_.squares);
  }

  void add_to_addend(Range keys) const {
    for (int i = 0; i < count_; ++i) {
      const Query& query = w_.queries.places[i];
      const RowState& row = states_[unit_.result_row(call_, false, owners_.begin + i)];
      for (int j = 0; j < keys.size(); ++j) {
        if (w_.scores[j][i] == -kInfinity) continue;
        const double p = exp_negative(w_.scores[j][i] - row.shift - row.log_sum);
        const double keep = w_.keeps[j][i] * call_.keep_scale;
        add_term(call_, call_.addend_gradient, {unit_.index, query.head, query.row, keys.begin + j}, p,
                 probability_error(p, row.rel + w_.errors[j][i], call_.model.probability_underflow),
                 w_.gaps[j][i] * keep - row.delta,
                 call_.model.product * keep * w_.streamed_partner.norms()[j] * w_.owner_partner.norms()[i],
                 row);
      }
    }
  }

  void store_out() const {
    for (int i = 0; i < count_; ++i) {
      const FinishedRow finished(
          call_, unit_,
          {w_.top[i], w_.p[i], w_.score_error[i], w_.error[i], w_.error_squares[i], w_.flushed[i]});
      const int64_t row = unit_.result_row(call_, false, owners_.begin + i);
      FinishedRow::Delta delta;
      for (int c = 0; c < columns_; ++c) {
        finished.store_out(row * columns_ + c, w_.value_sums[c][i], w_.square_sums[c][i], w_.bound_sums[c][i],
                           call_.backward ? w_.owner_partner.row(i)[c] : 0, delta);
      }
      finished.store_lse(row);
      if (call_.backward) add_sink_term(call_, w_.queries.places[i], states_[row] = finished.state(delta));
    }
  }

  void store_gradient() const {
    for (int i = 0; i < count_; ++i) {
      const int64_t row = unit_.result_row(call_, kKeysOwn, owners_.begin + i);
      const RowState* state = kKeysOwn ? nullptr : &states_[row];
      const bool unchecked = kKeysOwn ? w_.tainted[i] > 0 : state->unchecked;
      for (int c = 0; c < columns_; ++c) {
        const Element element = gradient_element(call_, kTarget, w_.value_sums[c][i], w_.square_sums[c][i],
                                                 w_.bound_sums[c][i], state, w_.mean_keys[c][i]);
        store_element(call_, kTarget, row * columns_ + c, element, unchecked);
      }
    }
  }

  const Call& call_;
  const Unit& unit_;
  Range owners_;
  std::span<RowState> states_;  ///< Laid out as the LSE. Empty without gradients.
  Workspace& w_;
  int count_;
  int lanes_;  ///< The lanes past `count_` hold junk, which stays in them.
  int columns_;
};

Workspace& workspace_of_this_thread() {
  thread_local const auto workspace = std::make_unique<Workspace>();
  return *workspace;
}

template <Target kTarget>
void run_pass(const Call& call, std::span<RowState> states) {
  std::vector<int64_t> first_task{0};
  double work = 0;
  for (const Sequence& sequence : std::span(call.sequences, call.batch)) {
    const int64_t owners = keys_own(kTarget) ? sequence.kv_len : sequence.q_len * call.group;
    first_task.push_back(first_task.back() + ceil_div(owners, kLineLength) * call.kv_heads);
    work +=
        static_cast<double>(sequence.q_len + kOwnerStep) * static_cast<double>(sequence.kv_len + kOwnerStep);
  }
  const auto run_task = [&](int64_t task) {
    const int64_t index = std::ranges::upper_bound(first_task, task) - first_task.begin() - 1;
    const int64_t tiles = (first_task[index + 1] - first_task[index]) / call.kv_heads;
    const int64_t within = task - first_task[index];
    const Unit unit(call, index, within / tiles);
    // Under a causal mask the last queries and the first keys have the most work, so they start first.
    const int64_t first = (keys_own(kTarget) ? within % tiles : tiles - 1 - within % tiles) * kLineLength;
    const Range owners = Range{first, first + kLineLength}.within(unit.count(call, keys_own(kTarget)));
    Sweep<kTarget>(call, unit, owners, states, workspace_of_this_thread()).run();
  };
  if (work * static_cast<double>(call.heads * (call.head_dim + call.v_dim)) >= kWorthThreads) {
    parallel_for(first_task.back(), run_task);
  } else {
    for (int64_t task = 0; task < first_task.back(); ++task) run_task(task);
  }
}

}  // namespace

void compute_on_cpu(const Call& call) {
  std::vector<RowState> states(call.backward ? call.inputs[Role::q].count() / call.head_dim : 0);
  run_pass<Target::out>(call, states);
  if (!call.backward) return;
  run_pass<Target::dq>(call, states);
  run_pass<Target::dk>(call, states);
  run_pass<Target::dv>(call, states);
  for (const Total& total : {call.addend_gradient, call.sink_gradient}) {
    for (int64_t i = 0; i < total.count; ++i) finish_total(total, i);
  }
}

}  // namespace attn::reference
