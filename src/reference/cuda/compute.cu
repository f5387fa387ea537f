// The reference on a GPU: describe the rows, sweep for out, finish its rows, then sweep for the gradients.

#include <algorithm>

#include "core/error.hpp"
#include "device/cuda_api.hpp"
#include "reference/cuda/sums.cuh"

namespace attn::reference::cuda {
namespace {

constexpr const char* kDoing = "starting the reference";

/// Of a row's finite elements.
struct RowSize {
  double squares = 0;
  float largest = 0;

  __device__ void add(float x) {
    const float size = std::abs(x) < std::numeric_limits<float>::infinity() ? std::abs(x) : 0;
    squares += static_cast<double>(size) * size;
    largest = fmaxf(largest, size);
  }
};

/// Four lanes share a row, which is null if nothing may read it.
__device__ RowFacts describe_row(const TensorView& tensor, bool packed, const std::byte* row) {
  const Seat seat;
  const int columns = row == nullptr ? 0 : static_cast<int>(tensor.size[kColumn]);
  RowSize size;
  if (packed) {
#pragma unroll 4
    for (int i = seat.member; i < columns / kPacket; i += 4) {
      const uint4 packet = __ldg(reinterpret_cast<const uint4*>(row) + i);
      float values[kPacket];
      unpack(values, packet, tensor.dtype);
      for (const float value : values) size.add(value);
    }
  } else {
    for (int c = seat.member; c < columns; c += 4) {
      size.add(static_cast<float>(load(row, tensor.dtype, c * tensor.stride[kColumn])));
    }
  }
  const double squares = merge_members(size.squares, [](double a, double b) { return a + b; });
  const float largest = merge_members(size.largest, [](float a, float b) { return fmaxf(a, b); });
  return {row, __double2hiint(std::sqrt(squares)), min(max(__float_as_int(largest) >> 23, 1), 253) - 127};
}

/// Fills the tables. The grid is the tiles of queries, then those of keys.
__global__ void __launch_bounds__(kThreads)
    describe_kernel(const __grid_constant__ Call call, const __grid_constant__ Plan plan) {
  __shared__ alignas(Task) std::byte memory[sizeof(Task)];
  Task& task = reinterpret_cast<Task&>(memory);
  const bool keys = blockIdx.x >= plan.total.tile[0];
  if (threadIdx.x == 0) task = find_task(call, plan, keys, blockIdx.x - (keys ? plan.total.tile[0] : 0));
  __syncthreads();  // All need the task.
  const Unit& unit = task.unit;
  const int64_t number = task.owners.begin + threadIdx.x / 4;
  const bool present = number < task.owners.end;
  const bool writes = present && threadIdx.x % 4 == 0;
  // A row that meets none of the other side may hold anything.
  const Range met = unit.met_by(call, keys, {number, number + 1});
  const bool live = present && met.size() > 0;
  const Dims position = live ? unit.position(call, keys, number) : Dims{};
#pragma unroll 1
  for (int part = 0; part < 2; ++part) {
    const TensorView& tensor = call.inputs[role_of(keys, part)];
    const auto* row =
        static_cast<const std::byte*>(tensor.data) + tensor.offset(position) * size_of(tensor.dtype);
    const RowFacts facts = describe_row(tensor, plan.packed[keys][part], live && tensor ? row : nullptr);
    if (writes) plan.rows[keys][part][task.first_row[keys] + number] = facts;
  }
  if (keys || !writes) return;
  const Query query = unit.query(call, number);
  plan.queries[task.first_row[0] + number] = {static_cast<int>(met.begin),
                                              static_cast<int>(met.end),
                                              static_cast<int>(query.head),
                                              static_cast<int>(query.row),
                                              {.rel = base_rel(call)}};
}

/// Fills Plan::seen. The grid is the tiles of queries, then those of keys.
__global__ void __launch_bounds__(kThreads)
    mask_kernel(const __grid_constant__ Call call, const __grid_constant__ Plan plan) {
  __shared__ alignas(Task) std::byte memory[sizeof(Task)];
  Task& task = reinterpret_cast<Task&>(memory);
  const bool keys = blockIdx.x >= plan.total.tile[0];
  const int64_t tile = blockIdx.x - (keys ? plan.total.tile[0] : 0);
  if (threadIdx.x == 0) task = find_task(call, plan, keys, tile);
  __syncthreads();  // All need the task.
  if (task.seen_row != tile) return;
  const Unit& unit = task.unit;
  const Range met = unit.met_by(call, keys, task.owners);
  const Seat seat;
  for (int64_t word = met.begin / (32 * kTile) + seat.warp; word * 32 * kTile < met.end; word += kWarps) {
    const int64_t first = (word * 32 + seat.lane) * kTile;
    const Range others{greater(first, met.begin), lesser(first + kTile, met.end)};
    Seen seen = Seen::none;
    if (others.size() > 0) {
      seen = seen_in(call.visible, unit.surroundings(call),
                     keys ? unit.block(call, others, task.owners) : unit.block(call, task.owners, others));
    }
    const uint2 bits{__ballot_sync(~0U, seen != Seen::none), __ballot_sync(~0U, seen == Seen::all)};
    if (seat.lane == 0) plan.seen[keys][tile * plan.seen_pitch[keys] + word] = bits;
  }
}

/// Fills Plan::diagonals.
__global__ void __launch_bounds__(kThreads)
    diagonals_kernel(const __grid_constant__ Call call, const __grid_constant__ Plan plan) {
  const DiagonalTable& table = plan.diagonals;
  const int i = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  if (i >= table.count) return;
  const int line = i / table.head_stride;
  const int ahead = i % table.head_stride - table.origin;
  const Pair pair{static_cast<int>(line % call.heads), max(-ahead, 0), max(ahead, 0)};
  Registers<1, false> registers;
  run(
      call.relative.term, Unit(call, line / call.heads, 0).surroundings(call), registers,
      [&](int) { return pair; }, [](int) { return arithmetic::Estimate{}; },
      [&](int, const arithmetic::Estimate& term) {
        table.entries[i] = {call.relative.sign * term.value, term.error};
      });
}

__global__ void __launch_bounds__(kThreads)
    sink_terms_kernel(const __grid_constant__ Call call, const __grid_constant__ Plan plan) {
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i < plan.total.row[0])
    add_sink_term(call, {plan.queries[i].head, plan.queries[i].row}, plan.queries[i].state);
}

__global__ void __launch_bounds__(kThreads)
    totals_kernel(const __grid_constant__ Call call, const __grid_constant__ Plan /*plan*/) {
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i < call.addend_gradient.count) finish_total(call.addend_gradient, i);
  if (i < call.sink_gradient.count) finish_total(call.sink_gradient, i);
}

