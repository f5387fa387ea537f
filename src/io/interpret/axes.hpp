#pragma once

// Saved arrays as views with the axes (batch, head, row, column). Each function throws InputError, naming
// the field and the shapes, if the array does not fit.

#include "io/interpret/fields.hpp"

namespace attn {

/// How the axes before the last one lie.
enum class Order {
  heads_first,  ///< (batch, head, row), or without the batch.
  rows_first,   ///< (batch, row, head), or without the batch.
  single_rows   ///< (batch, head): one query for each sequence, or pages of one key.
};

/// Q, K or V. A matrix is one head.
TensorView matrix_view(const Field& field, Order order);
/// A tensor that must have the given size, such as a gradient. Heads may be merged into the last axis.
TensorView result_view(const Field& field, Order order, const Dims& size);
/// `rows_first` says which of (batch, head, row) and (batch, row, head) to try first, if not only the former.
TensorView lse_view(const Field& field, const Problem& problem, std::optional<bool> rows_first);
/// A bias or mask, broadcast by PyTorch's rule.
TensorView scores_view(const Field& field, const Dims& size);
/// One value, one for each head, or one for each batch entry and head.
TensorView per_head_view(const Field& field, const Dims& size);

}  // namespace attn
