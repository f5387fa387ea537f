#include "diagnose/reading.hpp"

#include <algorithm>
#include <utility>

namespace attn::diagnosis {
namespace {

constexpr std::array kQueryRows{Role::q, Role::dout, Role::out, Role::lse, Role::dq};
constexpr std::array kKeyRows{Role::k, Role::v, Role::dk, Role::dv};
constexpr std::array kPairs{Role::bias, Role::dropout_keep};
constexpr std::array kDescales{Role::q_descale, Role::k_descale, Role::v_descale};

void cut(Tensors& tensors, std::span<const Role> roles, int axis, int64_t begin, int64_t count,
         int64_t step = 1) {
  for (const Role role : roles) {
    tensors[role] = tensors[role].slice(axis, begin, count);
    tensors[role].stride[axis] *= step;
  }
}

}  // namespace

int64_t Reading::diagonal() const {
  return (problem.align == Align::bottom_right ? problem.kv_len - problem.q_len : 0) +
         departure.diagonal_shift;
}

void Reading::lose_keys(int64_t begin, int64_t end) {
  departure.lost_rows_begin = 0;
  departure.lost_rows_end = problem.q_len;
  departure.lost_keys_begin = begin;
  departure.lost_keys_end = end;
}

void Reading::keep_results(std::initializer_list<Role> kept) {
  for (const Role role : kOutputs) {
    if (std::ranges::count(kept, role) == 0) tensors[role] = {};
  }
  problem.backward = problem.backward && (tensors[Role::dq] || tensors[Role::dk] || tensors[Role::dv]);
}

void Reading::keep_sequence(int64_t index) {
  const Sequence s = problem.sequence(index);
  cut(tensors, kQueryRows, kBatch, s.q_batch, 1);
  cut(tensors, kQueryRows, kRow, s.q_begin, s.q_len);
  cut(tensors, kPairs, kBatch, index, 1);
  cut(tensors, kPairs, kRow, 0, s.q_len);
  cut(tensors, kPairs, kColumn, 0, s.kv_len);
  cut(tensors, kDescales, kBatch, index, 1);
  cut(tensors, std::array{Role::alibi_slopes}, kBatch, index, 1);
  problem.cu_seqlens_q.clear();
  problem.cu_seqlens_k.clear();
  problem.seqused_k.clear();
  if (problem.paged()) {
    const auto first = problem.block_table.begin() + index * problem.pages_per_sequence();
    problem.block_table = std::vector(first, first + problem.pages_per_sequence());
    problem.seqused_k.push_back(static_cast<int32_t>(s.kv_len));
  } else {
    cut(tensors, kKeyRows, kBatch, s.kv_batch, 1);
    cut(tensors, kKeyRows, kRow, s.kv_begin, s.kv_len);
  }
  problem.batch = 1;
  problem.q_len = s.q_len;
  problem.kv_len = s.kv_len;
}

void Reading::keep_query_heads(int64_t first, int64_t step, int64_t count) {
  cut(tensors, kQueryRows, kHead, first, count, step);
  cut(tensors, kPairs, kHead, first, count, step);
  cut(tensors, std::array{Role::alibi_slopes, Role::sinks}, kHead, first, count, step);
  problem.heads = count;
}

void Reading::keep_kv_head(int64_t kv_head) {
  keep_query_heads(problem.first_head_of(kv_head), problem.group_step(), problem.group_size());
  cut(tensors, kKeyRows, kHead, kv_head, 1);
  cut(tensors, kDescales, kHead, kv_head, 1);
  problem.kv_heads = 1;
}

void Reading::keep_head(int64_t head) {
  const int64_t kv_head = problem.kv_head_of(head);
  const int64_t member = (head - problem.first_head_of(kv_head)) / problem.group_step();
  keep_kv_head(kv_head);
  keep_query_heads(member, 1, 1);
}

void Reading::keep_rows(int64_t begin, int64_t count) {
  departure.diagonal_shift = diagonal() + begin;
  departure.lost_rows_begin -= begin;
  departure.lost_rows_end -= begin;
  problem.align = Align::top_left;
  problem.q_len = count;
  cut(tensors, kQueryRows, kRow, begin, count);
  cut(tensors, kPairs, kRow, begin, count);
}

void Reading::apply_late_change() {
  if (late_change) std::exchange(late_change, nullptr)(*this);
}

TensorView Reading::replace(Role role, DType dtype, const Dims& size) {
  const Tensor tensor = device->make_tensor(dtype, size);
  memory.push_back(tensor.memory);
  return tensors[role] = tensor.view;
}

void Reading::map(Role role, DType dtype, const std::function<double(const Dims&, double)>& change) {
  const TensorView old = tensors[role];
  if (!old) return;
  const Tensor from = device->to_host(old);
  std::vector<std::byte> bytes(old.count() * size_of(dtype));
  for (int64_t i = 0; i < old.count(); ++i) {
    store(bytes.data(), dtype, i, change(unflatten(i, old.size), load(from.view.data, old.dtype, i)));
  }
  device->copy_from_host(replace(role, dtype, old.size), TensorView::dense(bytes.data(), dtype, old.size));
}

void Reading::multiply(Role role, DType dtype, double factor) {
  const TensorView old = tensors[role];
  if (!old) return;
  const TensorView distinct = old.without_broadcast();
  device->copy_scaled(replace(role, dtype, distinct.size), distinct, static_cast<float>(factor));
  for (int axis = 0; axis < 4; ++axis) {
    if (old.stride[axis] == 0) tensors[role].stride[axis] = 0;
  }
  tensors[role].size = old.size;
}

void Reading::gather_pages() {
  if (!problem.paged()) return;
  for (const Role role : {Role::k, Role::v}) {
    const TensorView pool = tensors[role];
    const TensorView rows =
        replace(role, pool.dtype, {1, problem.kv_heads, problem.kv_len, pool.size[kColumn]});
    for (int64_t key = 0; key < problem.kv_len; key += problem.page_size) {
      const int64_t count = std::min(problem.page_size, problem.kv_len - key);
      const TensorView page = pool.slice(kBatch, problem.block_table[key / problem.page_size], 1);
      device->copy(rows.slice(kRow, key, count), page.slice(kRow, 0, count));
    }
  }
  problem.page_size = problem.pages = 0;
  problem.block_table.clear();
  problem.seqused_k.clear();
}

Reference Reading::compute() const {
  const double per_score = static_cast<double>(problem.head_dim + problem.v_dim) * (problem.backward ? 4 : 1);
  // Rows go through in tiles, so a few cost as much as sixteen.
  const int64_t rows = problem.batch * problem.kv_heads * round_up(problem.q_len * problem.group_size(), 16);
  *work += static_cast<double>(rows) * static_cast<double>(problem.kv_len) * per_score;
  return compute_reference(*device, problem, tensors, model, departure);
}

Comparison Reading::compare(const Reference& reference, Role role) const {
  Expected expected = reference.expected[role];
  for (TensorView* part : {&expected.value, &expected.typical, &expected.worst}) {
    *part = part->slice(kRow, 0, tensors[role].size[kRow]);
  }
  return device->compare(tensors[role], expected, largest_finite(problem.dtype_of(role)));
}

double logit_term(const Problem& problem, double stored) {
  if (problem.bias != DType::boolean) return stored;
  return (stored != 0) == problem.seen_mark() ? 0 : -std::numeric_limits<double>::infinity();
}

std::vector<double> host_values(Device& device, const TensorView& tensor) {
  const Tensor host = device.to_host(tensor);
  std::vector<double> values(tensor.count());
  for (int64_t i = 0; i < tensor.count(); ++i) values[i] = load(host.view.data, tensor.dtype, i);
  return values;
}

std::optional<Place> place_of(const Problem& problem, Role role, const Dims& index) {
  const bool keys = has_key_rows(role);
  for (int64_t i = 0; i < problem.batch; ++i) {
    const Sequence s = problem.sequence(i);
    const int64_t row = index[kRow] - (keys ? s.kv_begin : s.q_begin);
    if (index[kBatch] == (keys ? s.kv_batch : s.q_batch) && row >= 0 && row < (keys ? s.kv_len : s.q_len)) {
      return Place{i, index[kHead], row};
    }
  }
  return std::nullopt;
}

}  // namespace attn::diagnosis
