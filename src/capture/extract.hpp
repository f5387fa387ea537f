#pragma once

// The part of a call that is copied for its case file, and how the copy is laid out.

#include "attention/tensors.hpp"
#include "core/tensor.hpp"

namespace attn::capture {

enum class Extent : int32_t { nothing, sample, whole };

/// A sample is one KV head with its query heads: of one batch entry, unless index tables tie the batch
/// together.
struct Selection {
  Extent extent;
  int64_t batch;
  int64_t kv_head;
};

/// The size with each broadcast axis counted once.
ATTN_HD inline Dims stored_size(const TensorView& view) {
  Dims size = view.size;
  for (int axis = 0; axis < 4; ++axis) {
    if (view.stride[axis] == 0 && size[axis] > 1) size[axis] = 1;
  }
  return size;
}

ATTN_HD inline int64_t packed_bytes(const TensorView& view) {
  return view ? round_up(count_of(stored_size(view)) * size_of(view.dtype), 64) : 0;
}

struct Extract {
  Tensors tensors;
  bool cuts_batch;

  ATTN_HD int64_t group() const { return tensors[Role::q].size[kHead] / tensors[Role::k].size[kHead]; }

  /// Around the element with this row-major number in the role's stored size.
  ATTN_HD Selection around(Extent extent, Role role, int64_t flat) const {
    if (flat == 0) return {extent, 0, 0};
    const Dims index = unflatten(flat, stored_size(tensors[role]));
    return {extent, cuts_batch ? index[kBatch] : 0,
            has_kv_heads(role) ? index[kHead] : index[kHead] / group()};
  }

  ATTN_HD TensorView part(Role role, const Selection& selection) const {
    TensorView view = tensors[role];
    if (!view || selection.extent == Extent::whole) return view;
    int64_t offset = 0;
    if (cuts_batch && view.size[kBatch] > 1) {
      offset += selection.batch * view.stride[kBatch];
      view.size[kBatch] = 1;
    }
    if (view.size[kHead] > 1) {
      view.size[kHead] = has_kv_heads(role) ? 1 : group();
      offset += selection.kv_head * view.size[kHead] * view.stride[kHead];
    }
    view.data = static_cast<std::byte*>(view.data) + offset * size_of(view.dtype);
    return view;
  }

  int64_t bytes(Extent extent) const;
  /// The larger extent that fits.
  Extent within(int64_t room) const;
  /// The parts as they lie in a copy at `base`: one after the other, row-major, with broadcast axes stored
  /// once.
  Tensors packed(const Selection& selection, std::byte* base) const;

  /// Makes that copy. The calls for all workers below `workers` and all lanes below `lanes` make the whole.
  ATTN_HD void copy(const Selection& selection, std::byte* base, int worker, int workers, int lane,
                    int lanes) const {
    for (int i = 0; i < kRoleCount; ++i) {
      const TensorView from = part(static_cast<Role>(i), selection);
      const Dims size = stored_size(from);
      const int64_t rows = from ? size[kBatch] * size[kHead] * size[kRow] : 0;
      for (int64_t row = worker; row < rows; row += workers) {
        const int64_t source = from.offset(unflatten(row, {size[kBatch], size[kHead], size[kRow], 1}));
        const auto copy_row = [&]<class Word>(Word* to) {
          for (int64_t column = lane; column < size[kColumn]; column += lanes) {
            to[row * size[kColumn] + column] =
                static_cast<const Word*>(from.data)[source + column * from.stride[kColumn]];
          }
        };
        if (size_of(from.dtype) == 1) copy_row(reinterpret_cast<uint8_t*>(base));
        if (size_of(from.dtype) == 2) copy_row(reinterpret_cast<uint16_t*>(base));
        if (size_of(from.dtype) == 4) copy_row(reinterpret_cast<uint32_t*>(base));
        if (size_of(from.dtype) == 8) copy_row(reinterpret_cast<uint64_t*>(base));
      }
      base += packed_bytes(from);
    }
  }
};

}  // namespace attn::capture
