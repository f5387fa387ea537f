#pragma once

#include "attention/program.hpp"
#include "device/device.hpp"

namespace attn {

/// The sizes of the rounding errors that a correct kernel may make. docs/verdicts.md uses the same letters.
struct ErrorModel {
  double output = 0;                 ///< u, for a stored result.
  double output_underflow = 0;       ///< t, likewise.
  double probability = 0;            ///< u, for P and dS as operands of a product.
  double probability_underflow = 0;  ///< t, likewise.
  double product = 0;                ///< 8w: the error of a dot product, relative to that of absolute values.
  double score = 0;          ///< Adds score * |S| to g, for scores that are rounded before the softmax.
  double random_sum = 0;     ///< a
  double one_sided_sum = 0;  ///< z
  bool replay = false;       ///< Adds z + rowsum(P where P < t * rowmax(P)) to rel.

  bool operator==(const ErrorModel&) const = default;
  /// For a kernel that multiplies in the problem's dtype and accumulates in fp32.
  static ErrorModel standard(const Problem& problem);
};

struct Reference {
  PerRole<Expected>
      expected;  ///< For out and lse, and with `problem.backward` for the gradients that it wants.
  std::vector<Buffer> memory;
};

/// Attention in fp64, with an allowance for every element. `inputs` lie on `device`, with any strides and any
/// element-aligned base, and have the problem's shapes and dtypes; with dropout they include dropout_keep.
/// The index tables are taken from the problem. Slots that belong to no sequence are never read.
///
/// A row that sees no key has out 0 and LSE -inf. Rows of no sequence are marked as such in out and lse, and
/// are exactly 0 in the gradients. A NaN in Q or K reaches just the rows of out that see it.
/// `edit` changes the problem's program first.
Reference compute_reference(Device& device, const Problem& problem, const Tensors& inputs,
                            const ErrorModel& given, const Edit& edit = {});

}  // namespace attn