__device__ double sum_over_warp(double value) {
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(~0U, value, distance);
  return value;
}

/// Merges the splits of one query, and stores its out, its LSE and its state. A warp works together.
__device__ void finish_row(const Call& call, const Plan& plan, const Task& task, int64_t number) {
  const int lane = Seat{}.lane;
  const int64_t index = task.first_row[0] + number;
  const Query query{plan.queries[index].head, plan.queries[index].row};
  const auto partial = [&](int split) -> const PartialRow& {
    return plan.partial_rows[split * plan.total.row[0] + index];
  };
  RowSums total = sink_sums(call, query);
  for (int split = 0; split < plan.splits; ++split) total.add(partial(split).sums);
  const FinishedRow finished(call, task.unit, total);
  const int64_t row = task.unit.result_row(call, false, number);
  const std::byte* dout_row = plan.rows[0][kPartner][index].data;
  const TensorView& dout = call.inputs[Role::dout];

  constexpr int kHeld = kChunk / 32;
  FinishedRow::Delta delta;
  for (int first = lane; first < call.v_dim; first += kChunk) {
    double values[kHeld] = {}, squares[kHeld] = {}, bounds[kHeld] = {}, douts[kHeld] = {};
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (dout_row != nullptr && first + 32 * i < call.v_dim)
        douts[i] = load(dout_row, dout.dtype, (first + 32 * i) * dout.stride[kColumn]);
    }
    for (int split = 0; split < plan.splits; ++split) {
      const double factor = partial(split).sums.factor_to(total.top);
      const double unit = std::scalbn(factor, partial(split).unit);
      const int64_t at = partial_row(call, plan, task, split, number) * call.v_dim + first;
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (first + 32 * i >= call.v_dim) continue;
        values[i] += plan.partial.value[at + 32 * i] * factor;
        squares[i] += (plan.partial.typical[at + 32 * i] + kLostSquares) * unit * unit;
        bounds[i] += (plan.partial.worst[at + 32 * i] + kLostBound) * unit;
      }
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int column = first + 32 * i;
      if (column >= call.v_dim) continue;
      finished.store_out(row * call.v_dim + column, values[i], squares[i], bounds[i], douts[i], delta);
    }
  }
  if (call.backward) {
    delta = {sum_over_warp(delta.value), sum_over_warp(delta.squares), sum_over_warp(delta.sum),
             sum_over_warp(delta.dout_size)};
  }
  if (lane != 0) return;
  finished.store_lse(row);
  if (call.backward) plan.queries[index].state = finished.state(delta);
}

