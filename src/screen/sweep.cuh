#pragma once

// One result's sweep, as in the reference: owner rows meet the rows of the other side, turn their scores into
// weights, and add up weights @ operand. Registers hold two such sums at a time, so it goes in stages:
//
//   mean    P @ K, for dq alone
//   values  the two halves of each weight, times the operand
//   errors  the squares of the kernel's errors, and the sizes of the screen's own

#include "screen/owners.cuh"
#include "screen/ring.cuh"

namespace attn::screening {

enum class Stage { mean, values, errors };

struct BlockState {
  RingState rings[3];  ///< For each stage.
  uint64_t owners_full;
  alignas(Task) std::byte task[sizeof(Task)];
};

inline constexpr int kSwizzleBytes = 8 * kRowBytes;

__device__ inline float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <class Cores, Target kPass, class T, int kWidth>
class Sweep {
  static constexpr bool kKeysOwn = keys_own(kPass);
  static constexpr bool kByGap = weighs_by_ds(kPass);
  static constexpr int kOthers = kKeysOwn ? 0 : 1;
  static constexpr int kFactors = kByGap ? 2 : 1;
  static constexpr int kOperand = kByGap ? kMain : kPartner;
  static constexpr int kTileBytes = tile_bytes(kWidth);
  static constexpr int kPairs = Fragment<kTile>::kCount;
  static constexpr int kElements = Fragment<kWidth>::kCount;
  static constexpr float kLifted = 1 << Halves<T>::kLift;

  /// The other side's main input, its partner, and then the operand's squares and sizes.
  template <Stage kStage>
  using RingFor = Ring<Cores, kTileBytes,
                       kStage == Stage::errors ? kFactors + 2 : (kStage == Stage::mean ? 1 : 2), kKeysOwn>;

 public:
  /// Where registers allow, one tile's weights are worked out while the last one's are multiplied.
  static constexpr bool kOverlaps = Cores::kOverlaps && !kByGap;
  static constexpr int kOwnerBytes = kFactors * kTileBytes;  ///< For each four warps.
  static constexpr int kLeastRingBytes = (kOverlaps ? 2 : 1) * RingFor<Stage::errors>::kBufferBytes;

  __device__ Sweep(const Call& call, const Job& job, BlockState& state, uint32_t memory, int bytes)
      : call_(call),
        job_(job),
        state_(state),
        task_(reinterpret_cast<const Task&>(state.task)),
        owners_(call, job, task_),
        memory_(memory),
        bytes_(bytes) {
    scale_ = static_cast<float>(task_.unit.scale * reference::kLog2E);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Range met = owners_.met(half);
      first_[half] = static_cast<int>(met.begin) - task_.first_step * kTile;
      count_[half] = static_cast<int>(met.size());
      if constexpr (kPass == Target::dq) {
        rows_[half].log_sum = owners_.facts(half).log_sum;
        delta_[half] = owners_.facts(half).delta;
      }
    }
  }

  __device__ __forceinline__ void run() {
    // An offset of 0 that the compiler cannot know keeps these in local memory.
    float parked[(kPass == Target::dq ? 2 : 1) * kElements];
    float* const values = parked + (bytes_ >> 30);
    float* const mean_keys = values + kElements;
    if (task_.steps > 0) load_owners();
    if constexpr (kPass == Target::dq) {
      const Fragment<kWidth> sum = sum_mean_keys();
#pragma unroll
      for (int i = 0; i < kElements; ++i) mean_keys[i] = sum.at[i] / kLifted;
    }
    const Fragment<kWidth> sum = sum_values();
#pragma unroll
    for (int i = 0; i < kElements; ++i) values[i] = sum.at[i];
    Fragment<kWidth> squares = {}, sizes = {};
    sum_errors(squares, sizes);
    asm volatile("" ::"l"(values) : "memory");
    owners_.judge(rows_, [&](int i) {
      return ElementSums{values[i], squares.at[i], sizes.at[i], kPass == Target::dq ? mean_keys[i] : 0};
    });
  }

 private:
  __device__ int owner_bytes() const { return static_cast<int>(blockDim.x) / 128 * kOwnerBytes; }

