// The out pass for a few queries on many keys. A tile of 32 owners would be mostly empty, so here the keys
// and the columns of V take the long side of each product, straight from global memory, and the errors are
// summed in fp64 like the values.

#include "reference/cuda/sums.cuh"

namespace attn::reference::cuda {
namespace {

constexpr int kStep = 64;  ///< Keys at a time: 16 for each warp.
enum Kind : int { kValues, kSquares, kBounds, kKinds };

struct DecodeShared {
  Task task;
  double q[kChunk / 4][32];            ///< As the right factors that the lanes will read.
  const std::byte* rows[2][2][kStep];  ///< [parity of the step][part][key]. Null past the end.
  double tops[kWarps][kFewQueries];
  int units[kFewQueries];
  union {
    double weights[kKinds][kStep][kFewQueries + 4];  ///< The padding spreads a factor over all banks.
    RowSums row_sums[kThreads / 4][kFewQueries];
  };
};

/// A thread serves queries 2 * member + j. It scores keys 16 * warp + group + 8h of a step, and sums the four
/// columns from column() on.
class Decoder {
 public:
  __device__ Decoder(const Call& call, const Plan& plan, DecodeShared& shared)
      : call_(call), plan_(plan), s_(shared), task_(shared.task) {
    if (threadIdx.x == 0) s_.task = find_task(call, plan, false, blockIdx.x);
    if (threadIdx.x < kFewQueries) s_.units[threadIdx.x] = Level::kLowestUnit;
    __syncthreads();  // All need the task.
    const Range met = task_.unit.met_by(call, false, task_.owners);
    const int64_t share = ceil_div(ceil_div(met.size(), kStep), plan.splits) * kStep;
    first_ = static_cast<int>(lesser(met.begin + blockIdx.y * share, met.end));
    end_ = static_cast<int>(lesser(first_ + share, met.end));
    load_queries();
    locate(first_, 0);
  }

  __device__ void run() {
    for (int parity = 0; first_ < end_; first_ += kStep, parity ^= 1) {
      __syncthreads();  // All read where the rows lie, and the new weights overwrite the old.
      uint4 keys[2][4];
      uint2 values[kStep / 4];
      fetch(s_.rows[parity], keys, values);
      locate(first_ + kStep, parity ^ 1);
      Score scores[4];
      find_scores(keys, scores);
      follow(scores);
      weigh(scores);
      __syncthreads();  // Each warp reads the weights of all keys.
      add(values);
    }
    store();
  }

 private:
  __device__ int query(int j) const { return 2 * seat_.member + j; }
  __device__ int key(int h) const { return 16 * seat_.warp + seat_.group + 8 * h; }
  __device__ int column() const { return 32 * seat_.warp + 4 * seat_.group; }

  __device__ void load_queries() {
    const RowFacts* rows = plan_.rows[0][kMain] + task_.first_row[0];
    const std::byte* row = seat_.group < task_.owners.end ? rows[seat_.group].data : nullptr;
    float x[kPacket];
    unpack(x, packet_at(row, seat_.warp * kStrip + seat_.member * kPacket, call_.head_dim),
           call_.inputs[Role::q].dtype);
#pragma unroll
    for (int c = 0; c < kPacket; ++c) s_.q[seat_.warp * kPacket + c][seat_.lane] = x[c];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      if (query(j) >= task_.owners.end) continue;
      const QueryFacts& facts = plan_.queries[task_.first_row[0] + query(j)];
      const RowSums known = known_sums(call_, plan_, task_, query(j), facts);
      queries_[j] = {facts.first_key, facts.end_key, facts.state.rel, probability_floor(call_, known.p),
                     call_.model.product * std::abs(task_.unit.scale) * rows[query(j)].norm()};
      row_sums_[j].top = known.top;
    }
  }

  __device__ void locate(int first, int parity) {
    const int part = threadIdx.x / kStep;
    const int slot = threadIdx.x % kStep;
    const TensorView& tensor = call_.inputs[role_of(true, part)];
    const std::byte* row = nullptr;
    if (first + slot < end_) {
      row = static_cast<const std::byte*>(tensor.data) +
            tensor.offset(task_.unit.position(call_, first + slot)) * sizeof(uint16_t);
    }
    s_.rows[parity][part][slot] = row;
  }

