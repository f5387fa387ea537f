#include "io/interpret/reading.hpp"

#include <algorithm>

#include "io/interpret/axes.hpp"
#include "io/interpret/leftovers.hpp"
#include "io/interpret/new_rows.hpp"

namespace attn {
namespace {

struct Orders {
  Order queries, keys;
};

const Field& required(const Fields& fields, std::string_view name) {
  const Field* field = fields.find(name);
  if (field == nullptr) reject("there is a q but no {0}; if it has another name, pass --map {0}=NAME", name);
  return *field;
}

Orders orders_for(const Fields& fields, Layout layout, const Problem& problem) {
  const Order stated = layout == Layout::bhsd ? Order::heads_first : Order::rows_first;
  Orders orders{stated, stated};
  const size_t q_rank = required(fields, "q").array().shape.size();
  const size_t k_rank = required(fields, "k").array().shape.size();
  const bool paged = !problem.block_table.empty();
  // Packed tokens and decode queries have the same order in every library.
  if (q_rank == 3 && (k_rank == 4 || paged)) orders.queries = Order::single_rows;
  if (q_rank == 3 && !problem.cu_seqlens_q.empty()) orders.queries = Order::rows_first;
  if (k_rank == 3 && !problem.cu_seqlens_k.empty()) orders.keys = Order::rows_first;
  if (const Field* field = fields.find("kv_layout")) {
    if (field->text() != "nhd" && field->text() != "hnd") reject("{} must be NHD or HND", field->label);
    orders.keys = field->text() == "nhd" ? Order::rows_first : Order::heads_first;
  }
  if (k_rank == 3 && paged) orders.keys = Order::single_rows;
  return orders;
}

void require_equal(int64_t a, int64_t b, std::string_view first, std::string_view second,
                   std::string_view what) {
  if (a != b) reject("{} and {} differ in {}: {} and {}", first, second, what, a, b);
}

/// The stored maximum if there is one, since the kernel was told it; otherwise the true one.
int64_t longest(const Fields& fields, std::string_view name, int64_t found, int64_t room) {
  const Field* stored = fields.find(name) != nullptr ? fields.find(name) : fields.find("max_seqlen");
  return std::min(stored != nullptr && stored->integer() > 0 ? stored->integer() : found, room);
}

int64_t widest_gap(const std::vector<int32_t>& offsets) {
  int64_t gap = 0;
  for (size_t i = 1; i < offsets.size(); ++i) gap = std::max(gap, int64_t{offsets[i]} - offsets[i - 1]);
  return gap;
}

void size_pages(const Fields& fields, const Dims& k, Problem& p) {
  const auto* table = std::get_if<Array>(&fields.find("block_table")->value);
  if (table != nullptr && table->shape.size() > 1)
    require_equal(p.batch, table->shape[0], "q", "block_table", "batch size");
  p.pages = k[kBatch];
  p.page_size = k[kRow];
  if (p.page_size == 0 || p.page_size >= 1 << 30) reject("a page cannot hold {} keys", p.page_size);
  const int64_t found = p.seqused_k.empty() ? 0 : std::max(std::ranges::max(p.seqused_k), 0);
  p.kv_len = longest(fields, "max_seqlen_k", found, p.pages_per_sequence() * p.page_size);
}

void read_sizes(const Fields& fields, const Dims& q, const Dims& k, const Dims& v, Problem& p) {
  require_equal(k[kBatch], v[kBatch], "k", "v", "batch size");
  require_equal(k[kHead], v[kHead], "k", "v", "heads");
  require_equal(k[kRow], v[kRow], "k", "v", "length");
  require_equal(q[kColumn], k[kColumn], "q", "k", "head size");
  p.batch = q[kBatch];
  p.heads = q[kHead];
  p.kv_heads = k[kHead];
  p.q_len = q[kRow];
  p.kv_len = k[kRow];
  p.head_dim = q[kColumn];
  p.v_dim = v[kColumn];
  if (!p.cu_seqlens_q.empty()) {
    if (q[kBatch] != 1) reject("cu_seqlens_q needs packed tokens, but q has a batch of {}", q[kBatch]);
    p.batch = std::ssize(p.cu_seqlens_q) - 1;
    p.q_tokens = q[kRow];
    const int64_t gap = widest_gap(p.cu_seqlens_q);
    p.q_len = longest(fields, "max_seqlen_q", gap, std::max(p.q_tokens, gap));
  }
  // One cache_seqlens may stand for all sequences.
  if (p.seqused_k.size() == 1 && p.batch < 1 << 24) p.seqused_k.resize(p.batch, p.seqused_k[0]);
  count_new_rows(fields, p);
  if (!p.block_table.empty()) {
    size_pages(fields, k, p);
  } else if (!p.cu_seqlens_k.empty()) {
    if (k[kBatch] != 1) reject("cu_seqlens_k needs packed tokens, but k has a batch of {}", k[kBatch]);
    p.kv_tokens = k[kRow];
    const int64_t gap = widest_gap(p.cu_seqlens_k);
    p.kv_len = longest(fields, "max_seqlen_k", gap, std::max(p.kv_tokens, gap));
  } else if (!p.cu_seqlens_q.empty() && p.batch != k[kBatch]) {
    reject("cu_seqlens_q gives {} sequences, but k has a batch of {} and there is no cu_seqlens_k", p.batch,
           k[kBatch]);
  } else {
    require_equal(p.batch, k[kBatch], "q", "k", "batch size");
  }
}

std::optional<bool> lse_rows_first(const Fields& fields, const Field& lse, Order queries) {
  if (const Field* stated = fields.find("lse_layout")) return stated->text() == "nh";
  if (queries == Order::heads_first) return std::nullopt;
  // With a last axis of 1, it was made like the output.
  return lse.array().shape.size() == fields.find("q")->array().shape.size() && lse.array().shape.back() == 1;
}

TensorView view_for(Role role, const Field& field, const Fields& fields, const Orders& orders,
                    const Problem& problem) {
  const Dims size = problem.shape_of(role);
  if (role == Role::lse) return lse_view(field, problem, lse_rows_first(fields, field, orders.queries));
  if (has_query_rows(role) || has_key_rows(role))
    return result_view(field, has_key_rows(role) ? orders.keys : orders.queries, size);
  return rule_of(role).axes == TensorRule::Axes::pairs ? scores_view(field, size)
                                                       : per_head_view(field, size);
}

void check_parameter_gradients(const Fields& fields, SavedCase& saved) {
  for (const Role role : kParameterGradients) {
    const Field* field = fields.find(name_of(role));
    if (field == nullptr || !saved.problem.backward) continue;
    const Role input = rule_of(role).gradient_of.value();
    if (!saved.problem.uses(role))
      reject("there is {}, but no floating-point {} that it could be the gradient of", field->label,
             name_of(input));
    const Dims stored = saved.tensors[input].without_broadcast().size;
    for (int axis = 0; axis < 4; ++axis) {
      require(saved.tensors[role].size[axis] >= stored[axis],
              "{} has shape {}, and so fewer elements than {}", field->label,
              shape_text(field->array().shape), name_of(input));
    }
  }
}

}  // namespace

SavedCase read_in_layout(const Fields& fields, Layout layout, SavedCase saved) {
  Problem& problem = saved.problem;
  const Orders orders = orders_for(fields, layout, problem);
  read_sizes(fields, matrix_view(required(fields, "q"), orders.queries).size,
             matrix_view(required(fields, "k"), orders.keys).size,
             matrix_view(required(fields, "v"), orders.keys).size, problem);
  validate(problem);
  saved.layout = layout;
  const auto owners = std::make_shared<std::vector<std::shared_ptr<const void>>>();
  for (const Role role : kRoles) {
    const Field* field = fields.find(name_of(role));
    // Gradients without dout cannot be judged, but they can be scanned.
    const bool wanted = problem.uses(role) || (is_gradient(role) && !is_parameter_gradient(role));
    if (field == nullptr || !wanted || is_index(role)) continue;
    const Array& array = field->array();
    saved.tensors[role] = view_for(role, *field, fields, orders, problem);
    saved.origins[role] = {field->label, saved.tensors[role].stride, array.offset, array.storage};
    owners->push_back(array.keep_alive);
    if (const auto again = fields.backward.find(name_of(role)); again != fields.backward.end()) {
      saved.backward_inputs[role] = view_for(role, again->second, fields, orders, problem);
      owners->push_back(again->second.array().keep_alive);
    }
  }
  saved.keep_alive = owners;
  put_new_rows(fields, orders.queries, orders.keys, saved);
  check_parameter_gradients(fields, saved);
  const auto views_of = [&](const Field& field) {
    Tensors views;
    for (const Role role : kOutputs) {
      try {
        if (!is_parameter_gradient(role) && (!is_gradient(role) || !problem.paged()))
          views[role] = view_for(role, field, fields, orders, problem);
      } catch (const InputError&) {
        continue;  // Its shape is not that of this result.
      }
    }
    return views;
  };
  place_leftovers(fields, views_of, saved);
  return saved;
}

}  // namespace attn