/// The grid is (tiles of queries, parts of a tile).
__global__ void __launch_bounds__(kThreads, 6)
    finish_kernel(const __grid_constant__ Call call, const __grid_constant__ Plan plan) {
  __shared__ alignas(Task) std::byte memory[sizeof(Task)];
  Task& task = reinterpret_cast<Task&>(memory);
  if (threadIdx.x == 0) task = find_task(call, plan, false, blockIdx.x);
  __syncthreads();  // All need the task.
  for (int64_t number = task.owners.begin + blockIdx.y * kWarps + Seat{}.warp; number < task.owners.end;
       number += gridDim.y * kWarps) {
    finish_row(call, plan, task, number);
  }
}

bool is_packed(const TensorView& tensor) {
  if (!tensor) return true;
  const auto whole = [&](int axis) { return tensor.size[axis] <= 1 || tensor.stride[axis] % kPacket == 0; };
  return size_of(tensor.dtype) == 2 && tensor.stride[kColumn] == 1 && tensor.size[kColumn] % kPacket == 0 &&
         reinterpret_cast<uintptr_t>(tensor.data) % sizeof(uint4) == 0 && whole(kBatch) && whole(kHead) &&
         whole(kRow);
}

std::vector<Start> count_tiles(const Call& call) {
  constexpr int64_t kMostRows = int64_t{1} << 30;
  std::vector<Start> starts(1);
  for (const Sequence& sequence : std::span(call.sequences, call.batch)) {
    Start next = starts.back();
    for (const int keys : {0, 1}) {
      const int64_t rows = keys ? sequence.kv_len : sequence.q_len * call.group;
      next.tile[keys] += ceil_div(rows, kTile) * call.kv_heads;
      next.row[keys] += rows * call.kv_heads;
      if (next.row[keys] > kMostRows)
        throw Inconclusive("the GPU reference takes at most 2^30 rows of Q, and of K");
    }
    starts.push_back(next);
  }
  return starts;
}

/// Enough to fill the GPU, while each keeps a few tiles of keys.
int choose_splits(const Call& call, int64_t tiles, int blocks_wanted) {
  constexpr int64_t kLeastKeys = 4 * kTile;
  constexpr int64_t kMostSplits = 128;
  const int64_t longest =
      std::ranges::max(std::span(call.sequences, call.batch), {}, &Sequence::kv_len).kv_len;
  const int64_t blocks = std::max<int64_t>(tiles * ceil_div(call.v_dim, kChunk), 1);
  return static_cast<int>(
      std::clamp<int64_t>(std::min(blocks_wanted / blocks, longest / kLeastKeys), 1, kMostSplits));
}

/// Where P underflows early, as in fp16 and fp8, the error of a key depends on its row's largest score and
/// sum.
bool needs_normalisers(const Call& call) { return call.model.probability_underflow > 0x1p-100; }

bool needs_key_tables(const Call& call, const Plan& plan) {
  return !plan.few_queries || call.backward || needs_normalisers(call);
}

/// Without entries, where there are too many diagonals, or each has too few pairs.
DiagonalTable plan_diagonals(const Call& call) {
  constexpr int64_t kMostEntries = 1 << 24;
  constexpr double kLeastPairsEach = 4;
  int64_t queries = 1;
  int64_t keys = 1;
  double pairs = 0;
  for (const Sequence& s : std::span(call.sequences, call.batch)) {
    queries = std::max(queries, s.q_len);
    keys = std::max(keys, s.kv_len);
    pairs += static_cast<double>(s.q_len * call.heads) * static_cast<double>(s.kv_len);
  }
  const int64_t diagonals = queries + keys - 1;
  const int64_t count = (call.relative.by_sequence ? call.batch : 1) * call.heads * diagonals;
  if (call.relative.term.count == 0 || count > kMostEntries ||
      kLeastPairsEach * static_cast<double>(count) > pairs)
    return {};
  return {.sequence_stride = static_cast<int>(call.relative.by_sequence ? call.heads * diagonals : 0),
          .head_stride = static_cast<int>(diagonals),
          .origin = static_cast<int>(queries - 1),
          .count = static_cast<int>(count)};
}

