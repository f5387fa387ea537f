#pragma once

#include "kernels/cpu/rows.hpp"

namespace attn::kernels::cpu {

/// K or V as codes and scales.
class Codes {
 public:
  Codes(const AttnTensor* codes, const AttnTensor* scales, double global_scale, Defect defect)
      : codes_(codes, defect),
        scales_(scales, defect),
        global_scale_(static_cast<float>(global_scale)),
        defect_(defect) {}

  bool present() const { return scales_.present(); }
  /// The products of a whole row.
  void read(RowIndex index, float* values) const;

 private:
  void read_codes(RowIndex index, float* values) const;
  float scale(RowIndex index, int64_t block) const;

  Rows codes_, scales_;
  float global_scale_;
  Defect defect_;
};

/// Where a slot lies in K or V.
inline RowIndex place_of_slot(const Rows& cache, int64_t slot, int64_t head) {
  return {slot / cache.size(2), head, slot % cache.size(2)};
}

/// Writes the call's new rows to their slots.
void append_rows(Defect defect, const AttnCall& call);

}  // namespace attn::kernels::cpu
