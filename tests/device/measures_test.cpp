// The whole-tensor operations, on each device, against plain loops on the host.

#include <algorithm>
#include <limits>
#include <random>

#include "attention/formats.hpp"
#include "tests/device/each_device.hpp"

namespace attn {
namespace {

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr std::array kFloats{DType::bf16, DType::f16, DType::f32, DType::f64, DType::e4m3};
constexpr uint8_t kGap = 0xff;  // NaN in every floating dtype, so that reading a gap shows.

bool same_bytes(const Tensor& a, const Tensor& b) {
  return a.view.size == b.view.size && memcmp(a.view.data, b.view.data, a.view.span_bytes()) == 0;
}

class Operations : public OnDevice {
 protected:
  int64_t pick(int64_t count) { return static_cast<int64_t>(random() % count); }
  Dims any_size() {
    constexpr std::array kColumns{1, 7, 8, 33, 64, 136};
    return {1 + pick(3), 1 + pick(4), 1 + pick(90), kColumns[pick(kColumns.size())]};
  }
  Dims any_index(const Dims& size) { return unflatten(pick(count_of(size)), size); }

  Tensor normal(DType dtype, const Dims& size) {
    Tensor host = cpu->make_tensor(dtype, size);
    const Distribution distribution{.seed = random()};
    for (int64_t i = 0; i < count_of(size); ++i)
      store(host.view.data, dtype, i, distribution.at(unflatten(i, size)));
    return host;
  }

  /// Axes in any order, perhaps padded and off their alignment, with kGap all around.
  Tensor any_layout(DType dtype, const Dims& size) {
    std::array<int, 4> order{kBatch, kHead, kRow, kColumn};
    std::shuffle(order.begin(), order.end() - (pick(3) == 0 ? 0 : 1), random);
    Dims padded = size;
    padded[pick(4)] += pick(3) * (pick(2) == 0 ? 8 : 1);
    const int64_t shift = pick(4) == 0 ? size_of(dtype) : 0;
    const size_t bytes = count_of(padded) * size_of(dtype) + shift;
    Buffer memory = device->allocate(bytes);
    device->fill({memory.get(), bytes}, kGap);
    return {memory, {memory.get() + shift, dtype, size, dense_strides(padded, order), true}};
  }
  Tensor scatter(const Tensor& host) {
    Tensor tensor = any_layout(host.view.dtype, host.view.size);
    device->copy_from_host(tensor.view, host.view);
    return tensor;
  }

  static void expect_hits(const Hits& hits, const Dims& size,
                          const std::function<bool(const Dims&)>& is_hit) {
    Hits wanted;
    for (int64_t i = 0; i < count_of(size); ++i) {
      if (!is_hit(unflatten(i, size))) continue;
      if (wanted.count++ == 0) wanted.first = unflatten(i, size);
      wanted.rows.resize(count_of(size) / size[kColumn]);
      wanted.rows[i / size[kColumn]] = 1;
    }
    EXPECT_EQ(hits.count, wanted.count);
    EXPECT_EQ(hits.first, wanted.first);
    EXPECT_EQ(hits.rows, wanted.rows);
  }

  /// Compares one row of fp16 results. An item is {actual, expected, typical, worst}.
  Comparison compare_row(const std::vector<std::array<double, 4>>& items) {
    std::vector<Tensor> parts;
    for (const DType dtype : {DType::f16, DType::f64, DType::f32, DType::f32}) {
      const Tensor host = cpu->make_tensor(dtype, {1, 1, 1, std::ssize(items)});
      for (int64_t i = 0; i < std::ssize(items); ++i) host.view.set({0, 0, 0, i}, items[i][parts.size()]);
      parts.push_back(place(host));
    }
    return device->compare(parts[0].view, {parts[1].view, parts[2].view, parts[3].view}, 65504);
  }

