#include "judge/independence.hpp"

#include <numeric>

#include "attention/slots.hpp"

namespace attn {
namespace {

using Rows = std::vector<std::vector<double>>;

/// Evenly spaced rows of the longest live block of one head.
Rows sample_rows(Device& device, const Problem& problem, Role role, const TensorView& tensor,
                 const Dims& near) {
  constexpr int64_t kMostRows = 192;
  RowBlock block{};
  for (const RowBlock& live : live_blocks(problem, role)) block = live.rows > block.rows ? live : block;
  if (block.rows == 0 || block.batches == 0) return {};
  TensorView view = block.of(tensor)
                        .slice(kBatch, std::min(near[kBatch], block.batches - 1), 1)
                        .slice(kHead, near[kHead], 1);
  const int64_t step = ceil_div(view.size[kRow], kMostRows);
  view.size[kRow] = ceil_div(view.size[kRow], step);
  view.stride[kRow] *= step;
  const Tensor host = device.to_host(view);
  Rows rows(view.size[kRow], std::vector<double>(view.size[kColumn]));
  for (int64_t i = 0; i < view.count(); ++i) {
    rows[i / view.size[kColumn]][i % view.size[kColumn]] = host.view.at(unflatten(i, view.size));
  }
  return rows;
}

bool has_zero_mean(const Rows& rows) {
  for (size_t column = 0; column < rows[0].size(); ++column) {
    double sum = 0;
    double squares = 0;
    for (const auto& row : rows) {
      sum += row[column];
      squares += row[column] * row[column];
    }
    if (sum * sum > 25 * squares) return false;  // Five standard errors.
  }
  return true;
}

/// Between independent rows of D columns, the squared cosine has the mean 1/D.
bool has_unrelated_rows(const Rows& rows) {
  const auto dot = [](const auto& a, const auto& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
  };
  const auto columns = static_cast<double>(rows[0].size());
  std::vector<double> norms;
  norms.reserve(rows.size());
  for (const auto& row : rows) norms.push_back(dot(row, row));
  double total = 0;
  double pairs = 0;
  for (size_t i = 0; i < rows.size(); ++i) {
    for (size_t j = 0; j < i; ++j) {
      const double cosine_squared = std::pow(dot(rows[i], rows[j]), 2) / (norms[i] * norms[j]);
      if (!(cosine_squared < 0.98)) return false;
      total += cosine_squared;
      ++pairs;
    }
  }
  return total / pairs * columns < 1.1 + 5 * std::sqrt(2 / pairs);
}

}  // namespace

bool looks_independent(Device& device, const Assessment& assessment, const Tensors& tensors, bool on_device) {
  constexpr size_t kLeastRows = 16;
  const Problem& problem = assessment.part.problem;
  const std::unique_ptr<Device> host = on_device ? nullptr : open_device({});
  const Tensors part = assessment.part.cut(tensors);
  const Dims at = assessment.comparison.typical.index;
  const bool at_key = has_key_rows(assessment.role);
  const int64_t head = at_key ? problem.first_head_of(at[kHead]) : at[kHead];
  for (const Role role : {Role::q, Role::k, Role::v, Role::dout}) {
    if (!part[role]) continue;
    const bool of_keys = has_key_rows(role);
    const Rows rows = sample_rows(on_device ? device : *host, problem, role, part[role],
                                  {at[kBatch], of_keys ? problem.kv_head_of(head) : head});
    // A few queries, as in decoding, cannot make errors line up. Too few keys tell nothing.
    if (rows.size() < kLeastRows && !of_keys && !problem.backward) continue;
    if (rows.size() < kLeastRows || !has_zero_mean(rows) || !has_unrelated_rows(rows)) return false;
  }
  return true;
}

}  // namespace attn