  __device__ void load_owners() const {
    if (threadIdx.x / 32 != blockDim.x / 32 - 1) return;
    const uint32_t barrier = shared_address(&state_.owners_full);
    const int64_t first = task_.first_tile[1 - kOthers] + task_.first_row / kTile;
    Cores::begin_loads(barrier, owner_bytes());
    for (int i = 0; i < owner_bytes() / kTileBytes; ++i) {
      Cores::load(memory_ + i * kTileBytes,
                  job_.tiles[1 - kOthers][i % kFactors][kValues] + (first + i / kFactors) * kTileBytes,
                  kTileBytes, barrier);
    }
    Cores::end_loads(barrier);
  }

  template <Stage kStage>
  __device__ RingFor<kStage> open_ring() const {
    const auto& tiles = job_.tiles[kOthers];
    typename RingFor<kStage>::Sources sources{{tiles[kMain][kValues]}, job_.query_facts};
    if constexpr (kStage != Stage::mean) sources.tiles[1] = tiles[kPartner][kValues];
    if constexpr (kStage == Stage::errors) {
      sources.tiles[kFactors] = tiles[kOperand][kSquares];
      sources.tiles[kFactors + 1] = tiles[kOperand][kSizes];
    }
    __syncthreads();  // The last stage has left the ring's memory.
    return {state_.rings[static_cast<int>(kStage)],
            memory_ + owner_bytes(),
            bytes_ - owner_bytes(),
            sources,
            task_.first_tile[kOthers] + task_.first_step,
            task_.steps};
  }

