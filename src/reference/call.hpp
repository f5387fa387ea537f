#pragma once

// One computation of the reference as plain values, which a GPU kernel can take as its argument.

#include "attention/bounds.hpp"
#include "attention/host_program.hpp"
#include "reference/reference.hpp"

namespace attn::reference {

/// Each result is one sweep: a tile of owner rows meets all the rows of the other side that the band allows,
/// turns their scores into weights, and adds up weights @ operand.
///
///   pass  owners   weights  operand
///   out   queries  P        V
///   dq    queries  dS       K
///   dk    keys     dS'      Q
///   dv    keys     P'       dO
enum class Target { out, dq, dk, dv };

ATTN_HD constexpr bool keys_own(Target pass) { return pass == Target::dk || pass == Target::dv; }
ATTN_HD constexpr bool weighs_by_ds(Target pass) { return pass == Target::dq || pass == Target::dk; }
ATTN_HD constexpr Role operand_of(Target pass) {
  if (keys_own(pass)) return pass == Target::dk ? Role::q : Role::dout;
  return pass == Target::dq ? Role::k : Role::v;
}

/// The dense arrays of one Expected.
struct Result {
  double* value;
  float* typical;
  float* worst;
};

/// The gradient of an input that many rows share. Each adds its terms to three sums, which become the result
/// once all are in.
struct Total {
  Result result;  ///< Null if it is not wanted. Until then, `value` holds the first sum.
  double* squares;
  double* bounds;
  Dims stride;  ///< 0 along each axis that is summed over.
  int64_t count;
  double roundoff, underflow;  ///< Of each term and of the result, as a kernel may store them.

  ATTN_HD explicit operator bool() const { return result.value != nullptr; }
};

/// What the forward pass leaves of one row for the gradients.
struct RowState {
  double shift;        ///< The largest score. It stays apart from `log_sum`, which it could swallow.
  double log_sum;      ///< P = exp(S - shift - log_sum)
  double rel;          ///< The part of rel that all keys share.
  double taint_above;  ///< A key whose log P is above this has unchecked gradients.
  double delta;        ///< D
  double delta_rss;
  double delta_sum;
  bool unchecked;
};

struct Call {
  Tensors inputs;
  const Sequence* sequences;
  const int32_t* block_table;
  int64_t batch, heads, kv_heads, group;
  int64_t q_rows, kv_rows;  ///< The sizes of the results' row axes.
  int64_t page_size, pages_per_sequence;
  int head_dim, v_dim;

  bool kv_head_modulo;
  BandRule band;
  Routine visible, score;
  RelativeBias relative;
  std::span<const double> tables;
  TensorView sink;
  double scale;
  double keep_scale;      ///< 1 / (1 - dropout)
  double lse_unit;        ///< log2(e) for an LSE in base 2, otherwise 1.
  double gradient_floor;  ///< The size below which dS underflows, whether a kernel scales it before rounding
                          ///< or after.
  bool backward;
  bool is_scaled;  ///< P is rounded to 8 bits, relative to the largest of its row.
  bool plain;      ///< A score is the scaled product, and the band is the whole mask.
  ErrorModel model;

  Result out, lse, dq, dk, dv;
  Total addend_gradient, sink_gradient;

  ATTN_HD int columns_of(Role role) const { return role == Role::q || role == Role::k ? head_dim : v_dim; }
  ATTN_HD const Result& result_of(Target pass) const {
    if (keys_own(pass)) return pass == Target::dk ? dk : dv;
    return pass == Target::dq ? dq : out;
  }
};

struct Query {
  int64_t head, row;
};

/// One sequence under one KV head. Its queries are numbered row by row, with the heads of the group side by
/// side, so that a tile is full even when a sequence has one row.
struct Unit {
  int64_t index, kv_head;
  Sequence sequence;
  Band band;
  double scale;  ///< With the descales of Q and K.
  double v_scale;

  Unit() = default;
  ATTN_HD Unit(const Call& call, int64_t index, int64_t kv_head)
      : index(index), kv_head(kv_head), sequence(call.sequences[index]) {
    band = call.band.of(sequence.q_len, sequence.kv_len);
    const auto descale = [&](Role role) {
      return call.inputs[role] ? call.inputs[role].at({index, kv_head, 0, 0}) : 1.0;
    };
    scale = call.scale * descale(Role::q_descale) * descale(Role::k_descale);
    v_scale = descale(Role::v_descale);
  }

  ATTN_HD Surroundings surroundings(const Call& call) const {
    return {call.tables.data(), &call.inputs, index, band.diagonal};
  }
  /// The pairs of these queries and keys, and perhaps more.
  ATTN_HD Block block(const Call& call, Range queries, Range keys) const {
    const Range heads{query(call, 0).head, query(call, call.group - 1).head + 1};
    return {heads, {queries.begin / call.group, ceil_div(queries.end, call.group)}, keys};
  }
  ATTN_HD int64_t count(const Call& call, bool keys) const {
    return keys ? sequence.kv_len : sequence.q_len * call.group;
  }
  ATTN_HD Query query(const Call& call, int64_t number) const {
    const int64_t row = call.group == 1 ? number : number / call.group;
    const int64_t member = number - row * call.group;
    return {call.kv_head_modulo ? member * call.kv_heads + kv_head : kv_head * call.group + member, row};
  }
  /// The numbers on the other side that these owners meet.
  ATTN_HD Range met_by(const Call& call, bool keys, Range owners) const {
    if (!keys) return band.keys_of({owners.begin / call.group, ceil_div(owners.end, call.group)});
    const Range rows = band.rows_of(owners);
    return {rows.begin * call.group, rows.end * call.group};
  }

  /// Where a query lies in Q, dO and their results.
  ATTN_HD Dims position(const Query& query) const {
    return {sequence.q_batch, query.head, sequence.q_begin + query.row, 0};
  }
  /// Where a key lies in K, V and their results.
  ATTN_HD Dims position(const Call& call, int64_t key) const {
    if (call.page_size == 0) return {sequence.kv_batch, kv_head, sequence.kv_begin + key, 0};
    const int64_t slot = key / call.page_size;
    return {call.block_table[index * call.pages_per_sequence + slot], kv_head, key - slot * call.page_size,
            0};
  }
  ATTN_HD Dims position(const Call& call, bool keys, int64_t number) const {
    return keys ? position(call, number) : position(query(call, number));
  }
  /// The row of a query or key in its dense results.
  ATTN_HD int64_t result_row(const Call& call, bool keys, int64_t number) const {
    const Dims at = position(call, keys, number);
    return keys ? (at[0] * call.kv_heads + at[1]) * call.kv_rows + at[2]
                : (at[0] * call.heads + at[1]) * call.q_rows + at[2];
  }
};

/// Whether a score is the scaled product, and the band the whole mask.
bool is_plain(const Problem& problem, const CompiledProgram& code);
/// Without results. It points into its arguments.
Call describe_call(const Problem& problem, std::span<const Sequence> sequences, const Tensors& inputs,
                   const ErrorModel& model, const Program& program, const CompiledProgram& code);

/// Each back end fills the rows of the results that belong to a sequence. The tensors of `call` are in the
/// device's memory, and its tables in the host's.
void compute_on_cpu(const Call& call);
void compute_on_cuda(Device& device, Call call);

}  // namespace attn::reference
