#pragma once

#include <array>
#include <limits>
#include <vector>

#include "kernels/cpu/job.hpp"
#include "kernels/cpu/simd.hpp"

namespace attn::kernels::cpu {

inline constexpr float kMasked = -std::numeric_limits<float>::infinity();

using PerRow = std::array<float, kTile>;
using TileValues = std::array<float, size_t{kTile} * kTile>;

/// Rows or keys of a sequence, from `begin` up to `end`.
struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

/// One tile of scores and its operands, shared by both passes so that they round alike.
///
/// Tiles are transposed, (key, row): the vector lanes run along the rows, so the softmax needs no sum across
/// lanes, and K and V are used as they lie, with any head size.
class Scores {
 public:
  explicit Scores(const Job& job);

  /// Takes up to kTile rows of Q.
  void load_queries(const Head& of, Range wanted);
  /// The keys that some row sees by the causal edge and the window, from the start of a tile.
  Range visible_keys(const Head& of, Range wanted) const;
  /// Takes up to kTile rows of K and V, and fills `values`.
  void compute(Range wanted);
  /// Sets to 0 the elements of a (key, row) tile that dropout removes.
  void drop(float* tile) const;
  /// Reads the loaded rows of a tensor shaped like Q as a (column, row) matrix.
  void read_transposed(const Rows& tensor, float* matrix);

  Head head{};
  Range rows{}, keys{};
  int64_t width = 0;     ///< The rows, padded to whole vectors.
  std::vector<float> k;  ///< (key, k_pitch). Keys that no row sees are 0 here and in `v`: they may be junk.
  std::vector<float> v;  ///< (key, v_dim)
  int64_t k_pitch;
  TileValues values{};  ///< kMasked where a row does not see a key.
  TileValues slopes{};  ///< Where the job bends the scores, their derivatives.

 private:
  void load_keys();
  void read_key_with_gap(RowIndex index, float* row) const;
  void apply_score_mod();
  void apply_softcap();
  void apply_mask_mod();
  void apply_block_lists();
  void add_alibi();
  void add_bias();
  void apply_band();
  void lose_keys();
  void hide(Range hidden_rows, int64_t key);
  void clear_unseen_keys();

  const Job& job_;
  std::vector<float> q_;  ///< (k_pitch, row)
  std::vector<float> row_;
  PerRow scale_{};
};

}  // namespace attn::kernels::cpu