  __device__ __forceinline__ void hide(Fragment<kTile>& scores, int step) const {
    const int ahead[] = {step * kTile - first_[0], step * kTile - first_[1]};
    if (min(ahead[0], ahead[1]) >= 0 && ahead[0] + kTile <= count_[0] && ahead[1] + kTile <= count_[1])
      return;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const int half = scores.half_of(i);
      if (static_cast<uint32_t>(ahead[half] + scores.column_of(i)) >= count_[half]) scores.at[i] = -INFINITY;
    }
  }

  /// For each tile: weigh(scores, products, facts) may run early. Then round(scores, products) fills the
  /// weights, multiply(tile) starts their products, and added() follows when those are done.
  template <Stage kStage, class Weigh, class Round, class Multiply, class Added>
  __device__ __forceinline__ void stream(const Weigh& weigh, const Round& round, const Multiply& multiply,
                                         const Added& added) {
    const RingFor<kStage> ring = open_ring<kStage>();
    using Place = typename RingFor<kStage>::Place;
    const int steps = uniform(task_.steps);
    if (steps == 0) return;
    constexpr bool kHasProducts = kByGap && kStage != Stage::mean;
    Fragment<kTile> scores = {}, products = {};
    const auto start_scores = [&](const Place& place) {
      ring.await(place);
      const uint32_t owners = uniform(memory_ + threadIdx.x / 128 * kOwnerBytes);
      const uint32_t others = uniform(ring.tile(place, 0));
      scores.pin();
      if constexpr (kHasProducts) products.pin();
      Cores::begin_products();
      Cores::template multiply_rows<T, kWidth>(scores, owners, others);
      if constexpr (kHasProducts)
        Cores::template multiply_rows<T, kWidth>(products, owners + kTileBytes, others + kTileBytes);
      Cores::commit_products();
    };
    const auto finish_scores = [&](const Place& place) {
      scores.pin();
      if constexpr (kHasProducts) products.pin();
      hide(scores, place.step);
      weigh(scores, products, ring.facts(place));
    };
    const auto start_sums = [&](const Place& place) {
      const uint32_t first = uniform(ring.tile(place, 0));
      multiply([&](int which) { return first + which * kTileBytes; });
      Cores::commit_products();
    };
    const auto finish_sums = [&](const Place& place) {
      Cores::template await_products<0>();
      ring.leave(place);
      added();
    };

    await_phase(shared_address(&state_.owners_full), 0);
    Place place;
    if constexpr (kOverlaps) {
      start_scores(place);
      Cores::template await_products<0>();
      finish_scores(place);
      round(scores, products);
#pragma unroll 1
      for (Place next = ring.after(place); next.step < steps; place = next, next = ring.after(next)) {
        start_scores(next);
        start_sums(place);
        Cores::template await_products<1>();
        finish_scores(next);
        scores.pin();
        ring.template await<false>(
            next);  // Its loop keeps ptxas from moving the next wait above the weights.
        finish_sums(place);
        round(scores, products);
      }
      start_sums(place);
      finish_sums(place);
    } else {
#pragma unroll 1
      for (; place.step < steps; place = ring.after(place)) {
        start_scores(place);
        Cores::template await_products<0>();
        finish_scores(place);
        round(scores, products);
        start_sums(place);
        finish_sums(place);
      }
    }
  }

  /// Of the query in pair i.
  __device__ __forceinline__ QueryFacts facts_of(int i, const QueryFacts* streamed) const {
    const int half = Fragment<kTile>::half_of(i);
    return kKeysOwn ? streamed[Fragment<kTile>::column_of(i)] : QueryFacts{rows_[half].log_sum, delta_[half]};
  }
  __device__ __forceinline__ float probability(float score, const QueryFacts& query) const {
    return exp2_fast(fmaf(score, scale_, -query.log_sum));
  }

  __device__ __forceinline__ Fragment<kWidth> sum_mean_keys() {
    Fragment<kWidth> sum = {};
    Weights weights;
    stream<Stage::mean>(
        [&](Fragment<kTile>& scores, auto&, const QueryFacts* streamed) {
#pragma unroll
          for (int i = 0; i < kPairs; ++i)
            scores.at[i] = kLifted * probability(scores.at[i], facts_of(i, streamed));
        },
        [&](const Fragment<kTile>& p, auto&) {
#pragma unroll
          for (int i = 0; i < kPairs / 2; ++i) weights[i] = pack<T>(p.at[2 * i], p.at[2 * i + 1]);
        },
        [&](const auto& tile) {
          sum.pin();
          Cores::begin_products();
          Cores::template multiply_weights<T>(sum, weights, tile(kMain), true);
        },
        [&] { sum.pin(); });
    return sum;
  }

  /// The shift is whole, so that raising it scales the sums exactly.
  struct Softmax {
    float shift[2] = {-0x1p100F, -0x1p100F}, sum[2] = {}, shrink[2] = {};

    __device__ __forceinline__ void add(Fragment<kTile>& scores, float scale) {
      float top[] = {-INFINITY, -INFINITY}, more[2] = {};
#pragma unroll
      for (int i = 0; i < kPairs; ++i) top[scores.half_of(i)] = fmaxf(top[scores.half_of(i)], scores.at[i]);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        top[half] = fmaxf(top[half], __shfl_xor_sync(~0U, top[half], 1));
        top[half] = fmaxf(top[half], __shfl_xor_sync(~0U, top[half], 2));
        const float raised = fmaxf(shift[half], ceilf(top[half] * scale) - Halves<T>::kLift);
        shrink[half] = __int_as_float((127 + static_cast<int>(fmaxf(shift[half] - raised, -127))) << 23);
        shift[half] = raised;
      }
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        scores.at[i] = exp2_fast(fmaf(scores.at[i], scale, -shift[scores.half_of(i)]));
        more[scores.half_of(i)] += scores.at[i];
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) sum[half] = fmaf(sum[half], shrink[half], more[half]);
    }
  };

  /// Each tile is summed apart, in `part`, and added with rounding to nearest.
  __device__ __forceinline__ Fragment<kWidth> sum_values() {
    Fragment<kWidth> total = {}, part = {};
    Weights high, low;
    Softmax softmax;
    float shrink[] = {1, 1};
    float lift[] = {1, 1};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if constexpr (kIsHalf<T> && kPass != Target::out)
        lift[half] = kLifted / fmaxf(owners_.largest_weight(half), 0x1p-60F);
      rows_[half].normaliser = 1 / lift[half];
    }
    stream<Stage::values>(
        [&](Fragment<kTile>& scores, const Fragment<kTile>& products, const QueryFacts* streamed) {
          if constexpr (kPass == Target::out) return softmax.add(scores, scale_);
          float residue[2] = {}, sizes[2] = {};
#pragma unroll
          for (int i = 0; i < kPairs; ++i) {
            const int half = scores.half_of(i);
            const QueryFacts query = facts_of(i, streamed);
            const float weight =
                probability(scores.at[i], query) * (kByGap ? products.at[i] - query.delta : 1);
            residue[half] += weight, sizes[half] += fabsf(weight);
            scores.at[i] = weight * lift[half];
          }
#pragma unroll
          for (int half = 0; half < 2 && kPass == Target::dq; ++half)
            rows_[half].residue += residue[half], rows_[half].gradient_sizes += sizes[half];
        },
        [&](const Fragment<kTile>& weights, auto&) {
#pragma unroll
          for (int i = 0; i < kPairs / 2; ++i) {
            high[i] = pack<T>(weights.at[2 * i], weights.at[2 * i + 1]);
            const float2 rounded = unpack<T>(high[i]);
            low[i] = pack<T>(weights.at[2 * i] - rounded.x, weights.at[2 * i + 1] - rounded.y);
          }
          if constexpr (kPass == Target::out) shrink[0] = softmax.shrink[0], shrink[1] = softmax.shrink[1];
        },
        [&](const auto& tile) {
          part.pin();
          Cores::begin_products();
          Cores::template multiply_weights<T>(part, low, tile(kOperand), false);
          Cores::template multiply_weights<T>(part, high, tile(kOperand), true);
        },
        [&] {
          part.pin();
#pragma unroll
          for (int i = 0; i < kElements; ++i)
            total.at[i] = fmaf(total.at[i], shrink[total.half_of(i)], part.at[i]);
        });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      RowSums& row = rows_[half];
      row.floor = static_cast<float>(call_.model.probability_underflow);
      row.residue = sum_of_lanes<4>(row.residue);
      row.gradient_sizes = sum_of_lanes<4>(row.gradient_sizes);
      if constexpr (kPass != Target::out) continue;
      const float sum = sum_of_lanes<4>(softmax.sum[half]);
      row.normaliser = count_[half] > 0 ? 1 / sum : 0;
      row.log_sum = count_[half] > 0 ? softmax.shift[half] + Halves<T>::kLift + log2f(sum / kLifted) : 0;
      if (call_.is_scaled) row.floor *= row.normaliser / 2;
    }
    return total;
  }

  /// In the passes that weigh by P, the sums leave out the factors `rel` and `weight` of the row's Bounds.
  __device__ __forceinline__ void sum_errors(Fragment<kWidth>& squares, Fragment<kWidth>& sizes) {
    Weights kernels, ours;
    float rel[2], weight[2], gap_error[2] = {}, product_error[2] = {}, delta_rss[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Bounds bounds = owners_.bounds(half);
      rel[half] = kByGap ? bounds.rel : 1 / bounds.rel;
      weight[half] = bounds.weight;
      if constexpr (kPass != Target::dq) continue;
      product_error[half] = owners_.product_error(half);
      gap_error[half] =
          product_error[half] + fabsf(rows_[half].residue) + owners_.delta_error(half, rows_[half]);
      delta_rss[half] = owners_.facts(half).delta_rss * static_cast<float>(reference::kMeanKeyRoundoff);
    }
    const auto gradient_floor = static_cast<float>(call_.gradient_floor);
    const bool underflows = kIsHalf<T> || (kPass == Target::out && call_.is_scaled);
    const auto error_of = [&](float p, int i) {
      const int half = Fragment<kTile>::half_of(i);
      return fmaf(fminf(p, rows_[half].floor), rel[half], p);
    };
    stream<Stage::errors>(
        [&](Fragment<kTile>& scores, Fragment<kTile>& products, const QueryFacts* streamed) {
#pragma unroll
          for (int i = 0; i < kPairs; ++i) {
            const int half = scores.half_of(i);
            const QueryFacts query = facts_of(i, streamed);
            const float p = scores.at[i] = probability(scores.at[i], query);
            if constexpr (!kByGap) continue;
            const float gap = fabsf(products.at[i] - query.delta);
            const float least_gap = fmaxf(gap - (kKeysOwn ? query.gap_error : gap_error[half]), 0);
            float f = p * fmaf(rel[half], least_gap, kKeysOwn ? query.delta_rss : delta_rss[half]);
            if (kIsHalf<T>)
              f += fminf(p, rows_[half].floor) * least_gap + fminf(p * least_gap, gradient_floor);
            products.at[i] = f;
            scores.at[i] = p * fmaf(weight[half], gap, kKeysOwn ? query.gap_error : product_error[half]);
          }
        },
        [&](const Fragment<kTile>& own, const Fragment<kTile>& f) {
          using Rough = __nv_bfloat16;
#pragma unroll
          for (int i = 0; i < kPairs / 2; ++i) {
            kernels[i] = ours[i] = pack<Rough>(own.at[2 * i], own.at[2 * i + 1]);
            if constexpr (kByGap) kernels[i] = pack<Rough>(f.at[2 * i], f.at[2 * i + 1]);
          }
          if (!kByGap && underflows) {
#pragma unroll
            for (int i = 0; i < kPairs; i += 2)
              kernels[i / 2] = pack<Rough>(error_of(own.at[i], i), error_of(own.at[i + 1], i));
          }
#pragma unroll
          for (int i = 0; i < kPairs / 2; ++i)
            asm("fma.rn.bf16x2 %0, %0, %0, %1;" : "+r"(kernels[i]) : "r"(0));
          if (kPass == Target::out && job_.results[kLse]) {
#pragma unroll
            for (int i = 0; i < kPairs / 2; ++i) {
              const float2 both = unpack<Rough>(kernels[i]);
              rows_[i % 2].error_squares += both.x + both.y;
            }
          }
        },
        [&](const auto& tile) {
          squares.pin();
          sizes.pin();
          Cores::begin_products();
          Cores::template multiply_weights<__nv_bfloat16>(squares, kernels, tile(kFactors), true);
          Cores::template multiply_weights<__nv_bfloat16>(sizes, ours, tile(kFactors + 1), true);
        },
        [&] { squares.pin(), sizes.pin(); });
#pragma unroll
    for (RowSums& row : rows_) row.error_squares = sum_of_lanes<4>(row.error_squares);
  }

  const Call& call_;
  const Job& job_;
  BlockState& state_;
  const Task& task_;
  Owners<kPass, T, kWidth> owners_;
  uint32_t memory_;
  int bytes_;
  float scale_;
  int first_[2], count_[2];  ///< The rows that each owner meets, from the sweep's first.
  float delta_[2] = {};
  RowSums rows_[2];
};

