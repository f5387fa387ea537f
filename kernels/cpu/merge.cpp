// Merges partial results: each is weighted by its share of the row's sum, which its LSE tells.
#include "kernels/cpu/scores.hpp"

namespace attn::kernels::cpu {
namespace {

class Merge {
 public:
  explicit Merge(const Job& job)
      : job_(job),
        outs_(job.call.part_out, job.defect),
        lses_(job.call.part_lse, job.defect),
        parts_(job.call.merge_parts -
               (job.has(Defect::merge_odd_part) && job.call.merge_parts > 1 ? job.call.merge_parts % 2 : 0)),
        part_(job.call.v_dim),
        sum_(job.call.v_dim) {}

  void run(RowIndex index) {
    const auto of_part = [&](int64_t part) {
      return RowIndex{part * job_.out.size(0) + index.batch, index.head, index.row};
    };
    float largest = kMasked;
    for (int64_t part = 0; part < parts_; ++part) largest = std::max(largest, lses_.get(of_part(part)));
    const float shift = largest == kMasked && !job_.has(Defect::merge_empty_nan) ? 0 : largest;
    float total = 0;
    std::ranges::fill(sum_, 0.F);
    for (int64_t part = 0; part < parts_; ++part) {
      const float weight = std::exp(lses_.get(of_part(part)) - shift);
      outs_.read(of_part(part), part_.data());
      for (size_t column = 0; column < sum_.size(); ++column) sum_[column] += weight * part_[column];
      total += weight;
    }
    job_.out.write(index, sum_.data(), 1, total == 0 ? 0 : 1 / total);
    if (job_.lse.present()) job_.lse.set(index, 0, static_cast<float>(shift + std::log(double{total})));
  }

 private:
  const Job& job_;
  Rows outs_, lses_;
  int64_t parts_;
  std::vector<float> part_, sum_;
};

}  // namespace

void run_merge(const Job& job) {
  Merge merge(job);
  for (int64_t sequence = 0; sequence < job.call.batch; ++sequence) {
    const Extent rows = Packing::queries(job.call).extent(sequence);
    for (int64_t i = 0; i < job.call.heads * rows.length; ++i)
      merge.run({rows.batch, i / rows.length, rows.begin + i % rows.length});
  }
}

}  // namespace attn::kernels::cpu