/// Lays out in one allocation the tables that the kernels fill.
Buffer allocate_tables(Device& device, const Call& call, Plan& plan) {
  const int64_t partial_rows = plan.splits * plan.total.row[0];
  const auto lay_out = [&](uintptr_t next) {
    const auto take = [&]<class T>(T*& table, int64_t count) {
      table = reinterpret_cast<T*>(next);
      next += round_up(std::max<int64_t>(count, 1) * sizeof(T), 256);
    };
    for (int i = 0; i < (needs_key_tables(call, plan) ? 4 : 2); ++i)
      take(plan.rows[i / 2][i % 2], plan.total.row[i / 2]);
    take(plan.queries, plan.total.row[0]);
    take(plan.partial_rows, partial_rows);
    for (int keys = 0; call.visible.count > 0 && keys <= (call.backward ? 1 : 0); ++keys) {
      int64_t longest = 0;
      for (const Sequence& s : std::span(call.sequences, call.batch))
        longest = std::max(longest, keys ? s.q_len * call.group : s.kv_len);
      plan.seen_pitch[keys] = static_cast<int>(ceil_div(longest, 32 * kTile));
      take(plan.seen[keys], plan.total.tile[keys] * plan.seen_pitch[keys]);
    }
    if (plan.diagonals.count > 0) take(plan.diagonals.entries, plan.diagonals.count);
    if (needs_normalisers(call)) take(plan.normalisers, partial_rows);
    if (plan.splits > 1) {
      take(plan.partial.value, partial_rows * call.v_dim);
      take(plan.partial.typical, partial_rows * call.v_dim);
      take(plan.partial.worst, partial_rows * call.v_dim);
    }
    return next;
  };
  Buffer memory = device.allocate(static_cast<int64_t>(lay_out(0)));
  lay_out(reinterpret_cast<uintptr_t>(memory.get()));
  return memory;
}

/// Moves the host's tables to the GPU in one copy. From pageable memory that returns once the bytes are
/// staged, without waiting for the stream.
Buffer upload_tables(Device& device, Call& call, Plan& plan, cudaStream_t stream) {
  std::vector<std::byte> bytes;
  const auto append = [&](const auto* table, int64_t count) {
    const auto more = std::as_bytes(std::span(table, count));
    bytes.insert(bytes.end(), more.begin(), more.end());
    return bytes.size() - more.size();
  };
  const size_t visible = append(call.visible.steps, call.visible.count);  // Steps need the widest alignment.
  const size_t score = append(call.score.steps, call.score.count);
  const size_t relative = append(call.relative.term.steps, call.relative.term.count);
  const size_t tables = append(call.tables.data(), std::ssize(call.tables));
  const size_t starts = append(plan.starts, call.batch + 1);
  const size_t sequences = append(call.sequences, call.batch);
  const size_t block_table =
      append(call.block_table, call.page_size > 0 ? call.batch * call.pages_per_sequence : 0);
  Buffer memory = device.allocate(std::ssize(bytes));
  gpu::require(cudaMemcpyAsync(memory.get(), bytes.data(), bytes.size(), cudaMemcpyHostToDevice, stream),
               kDoing);
  call.visible.steps = reinterpret_cast<const Step*>(memory.get() + visible);
  call.score.steps = reinterpret_cast<const Step*>(memory.get() + score);
  call.relative.term.steps = reinterpret_cast<const Step*>(memory.get() + relative);
  call.tables = {reinterpret_cast<const double*>(memory.get() + tables), call.tables.size()};
  plan.starts = reinterpret_cast<const Start*>(memory.get() + starts);
  call.sequences = reinterpret_cast<const Sequence*>(memory.get() + sequences);
  call.block_table = reinterpret_cast<const int32_t*>(memory.get() + block_table);
  return memory;
}

