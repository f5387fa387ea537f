#pragma once

#include "core/problem.hpp"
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

/// Departures from the problem, as a faulty kernel might make them. Rows and keys count within a sequence.
struct Departure {
  int64_t diagonal_shift = 0;   ///< Added to d. It also lets a slice of the rows be computed alone.
  int64_t lost_rows_begin = 0;  ///< These rows do not see these keys.
  int64_t lost_rows_end = 0;
  int64_t lost_keys_begin = 0;
  int64_t lost_keys_end = 0;
  bool lost_from_diagonal = false;  ///< The lost keys count from each row's diagonal, and not from key 0.

  bool operator==(const Departure&) const = default;
};

struct Reference {
  PerRole<Expected> expected;  ///< For out and lse, and with `problem.backward` for dq, dk and dv.
  std::vector<Buffer> memory;
};

/// Attention in fp64, with an allowance for every element. `inputs` lie on `device`, with any strides and any
/// element-aligned base, and have the problem's shapes and dtypes; with dropout they include dropout_keep.
/// The index tables are taken from the problem. Slots that belong to no sequence are never read.
///
/// A row that sees no key has out 0 and LSE -inf. Rows of no sequence are marked as such in out and lse, and
/// are exactly 0 in the gradients. A NaN in Q or K reaches just the rows of out that see it.
Reference compute_reference(Device& device, const Problem& problem, const Tensors& inputs,
                            const ErrorModel& model, const Departure& departure = {});

}  // namespace attn