  __device__ void fetch(const std::byte* const (&rows)[2][kStep], uint4 (&keys)[2][4],
                        uint2 (&values)[kStep / 4]) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      keys[i / 4][i % 4] =
          packet_at(rows[kMain][key(i / 4)], i % 4 * kStrip + seat_.member * kPacket, call_.head_dim);
    }
#pragma unroll
    for (int i = 0; i < kStep / 4; ++i)
      values[i] = packet_at<uint2>(rows[kPartner][4 * i + seat_.member], column(), call_.v_dim);
  }

  /// scores[2h + j]
  __device__ void find_scores(const uint4 (&keys)[2][4], Score (&scores)[4]) const {
    double dots[4] = {};
    double squares[2] = {};
#pragma unroll
    for (int strip = 0; strip < 4; ++strip) {
      float x[2][kPacket];
      unpack(x[0], keys[0][strip], call_.inputs[Role::k].dtype);
      unpack(x[1], keys[1][strip], call_.inputs[Role::k].dtype);
#pragma unroll
      for (int c = 0; c < kPacket; ++c) {
        const double a[] = {x[0][c], x[1][c]};
        multiply_add(dots, a, s_.q[strip * kPacket + c][seat_.lane]);
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          if (isfinite(x[h][c])) squares[h] += a[h] * a[h];
        }
      }
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const double norm = std::sqrt(merge_members(squares[h], [](double a, double b) { return a + b; }));
      const int number = first_ + key(h);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const bool seen = number >= queries_[j].first_key && number < min(queries_[j].end_key, end_);
        scores[2 * h + j] =
            plain_score(dots[2 * h + j] * task_.unit.scale, queries_[j].dot_error * norm, seen);
      }
    }
  }

  /// Brings the sums to the largest score so far.
  __device__ void follow(const Score (&scores)[4]) {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      double top = greater(scores[j].value, greater(scores[2 + j].value, row_sums_[j].top));
      for (int distance = 4; distance < 32; distance *= 2)
        top = greater(top, __shfl_xor_sync(~0U, top, distance));
      if (seat_.group == 0) s_.tops[seat_.warp][query(j)] = top;
    }
    __syncthreads();  // All warps need the same shift.
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      double top = -kInfinity;
      for (const auto& tops : s_.tops) top = greater(tops[query(j)], top);
      if (top == row_sums_[j].top) continue;
      const double factor = row_sums_[j].factor_to(top);
      row_sums_[j].scale(factor);
      row_sums_[j].top = top;
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        sum(kValues, c, j) *= factor;
        sum(kSquares, c, j) *= factor * factor;
        sum(kBounds, c, j) *= factor;
      }
    }
  }

  __device__ void weigh(const Score (&scores)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int j = i % 2;
      const double p = exp_negative(scores[i].value - shift_for(row_sums_[j].top));
      const double error = probability_error(p, queries_[j].rel + scores[i].error, queries_[j].floor);
      row_sums_[j].add_key(p, scores[i].error, error, call_.model.probability_underflow);
      const Weight weight = weigh_probability(p, error, scores[i], call_.model.one_sided_sum);
      s_.weights[kValues][key(i / 2)][query(j)] = weight.value;
      s_.weights[kSquares][key(i / 2)][query(j)] = weight.random * weight.random;
      s_.weights[kBounds][key(i / 2)][query(j)] = weight.bound;
    }
  }

  __device__ void add(const uint2 (&values)[kStep / 4]) {
#pragma unroll
    for (int i = 0; i < kStep / 4; ++i) {
      float x[kPacket];
      unpack(x, {values[i].x, values[i].y, 0, 0}, call_.inputs[Role::v].dtype);
      const auto weight = [&](int kind) { return s_.weights[kind][4 * i + seat_.member][seat_.group]; };
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        const double a = x[2 * m];
        const double b = x[2 * m + 1];
        multiply_add(sums_[kValues][m], {a, b}, weight(kValues));
        multiply_add(sums_[kSquares][m], {a * a, b * b}, weight(kSquares));
        multiply_add(sums_[kBounds][m], {std::abs(a), std::abs(b)}, weight(kBounds));
      }
    }
  }

  __device__ double& sum(int kind, int c, int j) { return sums_[kind][c / 2][c % 2 * 2 + j]; }

  __device__ void store() {
    constexpr int kLargestBound = 40;  // As a power of two, in the row's unit.
    __syncthreads();                   // The row sums overwrite the weights.
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      s_.row_sums[threadIdx.x / 4][query(j)] = row_sums_[j];
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const double bound = sum(kBounds, c, j);
        if (bound > 0 && bound < kInfinity) atomicMax(&s_.units[query(j)], std::ilogb(bound) - kLargestBound);
      }
    }
    __syncthreads();  // All read the units.
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int c = i / 2;
      const int j = i % 2;
      if (query(j) >= task_.owners.end || column() >= call_.v_dim) continue;
      const int64_t at = partial_row(call_, plan_, task_, blockIdx.y, query(j)) * call_.v_dim + column() + c;
      const double inverse_unit = std::scalbn(1.0, -s_.units[query(j)]);
      plan_.partial.value[at] = sum(kValues, c, j);
      plan_.partial.typical[at] = static_cast<float>(sum(kSquares, c, j) * inverse_unit * inverse_unit);
      plan_.partial.worst[at] = static_cast<float>(sum(kBounds, c, j) * inverse_unit);
    }
    if (threadIdx.x >= task_.owners.end) return;
    RowSums total;
#pragma unroll 1
    for (const auto& holder : s_.row_sums) total.add(holder[threadIdx.x]);
    plan_.partial_rows[blockIdx.y * plan_.total.row[0] + task_.first_row[0] + threadIdx.x] = {
        total, s_.units[threadIdx.x]};
  }

  struct Owner {
    int first_key, end_key;
    double rel, floor;
    double dot_error;  ///< For a key of norm 1.
  };

  const Call& call_;
  const Plan& plan_;
  DecodeShared& s_;
  const Task& task_;
  Seat seat_;
  int first_, end_;  ///< The keys that are left.
  Owner queries_[2] = {};
  RowSums row_sums_[2];
  double sums_[kKinds][2][4] = {};
};

/// The grid is (units, splits).
__global__ void __launch_bounds__(kThreads, 2)
    decode_kernel(const __grid_constant__ Call call, const __grid_constant__ Plan plan) {
  extern __shared__ uint4 memory[];
  Decoder(call, plan, *reinterpret_cast<DecodeShared*>(memory)).run();
}

}  // namespace

void sum_out_of_few_queries(const Call& call, const Plan& plan, cudaStream_t stream) {
  launch(decode_kernel, dim3(plan.total.tile[0], plan.splits), sizeof(DecodeShared), call, plan, stream);
}

}  // namespace attn::reference::cuda
