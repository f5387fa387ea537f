#pragma once

// What the screen's kernels get. The heads of a call go through in batches, so that its memory is bounded.

#include "reference/call.hpp"
#include "screen/screen.hpp"

namespace attn::screening {

using reference::Call;
using reference::Target;
using reference::Unit;

inline constexpr int kTile = 64;  ///< The owners of four warps, and the streamed rows of a step.
inline constexpr int kBlockRows = 2 * kTile;
inline constexpr int kWidest = 128;

/// A tile is a row of panels. In each, piece c of row r lies at piece c ^ (r % 8), as wgmma reads it.
inline constexpr int kPanelColumns = 64;
inline constexpr int kPieceBytes = 16;
inline constexpr int kPieceColumns = kPieceBytes / 2;
inline constexpr int kRowBytes = 2 * kPanelColumns;
inline constexpr int kPanelBytes = kTile * kRowBytes;

ATTN_HD constexpr int piece_offset(int row, int piece) {
  return piece / 8 * kPanelBytes + row * kRowBytes + (piece % 8 ^ row % 8) * kPieceBytes;
}
ATTN_HD constexpr int tile_bytes(int width) { return kTile * width * 2; }

/// Q and K are the main inputs of their sides, and dO and V their partners.
enum Part : int { kMain, kPartner };
/// The values are exact, in fp16 or bf16. Their squares and sizes are in bf16.
enum Form : int { kValues, kSquares, kSizes, kForms };

/// A Unit. In arrays of two, index 0 is for its queries, and 1 for its keys.
struct Head {
  int sequence, kv_head;
  int first_tile[2];  ///< Within its batch.
};

/// Floats that are not negative, as bits that start at 0 and only rise. A least value is held inverted.
struct HeadFacts {
  uint32_t largest_norm[2][2];  ///< [keys][part]
  uint32_t least_norm[2];
  uint32_t least_delta_share;  ///< Of sum_D over the error of a gap.
  uint32_t doubtful;
};

/// kBlockRows owners.
struct Work {
  int head, first_row;
};

/// What the sweeps of the keys need of a query.
struct alignas(16) QueryFacts {
  float log_sum;  ///< P = 2^(S - log_sum), with S in base 2 too.
  float delta;
  float delta_rss;
  float gap_error;  ///< The screen's own.
};

struct QueryNotes {
  float norm[2];  ///< [part]
  float delta_sum;
};

/// A row of out or the LSE that needs a closer look.
struct Doubt {
  int head, query;
  float floor;  ///< No more than the size below which P underflows.
};

struct Totals {
  double expected_squares, allowance_squares, error_dot_expected;
  uint32_t typical, worst;  ///< The bits of the largest ratios.
};

/// The results that are screened, in the order of Target and then the LSE.
inline constexpr std::array kResults{Role::out, Role::dq, Role::dk, Role::dv, Role::lse};
inline constexpr int kLse = 4;

/// One batch of heads.
struct Job {
  TensorView results[kResults.size()];
  int width;  ///< Of every tile: 64 or 128 columns.
  const Head* heads;
  HeadFacts* head_facts;
  const Work* work[2];  ///< [keys own]
  int blocks[2];
  std::byte* tiles[2][2][kForms];  ///< [keys][part]. Null where no sweep needs them.
  QueryFacts* query_facts;
  QueryNotes* query_notes;
  Doubt* doubts;
  int most_doubts;
  int* doubt_count;  ///< May pass `most_doubts`.
  Totals* totals;    ///< For each of kResults.
};

/// The tables of `call` are in the host's memory.
Screening screen_on_cuda(Device& device, Call call, const Tensors& results, TensorCores cores);

}  // namespace attn::screening
