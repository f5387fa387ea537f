// Copies the inputs into tiles, whatever their strides, pages and dtype, so that a sweep loads each tile
// whole.

#include "screen/launches.cuh"

namespace attn::screening {
namespace {

constexpr int kThreads = 256;

__device__ bool has_whole_pieces(const TensorView& tensor) {
  const auto offsets = reinterpret_cast<uintptr_t>(tensor.data) / 2 | tensor.size[kColumn] |
                       tensor.stride[kBatch] | tensor.stride[kHead] | tensor.stride[kRow];
  return size_of(tensor.dtype) == 2 && tensor.stride[kColumn] == 1 && offsets % kPieceColumns == 0;
}

template <class T>
__device__ uint4 load_piece(const TensorView& tensor, bool whole, Dims at) {
  if (at[kColumn] >= tensor.size[kColumn]) return {};
  if (whole)
    return __ldg(reinterpret_cast<const uint4*>(static_cast<const T*>(tensor.data) + tensor.offset(at)));
  uint4 piece{};
#pragma unroll 1
  for (int i = 0; i < kPieceColumns / 2; ++i) {
    const auto next = [&] {
      const double value = at[kColumn] < tensor.size[kColumn] ? tensor.at(at) : 0;
      ++at[kColumn];
      return static_cast<float>(value);
    };
    const float low = next();
    piece = {piece.y, piece.z, piece.w, pack<T>(low, next())};
  }
  return piece;
}

template <class Change>
__device__ void store_form(std::byte* tiles, int64_t offset, const float (&x)[kPieceColumns], Change change) {
  const auto pair = [&](int i) { return pack<__nv_bfloat16>(change(x[i]), change(x[i + 1])); };
  if (tiles != nullptr) *reinterpret_cast<uint4*>(tiles + offset) = {pair(0), pair(2), pair(4), pair(6)};
}

/// The grid is the blocks of queries and then those of keys, by the two parts.
template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, 3)
    pack_kernel(const __grid_constant__ Call call, const __grid_constant__ Job job) {
  constexpr int kLanes = kWidth / kPieceColumns;
  constexpr int kRowsAtOnce = kThreads / kLanes;
  constexpr int kRounds = kBlockRows / kRowsAtOnce;
  const bool keys = blockIdx.x >= job.blocks[0];
  const int part = static_cast<int>(blockIdx.y);
  std::byte* const* tiles = job.tiles[keys][part];
  if (tiles[kValues] == nullptr) return;
  const Work work = job.work[keys][blockIdx.x - (keys ? job.blocks[0] : 0)];
  const Head head = job.heads[work.head];
  const Unit unit(call, head.sequence, head.kv_head);
  const TensorView& tensor =
      call.inputs[keys ? (part == kMain ? Role::k : Role::v) : (part == kMain ? Role::q : Role::dout)];
  const bool whole = has_whole_pieces(tensor);
  // A row that meets none of the other side may hold anything.
  const Range live = unit.met_by(call, !keys, {0, unit.count(call, !keys)});
  const int piece = static_cast<int>(threadIdx.x) % kLanes;
  const int first = work.first_row + static_cast<int>(threadIdx.x) / kLanes;

  uint4 pieces[kRounds];
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    pieces[i] = {};
    if (!live.contains(first + i * kRowsAtOnce)) continue;
    Dims at = unit.position(call, keys, first + i * kRowsAtOnce);
    at[kColumn] = piece * kPieceColumns;
    pieces[i] = load_piece<T>(tensor, whole, at);
  }
  uint32_t largest = 0;
  uint32_t least = 0;
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const int row = (keys ? head.first_tile[1] : head.first_tile[0]) * kTile + first + i * kRowsAtOnce;
    const int64_t offset = int64_t{row / kTile} * tile_bytes(kWidth) + piece_offset(row % kTile, piece);
    float values[kPieceColumns];
    unpack<T>(values, pieces[i]);
    *reinterpret_cast<uint4*>(tiles[kValues] + offset) = pieces[i];
    store_form(tiles[kSquares], offset, values, [](float x) { return x * x; });
    store_form(tiles[kSizes], offset, values, [](float x) { return fabsf(x); });
    float squares = 0;
#pragma unroll
    for (const float value : values) squares += value * value;
    // A NaN has higher bits than any number, so it stays the largest.
    const float norm = fabsf(sqrtf(sum_of_lanes<kLanes>(squares)));
    largest = max(largest, __float_as_uint(norm));
    if (live.contains(first + i * kRowsAtOnce)) least = max(least, ~__float_as_uint(norm));
    if (!keys && piece == 0) job.query_notes[row].norm[part] = norm;
  }
  largest = __reduce_max_sync(~0U, largest);
  least = __reduce_max_sync(~0U, least);
  if (threadIdx.x % 32 != 0) return;
  HeadFacts& facts = job.head_facts[work.head];
  atomicMax(&facts.largest_norm[keys][part], largest);
  if (part == kMain) atomicMax(&facts.least_norm[keys], least);
}

}  // namespace

void pack_tiles(const Call& call, const Job& job, const Card& card) {
  with_tile_type(call, job, [&](auto element, auto width) {
    pack_kernel<decltype(element), decltype(width)::value>
        <<<dim3(job.blocks[0] + job.blocks[1], 2), kThreads, 0, card.stream>>>(call, job);
  });
  gpu::require(cudaGetLastError(), kDoing);
}

}  // namespace attn::screening