template <Variant kVariant>
void run_kernels(const Call& call, const Plan& plan, int processors, cudaStream_t stream) {
  const int64_t query_tiles = plan.total.tile[0];
  const int64_t key_tiles = needs_key_tables(call, plan) ? plan.total.tile[1] : 0;
  launch(describe_kernel, dim3(query_tiles + key_tiles), 0, call, plan, stream);
  if (call.visible.count > 0)
    launch(mask_kernel, dim3(query_tiles + (call.backward ? key_tiles : 0)), 0, call, plan, stream);
  launch(diagonals_kernel, dim3(ceil_div(plan.diagonals.count, kThreads)), 0, call, plan, stream);
  if (plan.normalisers != nullptr) Sweeps<kVariant>::find_normalisers(call, plan, stream);
  (plan.few_queries ? sum_out_of_few_queries : Sweeps<kVariant>::sum_out)(call, plan, stream);
  const int parts = query_tiles < 16 * processors ? kTile / kWarps : 1;
  launch(finish_kernel, dim3(query_tiles, parts), 0, call, plan, stream);
  if (call.backward)
    Sweeps<kVariant == Variant::wide ? Variant::general : kVariant>::find_gradients(call, plan, stream);
  if (call.sink_gradient)
    launch(sink_terms_kernel, dim3(ceil_div(plan.total.row[0], kThreads)), 0, call, plan, stream);
  const int64_t totals = std::max(call.addend_gradient.count, call.sink_gradient.count);
  launch(totals_kernel, dim3(ceil_div(totals, kThreads)), 0, call, plan, stream);
}

}  // namespace

bool was_built_with_clusters(Kernel kernel) {
  cudaFuncAttributes attributes{};
  gpu::require(cudaFuncGetAttributes(&attributes, kernel), kDoing);
  return attributes.ptxVersion >= 90;
}

void launch(Kernel kernel, dim3 grid, int shared_bytes, const Call& call, const Plan& plan,
            cudaStream_t stream, int threads, bool clustered) {
  if (grid.x == 0) return;
  if (shared_bytes > 0) {
    gpu::require(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
                 kDoing);
  }
  cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {1, grid.y, 1};
  const cudaLaunchConfig_t config{grid,   dim3(threads), static_cast<size_t>(shared_bytes),
                                  stream, &cluster,      clustered ? 1U : 0U};
  gpu::require(cudaLaunchKernelEx(&config, kernel, call, plan), kDoing);
}

}  // namespace attn::reference::cuda

namespace attn::reference {

void compute_on_cuda(Device& device, Call call) {
  using namespace cuda;
  if (call.batch == 0) return;
  const gpu::InContext scope(gpu::primary_context(device.id().index));
  const int processors = gpu::attribute(cudaDevAttrMultiProcessorCount, device.id().index);
  const std::vector<Start> starts = count_tiles(call);
  Plan plan{.starts = starts.data(),
            .total = starts.back(),
            .diagonals = plan_diagonals(call),
            .partial = call.out};
  if (plan.diagonals.count > 0) call.score = {};
  bool packed = !call.inputs[Role::dropout_keep] && !call.addend_gradient;
  for (int i = 0; i < 4; ++i)
    packed &= plan.packed[i / 2][i % 2] = is_packed(call.inputs[role_of(i / 2, i % 2)]);
  const bool lean = packed && call.head_dim <= kChunk && call.v_dim <= kChunk;
  plan.few_queries = lean && call.plain &&
                     std::ranges::all_of(std::span(call.sequences, call.batch), [&](const Sequence& s) {
                       return s.q_len * call.group <= kFewQueries;
                     });
  plan.splits = choose_splits(call, plan.total.tile[0], (plan.few_queries ? 16 : 4) * processors);
  const Buffer memory = allocate_tables(device, call, plan);
  const auto stream = static_cast<cudaStream_t>(device.stream());
  const Buffer uploaded = upload_tables(device, call, plan, stream);
  if (lean && !call.plain) return run_kernels<Variant::scored>(call, plan, processors, stream);
  if (lean && std::max(call.head_dim, call.v_dim) <= kChunk / 2)
    return run_kernels<Variant::narrow>(call, plan, processors, stream);
  if (lean) return run_kernels<Variant::lean>(call, plan, processors, stream);
  const bool wide = packed && call.plain && call.head_dim <= kWidestKey && call.v_dim <= kWidestValue;
  (wide ? run_kernels<Variant::wide> : run_kernels<Variant::general>)(call, plan, processors, stream);
}

}  // namespace attn::reference