template <class Cores, Target kPass, class T, int kWidth>
__global__ void __launch_bounds__(2 * kBlockRows, 1)
    sweep_kernel(const __grid_constant__ Call call, const __grid_constant__ Job job, int bytes) {
  extern __shared__ uint4 memory[];
  __shared__ BlockState state;
  const auto start = [](uint64_t& barrier) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "n"(Cores::kArrivals)
                 : "memory");
  };
  if (threadIdx.x == 0) reinterpret_cast<Task&>(state.task) = Task::of(call, job, keys_own(kPass));
  if (threadIdx.x == 32) {
    for (RingState& ring : state.rings) {
      for (int i = 0; i < kMostBuffers; ++i) start(ring.full[i]), ring.departures[i] = 0;
    }
    start(state.owners_full);
    Cores::publish_barriers();
  }
  __syncthreads();  // All need the task and the barriers.
  const auto aligned = static_cast<uint32_t>(round_up(shared_address(memory), kSwizzleBytes));
  Sweep<Cores, kPass, T, kWidth>(call, job, state, aligned, bytes).run();
}

template <class Cores, Target kPass>
void launch_pass(const Call& call, const Job& job, const Card& card) {
  with_tile_type(call, job, [&](auto element, auto width) {
    using Pass = Sweep<Cores, kPass, decltype(element), decltype(width)::value>;
    const auto kernel = sweep_kernel<Cores, kPass, decltype(element), decltype(width)::value>;
    const int asked = card.shared_bytes - static_cast<int>(round_up(sizeof(BlockState), 128));
    const int bytes = asked - kSwizzleBytes;
    // Cards with 99 KiB have room for only half of a block's owners.
    const int halves = 2 * Pass::kOwnerBytes + Pass::kLeastRingBytes <= bytes ? 1 : 2;
    gpu::require(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, asked), kDoing);
    kernel<<<job.blocks[keys_own(kPass)] * halves, 2 * kBlockRows / halves, asked, card.stream>>>(call, job,
                                                                                                  bytes);
  });
  gpu::require(cudaGetLastError(), kDoing);
}

template <class Cores>
void launch_sweep(Target pass, const Call& call, const Job& job, const Card& card) {
  if (job.blocks[keys_own(pass)] == 0) return;
  constexpr std::array kLaunches{launch_pass<Cores, Target::out>, launch_pass<Cores, Target::dq>,
                                 launch_pass<Cores, Target::dk>, launch_pass<Cores, Target::dv>};
  kLaunches[static_cast<int>(pass)](call, job, card);
}

}  // namespace attn::screening