  std::mt19937_64 random{7};
};

TEST_P(Operations, GenerateAndHashGiveTheSameBitsEverywhere) {
  for (int round = 0; round < 42; ++round) {
    const auto dtype = static_cast<DType>(round % 7);
    const Distribution distribution{.kind = static_cast<Distribution::Kind>(round % 3),
                                    .seed = random(),
                                    .scale = round % 2 == 0 ? 3.7F : 1e-6F,
                                    .row_period = pick(3),
                                    .outlier_scale = 50,
                                    .mask = static_cast<MaskPattern>(pick(6)),
                                    .mask_edge = 5,
                                    .masked_value = dtype == DType::i32 ? 0 : -INFINITY};
    const Tensor wanted = cpu->make_tensor(dtype, any_size());
    for (int64_t i = 0; i < wanted.view.count(); ++i) {
      store(wanted.view.data, dtype, i, distribution.at(unflatten(i, wanted.view.size)));
    }
    const Tensor tensor = any_layout(dtype, wanted.view.size);
    device->generate(tensor.view, distribution);
    ASSERT_TRUE(same_bytes(device->to_host(tensor.view), wanted)) << round;
    ASSERT_EQ(device->hash(tensor.view), cpu->hash(wanted.view)) << round;
  }
}

TEST_P(Operations, HashSeesOneBitAndAChangeOfPlace) {
  const Tensor host = normal(DType::bf16, {1, 2, 9, 16});
  const uint64_t before = device->hash(scatter(host).view);
  auto* words = static_cast<uint16_t*>(host.view.data);
  words[100] ^= 1;
  EXPECT_NE(device->hash(scatter(host).view), before);
  words[100] ^= 1;
  std::swap_ranges(words, words + 16, words + 16);
  EXPECT_NE(device->hash(scatter(host).view), before);
}

TEST_P(Operations, CopyRoundsAndScales) {
  for (int round = 0; round < 49; ++round) {
    const Tensor host = normal(static_cast<DType>(round % 7), any_size());
    const Tensor from = scatter(host);
    const Tensor to = any_layout(static_cast<DType>(round / 7), host.view.size);
    const Tensor wanted = cpu->make_tensor(to.view.dtype, host.view.size);
    for (const float factor : {1.0F, 0.3F}) {
      factor == 1 ? device->copy(to.view, from.view) : device->copy_scaled(to.view, from.view, factor);
      for (int64_t i = 0; i < host.view.count(); ++i) {
        const auto value = static_cast<float>(load(host.view.data, host.view.dtype, i));
        store(wanted.view.data, to.view.dtype, i, value * factor);
      }
      ASSERT_TRUE(same_bytes(device->to_host(to.view), wanted)) << round << " " << factor;
    }
  }
}

TEST_P(Operations, FillLeavesTheGaps) {
  for (int round = 0; round < 20; ++round) {
    const Tensor tensor = any_layout(kFloats[round % 5], any_size());
    EXPECT_EQ(device->find_filled(tensor.view, 0).count, 0);
    device->fill_elements(tensor.view, 0);
    expect_hits(device->find_filled(tensor.view, 0), tensor.view.size, [](const Dims&) { return true; });
    const std::span span(static_cast<std::byte*>(tensor.view.data), tensor.view.span_bytes());
    EXPECT_EQ(device->find_changed(span, kGap).count, tensor.view.count() * size_of(tensor.view.dtype));
  }
}

TEST_P(Operations, ScanCountsAndLocates) {
  for (int round = 0; round < 45; ++round) {
    const Tensor host = normal(kFloats[round % 5], any_size());
    const TensorView& view = host.view;
    view.set(any_index(view.size), largest_finite(view.dtype));
    for (int64_t i = pick(6); i > 0; --i)
      view.set(any_index(view.size), std::array{kNan, kInf, -kInf}[pick(3)]);
    const auto tolerate = static_cast<Tolerate>(round % 3);
    const NonFinite found = device->scan(scatter(host).view, tolerate);
    int64_t nans = 0;
    expect_hits(found.hits, view.size, [&](const Dims& index) {
      const double value = view.at(index);
      nans += std::isnan(value) ? 1 : 0;
      return std::isnan(value) || (value == kInf && tolerate != Tolerate::infinity) ||
             (value == -kInf && tolerate == Tolerate::nothing);
    });
    EXPECT_EQ(found.nans, nans);
    EXPECT_EQ(found.infinities, found.hits.count - nans);
  }
}

TEST_P(Operations, DifferenceIsOfBits) {
  for (int round = 0; round < 20; ++round) {
    const Tensor host = normal(kFloats[round % 4], any_size());
    const Dims zero = any_index(host.view.size);
    const Dims far = any_index(host.view.size);
    host.view.set(far, 1);
    host.view.set(zero, 0.0);
    const Tensor a = scatter(host);
    EXPECT_EQ(device->difference(a.view, scatter(host).view).hits.count, 0);
    if (far == zero) continue;
    host.view.set(zero, -0.0);
    host.view.set(far, round % 3 == 0 ? kNan : 4);
    const Difference found = device->difference(a.view, scatter(host).view);
    expect_hits(found.hits, host.view.size, [&](const Dims& index) { return index == zero || index == far; });
    std::vector<uint8_t> columns(host.view.size[kColumn]);
    columns[zero[kColumn]] = columns[far[kColumn]] = 1;
    EXPECT_EQ(found.columns, columns);
    EXPECT_EQ(found.largest, round % 3 == 0 ? kInf : 3);
    EXPECT_EQ(found.largest_index, far);
  }
}

TEST_P(Operations, CompareAgreesWithAPlainLoop) {
  for (int round = 0; round < 12; ++round) {
    const Dims size = any_size();
    const Tensor value = normal(DType::f64, size);
    const Tensor actual = cpu->make_tensor(DType::bf16, size);
    const Tensor typical = cpu->make_tensor(DType::f32, size);
    const Tensor worst = cpu->make_tensor(DType::f32, size);
    cpu->copy(actual.view, value.view);
    cpu->generate(typical.view, {Distribution::Kind::uniform, 1, 0.01F, round % 2 == 0 ? 0.02F : 0.001F});
    cpu->generate(worst.view, {Distribution::Kind::uniform, 2, 0.05F, 0.002F});
    const Comparison found = device->compare(
        scatter(actual).view, {place(value).view, place(typical).view, place(worst).view}, 1e38);
    std::vector<float> rows(count_of(size) / size[kColumn]);
    std::array<double, 5> sums{};
    for (const bool is_typical : {true, false}) {
      Excess wanted;
      for (int64_t i = 0; i < count_of(size); ++i) {
        const Dims at = unflatten(i, size);
        const double allowance = (is_typical ? typical : worst).view.at(at);
        const double expected = value.view.at(at);
        const double error = actual.view.at(at) - expected;
        const double ratio = std::abs(error) / allowance;
        if (ratio > wanted.ratio) wanted = {ratio, at, actual.view.at(at), expected, wanted.count};
        wanted.count += ratio > 1 ? 1 : 0;
        if (!is_typical) continue;
        rows[i / size[kColumn]] = std::max(rows[i / size[kColumn]], static_cast<float>(ratio));
        const std::array terms{expected * expected, allowance * allowance, error * error, error * expected,
                               ratio * ratio};
        for (size_t term = 0; term < terms.size(); ++term) sums[term] += terms[term];
      }
      if (wanted.count == 0) wanted.actual = wanted.expected = 0;
      const Excess& got = is_typical ? found.typical : found.worst;
      EXPECT_TRUE(std::tie(got.ratio, got.index, got.actual, got.expected, got.count) ==
                  std::tie(wanted.ratio, wanted.index, wanted.actual, wanted.expected, wanted.count))
          << round << ": " << got.ratio << " for " << wanted.ratio;
    }
    const std::array got{found.expected_squares, found.allowance_squares, found.error_squares,
                         found.error_dot_expected, found.ratio_squares};
    for (size_t i = 0; i < got.size(); ++i) EXPECT_NEAR(got[i], sums[i], 1e-9 * std::abs(sums[i]));
    EXPECT_EQ(found.checked, count_of(size));
    EXPECT_EQ(found.row_ratios, found.typical.count + found.worst.count > 0 ? rows : std::vector<float>{});
  }
}

TEST_P(Operations, CompareAcceptsWhatTheReferenceShares) {
  const Comparison found = compare_row({{kNan, kNan, kNan, kNan},
                                        {kInf, 65500, 1, 9},
                                        {kInf, -kInf, 0, 0},
                                        {-kInf, -kInf, 0, 0},
                                        {0, 0, 0, 0},
                                        {5, 1, kInf, kInf},
                                        {kNan, 1, 1, -1}});
  EXPECT_EQ(found.non_finite + found.lost_nans + found.typical.count + found.worst.count, 0);
  EXPECT_EQ(found.typical.ratio, 0);
  EXPECT_EQ(found.checked, 5);
  EXPECT_EQ(found.unchecked, 1);
  EXPECT_TRUE(found.row_ratios.empty());
}

TEST_P(Operations, CompareNeverPassesByFailingAComparison) {
  const Comparison found = compare_row({{1, 1, 1, 1},
                                        {kNan, 1, kInf, kInf},
                                        {kInf, 1, kInf, kInf},
                                        {-kInf, 70000, 1, 1},
                                        {kNan, -kInf, 0, 0},
                                        {1, kNan, kNan, kNan},
                                        {1, -kInf, 0, 0},
                                        {1, 0, 0, 0}});
  EXPECT_EQ(found.non_finite, 4);
  EXPECT_EQ(found.first_non_finite[kColumn], 1);
  EXPECT_EQ(found.lost_nans, 1);
  EXPECT_EQ(found.first_lost_nan[kColumn], 5);
  EXPECT_EQ(found.worst.count, 2);
  EXPECT_EQ(found.worst.ratio, kInf);
  EXPECT_EQ(found.typical.index[kColumn], 6);
  EXPECT_EQ(found.row_ratios, std::vector<float>{INFINITY});
}

TEST_P(Operations, EmptyAndBroadcastViews) {
  const TensorView empty = TensorView::dense(nullptr, DType::f16, {2, 3, 0, 8});
  device->generate(empty, {});
  device->copy(empty, empty);
  EXPECT_EQ(device->scan(empty, Tolerate::nothing).hits.count + device->difference(empty, empty).hits.count,
            0);
  EXPECT_EQ(device->to_host(empty).view.size, empty.size);

  const Tensor stored = device->make_tensor(DType::f32, {1, 1, 5, 8});
  const TensorView shared{stored.view.data, DType::f32, {3, 2, 5, 8}, {0, 0, 8, 1}, true};
  device->generate(shared, {.seed = 3});
  EXPECT_EQ(device->to_host(shared).view.at({2, 1, 4, 7}), Distribution{.seed = 3}.at({0, 0, 4, 7}));
  device->fill_elements(stored.view.slice(kRow, 4, 1), 0xff);
  EXPECT_EQ(device->scan(shared, Tolerate::nothing).nans, 3 * 2 * 8);
  EXPECT_THROW(device->copy(stored.view, shared), std::invalid_argument);
}

TEST_P(Operations, TensorsLargerThanOneWaveOrOneStagingPiece) {
  const Dims size{2, 3, 24001, 64};
  const Tensor host = cpu->make_tensor(DType::bf16, size);
  cpu->generate(host.view, {});
  const Tensor dense = place(host);
  Tensor permuted = device->make_tensor(DType::bf16, size);
  permuted.view.stride = dense_strides(size, {kBatch, kRow, kHead, kColumn});
  host.view.set({1, 2, 3, 4}, kInf);
  host.view.set({1, 1, 24000, 63}, kNan);
  device->copy_from_host(permuted.view, host.view);
  EXPECT_TRUE(same_bytes(device->to_host(permuted.view), host));
  EXPECT_EQ(device->hash(permuted.view), cpu->hash(host.view));
  EXPECT_EQ(device->scan(permuted.view, Tolerate::nothing).hits.first, (Dims{1, 1, 24000, 63}));
  EXPECT_EQ(device->difference(permuted.view, dense.view).hits.count, 2);
}

TEST_P(Operations, FarStridesTouchOnlyTheirElements) {
  const int64_t page = device->page_size();
  constexpr int64_t kStep = int64_t{16} << 30;
  const auto range = device->reserve(4 * kStep + 3 * page);
  for (int64_t i = 0; i < 5; ++i) range->map(i * kStep + page, page);
  for (const int64_t columns : {13, 16}) {
    const Dims size{1, 1, 5, columns};
    const TensorView far{
        range->base() + 2 * page - 2 * columns, DType::f16, size, {0, 0, kStep / 2, 1}, true};
    const Tensor near = device->make_tensor(DType::f16, size);
    device->fill_elements(far, 0xff);
    EXPECT_EQ(device->scan(far, Tolerate::nothing).nans, 5 * columns);
    device->generate(far, {});
    device->copy(near.view, far);
    EXPECT_EQ(device->difference(far, near.view).hits.count, 0);
    EXPECT_EQ(device->hash(far), device->hash(near.view));
  }
}

INSTANTIATE_TEST_SUITE_P(On, Operations, testing::Values("cpu", "cuda"), device_name);

}  // namespace
}  // namespace attn
