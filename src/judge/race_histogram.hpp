#pragma once

#include "trial/finding.hpp"

namespace attn {

/// Where the wrong runs of a race went wrong.
class RaceHistogram {
 public:
  /// Flags for each (batch, head, row) of a tensor of this size, and for each column.
  void add(const Dims& size, const std::vector<uint8_t>& rows, const std::vector<uint8_t>& columns);
  /// Heads, blocks of rows, and any period that points at a tile or a warp.
  std::vector<Note> describe() const;

 private:
  Dims size_{};
  int64_t runs_ = 0;
  std::vector<int64_t> by_head_;
  std::vector<int64_t> by_row_;
  std::vector<int64_t> by_column_;
};

/// "64 to 127 of every 128", if the counts keep to such a pattern.
std::optional<std::string> describe_period(const std::vector<int64_t>& counts);
/// "3 of 1,000 runs wrong: 0.3% (95% interval 0.1% to 0.88%)"
std::string describe_rate(int64_t wrong, int64_t runs);

}  // namespace attn
