// The right mathematics on the wrong memory: pages, used lengths and strides.
#include <fmt/format.h>

#include "diagnose/causes.hpp"

namespace attn::diagnosis {
namespace {

/// `page_of` takes a sequence's row of the table, and a slot. A pool may be mapped only where it is used.
void try_pages(Refit& refit, const Diagnosis& cause,
               const std::function<int64_t(int64_t sequence, const int32_t* row, int64_t slot)>& page_of) {
  const Reading& given = refit.given();
  const Problem& p = given.problem;
  const auto is_mapped = [&](int64_t first, int64_t count) {
    const TensorView k = given.tensors[Role::k].slice(kBatch, first, count);
    const TensorView v = given.tensors[Role::v].slice(kBatch, first, count);
    return given.device->is_mapped(k.data, k.span_bytes()) && given.device->is_mapped(v.data, v.span_bytes());
  };
  std::vector<int32_t> table = p.block_table;
  std::optional<bool> all_mapped;
  for (int64_t i = 0; i < p.batch; ++i) {
    const int64_t first = i * p.pages_per_sequence();
    for (int64_t slot = 0; slot < ceil_div(p.seqused_k[i], p.page_size); ++slot) {
      const int64_t page = page_of(i, &p.block_table[first], slot) % p.pages;
      if (page == table[first + slot]) continue;
      if (!all_mapped) all_mapped = is_mapped(0, p.pages);
      if (!*all_mapped && !is_mapped(page, 1)) return;
      table[first + slot] = static_cast<int32_t>(page);
    }
  }
  if (table != p.block_table) refit.offer(cause, [&](Reading& r) { r.problem.block_table = table; });
}

void try_page_tables(Refit& refit) {
  const int64_t width = refit.problem().pages_per_sequence();
  try_pages(refit, {Cause::page_truncated, matches("with page numbers cut to 16 bits")},
            [](int64_t, const int32_t* row, int64_t slot) { return row[slot] & 0xffff; });
  try_pages(refit,
            {Cause::pages_in_order, matches("that takes each sequence's pages to follow its first one")},
            [](int64_t, const int32_t* row, int64_t slot) { return row[0] + slot; });
  try_pages(refit, {Cause::pages_in_order, matches("that reads the pages in order, without block_table")},
            [width](int64_t sequence, const int32_t*, int64_t slot) { return sequence * width + slot; });
}

/// Only a tensor without gaps can be read with other strides: gaps need not be mapped.
void try_dense_strides(Refit& refit, const std::array<int, 4>& order, std::string_view layout) {
  const Tensors& tensors = refit.given().tensors;
  std::vector<Role> roles;
  for (const Role role : {Role::q, Role::k, Role::v, Role::dout, Role::out, Role::dq, Role::dk, Role::dv}) {
    const TensorView& t = tensors[role];
    if (!t || t.count() != t.without_broadcast().count() || t.span_bytes() != t.count() * size_of(t.dtype))
      continue;
    const Dims dense = dense_strides(t.size, order);
    bool moves = false;
    for (int axis = 0; axis < 4; ++axis) moves = moves || (t.size[axis] > 1 && t.stride[axis] != dense[axis]);
    if (moves) roles.push_back(role);
  }
  const auto offer = [&](std::string_view what, std::span<const Role> changed) {
    refit.offer({Cause::strides_ignored,
                 matches(fmt::format("that takes {} to be contiguous in {} order, whatever its strides", what,
                                     layout))},
                [&](Reading& r) {
                  for (const Role role : changed)
                    r.tensors[role].stride = dense_strides(r.tensors[role].size, order);
                });
  };
  for (const Role& role : roles) offer(name_of(role), {&role, 1});
  if (roles.size() > 1) offer("each tensor", roles);
}

}  // namespace

void try_storage(Refit& refit) {
  if (!refit.beyond_worst()) return;
  const Problem& p = refit.problem();
  if (p.paged()) return try_page_tables(refit);
  if (!p.seqused_k.empty()) {
    refit.offer({Cause::seqused_ignored, matches("that also sees the keys past seqused_k")},
                [](Reading& r) { r.problem.seqused_k.clear(); });
  }
  try_dense_strides(refit, {kBatch, kHead, kRow, kColumn}, "bhsd");
  try_dense_strides(refit, {kBatch, kRow, kHead, kColumn}, "bshd");
}

}  // namespace attn::diagnosis
