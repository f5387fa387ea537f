#include <fmt/format.h>

#include <algorithm>

#include "core/text.hpp"
#include "core/thresholds.hpp"
#include "judge/assess.hpp"
#include "judge/readout.hpp"

namespace attn {
namespace {

bool is_used(const Weights& weights, int64_t i) {
  return weights.values[i] != 0 || weights.visible[i] == Sight::faint;
}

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
      expected += weights.visible[i] != Sight::hidden ? '1' : '0';
      recovered += is_used(weights, i) ? '1' : '0';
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

/// The KV head that each query head read, in the first batch entry in which one reads another's. Empty if
/// none does.
std::vector<int64_t> misread_kv_heads(const Problem& problem, const Weights& weights) {
  // Beyond 32 heads, rounding to bf16 blurs one mark into the next. A sink takes a share of the sum.
  if (problem.kv_heads > 32 || lower(problem).sink) return {};
  for (int64_t batch = 0; batch < problem.batch; ++batch) {
    // Keys that are counted but hold no mark, such as padding, shrink the sums of all heads alike.
    if (kv_head_read_by(problem, weights, batch, 0) != 0) continue;
    std::vector<int64_t> read(problem.heads);
    bool is_wrong = false;
    for (int64_t head = 0; head < problem.heads; ++head) {
      read[head] = kv_head_read_by(problem, weights, batch, head).value_or(problem.kv_head_of(head));
      is_wrong = is_wrong || read[head] != problem.kv_head_of(head);
    }
    if (is_wrong) return read;
  }
  return {};
}

std::optional<Finding> judge_heads(const Problem& problem, const Weights& weights) {
  const std::vector<int64_t> read = misread_kv_heads(problem, weights);
  for (int64_t head = 0; head < std::ssize(read); ++head) {
    if (read[head] == problem.kv_head_of(head)) continue;
    return Finding{.code = Code::wrong_mask,
                   .message = fmt::format("query head {} reads KV head {}, not {}", head, read[head],
                                          problem.kv_head_of(head)),
                   .tensor = "out",
                   .index = Dims{0, head, 0, 0},
                   .pass = Pass::forward};
  }
  return std::nullopt;
}

/// Replaces the problem's masks by the additive one that was read out. Keys of other sequences can be stated
/// only without the offsets, with rows and keys counted through the whole tensors.
std::optional<Tensor> state_as_bias(Device& device, Problem& p, const Tensors& tensors,
                                    const Weights& weights) {
  const Problem given = p;
  const bool is_additive = p.bias && p.bias != DType::boolean;
  const bool unpacks = !weights.foreign.empty();
  if (unpacks) {
    const Dims& keys = tensors[Role::k].size;
    const auto is_key = [&](const Dims& at) { return at[kColumn] < keys[kRow]; };
    if (is_additive || p.alibi || p.score_mod || keys[kBatch] != tensors[Role::q].size[kBatch] ||
        !std::ranges::all_of(weights.foreign, is_key))
      return std::nullopt;
    p.cu_seqlens_q = p.cu_seqlens_k = p.seqused_k = {};
    p.batch = keys[kBatch];
    p.q_len = tensors[Role::q].size[kRow];
    p.kv_len = keys[kRow];
  }
  for (const Option* option : kOptions) {
    if (option->effect == Option::Effect::hides) option->turn_off(p);
  }
  p.bias = DType::f32;
  const Dims size = p.shape_of(Role::bias);
  std::vector<float> values(count_of(size), -std::numeric_limits<float>::infinity());
  const TensorView mask = TensorView::dense(values.data(), DType::f32, size);
  const Tensor bias = is_additive ? device.to_host(tensors[Role::bias]) : Tensor{};
  const auto show = [&](const Dims& at, bool in_sequence) {
    const Sequence s = given.sequence(at[kBatch]);
    const Dims whole{s.q_batch, at[kHead], s.q_begin + at[kRow],
                     (in_sequence ? s.kv_begin : 0) + at[kColumn]};
    mask.set(unpacks ? whole : at, is_additive ? bias.view.at(at) : 0);
  };
  for (int64_t i = 0; i < std::ssize(weights.values); ++i) {
    if (is_used(weights, i)) show(unflatten(i, weights.size), true);
  }
  for (const Dims& at : weights.foreign) show(at, false);
  Tensor stated = device.make_tensor(DType::f32, size);
  device.copy_from_host(stated.view, mask);
  return stated;
}

}  // namespace

void drop_faint_weights(Weights& weights) {
  const int64_t keys = weights.size[kColumn];
  for (auto row = weights.values.begin(); row != weights.values.end(); row += keys) {
    const double least = threshold::kSeenWeight * *std::max_element(row, row + keys);
    std::replace_if(row, row + keys, [least](float weight) { return weight < least; }, 0.0F);
  }
}

bool mask_reproduces(Device& device, Problem problem, Tensors tensors, const Weights& weights) {
  // A result of zeros says nothing of a mask.
  if (std::ranges::count(weights.values, 0.0F) == std::ssize(weights.values)) return false;
  const std::vector<int64_t> read = misread_kv_heads(problem, weights);
  const std::optional<Tensor> bias = state_as_bias(device, problem, tensors, weights);
  if (!bias) return false;
  tensors[Role::bias] = bias->view;
  std::vector<Tensor> gathered;
  for (const Role role : read.empty() ? std::vector<Role>{} : std::vector{Role::k, Role::v}) {
    const TensorView given = tensors[role];
    Dims size = given.size;
    size[kHead] = problem.kv_heads = problem.heads;
    tensors[role] = gathered.emplace_back(device.make_tensor(given.dtype, size)).view;
    for (int64_t head = 0; head < problem.heads; ++head)
      device.copy(tensors[role].slice(kHead, head, 1), given.slice(kHead, read[head], 1));
  }
  problem.backward = false;
  for (const Role role : kOutputs) tensors[role] = role == Role::out ? tensors[role] : TensorView{};
  return Assessor(device).assess(problem, tensors, {}).grade < Grade::beyond_worst;
}

std::optional<Finding> judge_mask(const Problem& problem, const Weights& weights) {
  int64_t lost = 0;
  int64_t extra = 0;
  std::optional<Dims> first;
  std::vector<int64_t> wrong_in_row(weights.values.size() / std::max<int64_t>(weights.size[kColumn], 1) + 1);
  for (int64_t i = 0; i < std::ssize(weights.values); ++i) {
    if (is_used(weights, i) == (weights.visible[i] != Sight::hidden)) continue;
    ++(weights.visible[i] != Sight::hidden ? lost : extra);
    ++wrong_in_row[i / weights.size[kColumn]];
    if (!first) first = unflatten(i, weights.size);
  }
  if (!first && weights.foreign.empty()) return judge_heads(problem, weights);

  std::vector<std::string> faults;
  if (lost > 0) faults.push_back(fmt::format("miss {} that they should see", counted(lost, "key")));
  if (extra > 0) faults.push_back(fmt::format("see {}", counted(extra, "masked key")));
  if (!weights.foreign.empty())
    faults.push_back(
        fmt::format("see {} outside their sequence", counted(std::ssize(weights.foreign), "key")));
  Finding finding{.code = Code::wrong_mask,
                  .message = "the mask is wrong: the queries " + listed(faults),
                  .tensor = "out",
                  .pass = Pass::forward,
                  .size = Size{.keys = std::ranges::max(wrong_in_row)}};
  if (first) {
    const Dims& at = *first;
    finding.index = at;
    finding.notes = {
        {"first",
         fmt::format("batch {}, head {}: row {} {} key {}", at[kBatch], at[kHead], at[kRow],
                     weights.visible[weights.at(at)] != Sight::hidden ? "misses" : "sees", at[kColumn])}};
    finding.mask = picture_around(weights, at);
  }
  return finding;
}

}  // namespace attn
