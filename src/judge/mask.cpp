#include <fmt/format.h>

#include <algorithm>

#include "core/text.hpp"
#include "judge/readout.hpp"

namespace attn {
namespace {

MaskPicture picture_around(const Weights& weights, const Dims& at) {
  constexpr int64_t kRows = 12;
  constexpr int64_t kKeys = 40;
  const auto start = [](int64_t centre, int64_t shown, int64_t length) {
    return std::max<int64_t>(std::min(centre - shown / 2, length - shown), 0);
  };
  MaskPicture picture{fmt::format("batch {}, head {}", at[kBatch], at[kHead]),
                      start(at[kRow], kRows, weights.size[kRow]),
                      start(at[kColumn], kKeys, weights.size[kColumn])};
  for (int64_t row = picture.first_row; row < std::min(picture.first_row + kRows, weights.size[kRow]);
       ++row) {
    std::string& expected = picture.expected.emplace_back();
    std::string& recovered = picture.recovered.emplace_back();
    for (int64_t key = picture.first_key; key < std::min(picture.first_key + kKeys, weights.size[kColumn]);
         ++key) {
      const int64_t i = weights.at({at[kBatch], at[kHead], row, key});
      expected += weights.visible[i] != 0 ? '1' : '0';
      recovered += weights.values[i] != 0 ? '1' : '0';
    }
  }
  return picture;
}

/// A row's weights add up to 1, so its marked weights add up to 1 + the KV head that it read.
std::optional<int64_t> kv_head_read_by(const Problem& problem, const Weights& weights, int64_t batch,
                                       int64_t head) {
  std::optional<int64_t> kv_head;
  for (int64_t row = 0; row < weights.size[kRow]; ++row) {
    double sum = 0;
    for (int64_t key = 0; key < weights.size[kColumn]; ++key)
      sum += weights.values[weights.at({batch, head, row, key})];
    if (sum == 0) continue;
    const int64_t read = std::lround(sum) - 1;
    if (std::abs(sum / static_cast<double>(read + 1) - 1) > 0.012 || read >= problem.kv_heads ||
        kv_head.value_or(read) != read) {
      return std::nullopt;
    }
    kv_head = read;
  }
  return kv_head;
}

std::optional<Finding> judge_heads(const Problem& problem, const Weights& weights) {
  // Beyond 32 heads, rounding to bf16 blurs one mark into the next. Sinks take a share of the sum.
  if (problem.kv_heads > 32 || problem.sinks) return std::nullopt;
  for (int64_t batch = 0; batch < problem.batch; ++batch) {
    // Keys that are counted but hold no mark, such as padding, shrink the sums of all heads alike.
    if (kv_head_read_by(problem, weights, batch, 0) != 0) continue;
    for (int64_t head = 0; head < problem.heads; ++head) {
      const int64_t expected = head / problem.group_size();
      const int64_t read = kv_head_read_by(problem, weights, batch, head).value_or(expected);
      if (read == expected) continue;
      return Finding{.code = Code::wrong_mask,
                     .message = fmt::format("query head {} reads KV head {}, not {}", head, read, expected),
                     .tensor = "out",
                     .index = Dims{batch, head, 0, 0},
                     .pass = Pass::forward};
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<Finding> judge_mask(const Problem& problem, const Weights& weights) {
  int64_t lost = 0;
  int64_t extra = 0;
  std::optional<Dims> first;
  std::vector<int64_t> wrong_in_row(weights.values.size() / std::max<int64_t>(weights.size[kColumn], 1) + 1);
  for (int64_t i = 0; i < std::ssize(weights.values); ++i) {
    if ((weights.values[i] != 0) == (weights.visible[i] != 0)) continue;
    ++(weights.visible[i] != 0 ? lost : extra);
    ++wrong_in_row[i / weights.size[kColumn]];
    if (!first) first = unflatten(i, weights.size);
  }
  if (!first && weights.foreign == 0) return judge_heads(problem, weights);

  std::vector<std::string> faults;
  if (lost > 0) faults.push_back(fmt::format("miss {} that they should see", counted(lost, "key")));
  if (extra > 0) faults.push_back(fmt::format("see {}", counted(extra, "masked key")));
  if (weights.foreign > 0)
    faults.push_back(fmt::format("see {} outside their sequence", counted(weights.foreign, "key")));
  Finding finding{.code = Code::wrong_mask,
                  .message = "the mask is wrong: the queries " + listed(faults),
                  .tensor = "out",
                  .pass = Pass::forward,
                  .size = Size{.keys = std::ranges::max(wrong_in_row)}};
  if (first) {
    const Dims& at = *first;
    finding.index = at;
    finding.notes = {
        {"first", fmt::format("batch {}, head {}: row {} {} key {}", at[kBatch], at[kHead], at[kRow],
                              weights.visible[weights.at(at)] != 0 ? "misses" : "sees", at[kColumn])}};
    finding.mask = picture_around(weights, at);
  }
  return finding;
}

}  // namespace attn
