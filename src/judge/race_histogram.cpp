#include "judge/race_histogram.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <numeric>

#include "core/text.hpp"

namespace attn {
namespace {

int64_t sum_of(const std::vector<int64_t>& counts) {
  return std::accumulate(counts.begin(), counts.end(), int64_t{0});
}

/// "0 to 15, 32, 48 to 63": the units of `width` positions that have a count.
std::string ranges_of(const std::vector<int64_t>& counts, int64_t width, int64_t length) {
  constexpr size_t kMostRanges = 5;
  std::vector<std::string> ranges;
  const auto is_hit = [](int64_t count) { return count > 0; };
  for (auto run = std::ranges::find_if(counts, is_hit); run != counts.end();) {
    const auto stop = std::find_if_not(run, counts.end(), is_hit);
    const int64_t first = (run - counts.begin()) * width;
    const int64_t last = std::min((stop - counts.begin()) * width, length) - 1;
    ranges.push_back(first == last ? std::to_string(first) : fmt::format("{} to {}", first, last));
    run = std::find_if(stop, counts.end(), is_hit);
  }
  if (ranges.size() > kMostRanges) {
    ranges[kMostRanges - 1] = fmt::format("and {} more ranges", ranges.size() - kMostRanges + 1);
    ranges.resize(kMostRanges);
  }
  return fmt::format("{}", fmt::join(ranges, ", "));
}

std::vector<int64_t> summed(const std::vector<int64_t>& counts, int64_t bins,
                            const std::function<int64_t(int64_t)>& bin_of) {
  std::vector<int64_t> sums(bins);
  for (int64_t i = 0; i < std::ssize(counts); ++i) sums[bin_of(i)] += counts[i];
  return sums;
}

}  // namespace

void RaceHistogram::add(const Dims& size, const std::vector<uint8_t>& rows,
                        const std::vector<uint8_t>& columns) {
  if (runs_++ == 0) {
    size_ = size;
    by_head_.resize(size[kBatch] * size[kHead]);
    by_row_.resize(size[kRow]);
    by_column_.resize(size[kColumn]);
  }
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    by_head_[i / size[kRow]] += rows[i];
    by_row_[i % size[kRow]] += rows[i];
  }
  for (size_t i = 0; i < columns.size(); ++i) by_column_[i] += columns[i];
}

std::vector<Note> RaceHistogram::describe() const {
  if (sum_of(by_row_) == 0) return {};
  constexpr int64_t kBlock = 64;
  const int64_t most = std::ranges::max_element(by_head_) - by_head_.begin();
  const auto blocks =
      summed(by_row_, ceil_div(size_[kRow], kBlock), [](int64_t row) { return row / kBlock; });
  std::vector<Note> notes{
      {"heads", fmt::format("{} of {}, most of all batch {}, head {}",
                            std::ssize(by_head_) - std::ranges::count(by_head_, 0), by_head_.size(),
                            most / size_[kHead], most % size_[kHead])},
      {"rows", fmt::format("in blocks of {}: {}; {} in a wrong run, on average", kBlock,
                           ranges_of(blocks, kBlock, size_[kRow]),
                           counted(std::max<int64_t>(sum_of(by_row_) / runs_, 1), "row"))}};
  if (const auto period = describe_period(by_row_)) notes.push_back({"period", "rows " + *period});
  if (const auto period = describe_period(by_column_)) {
    notes.push_back({"period", "columns " + *period});
  } else if (std::ranges::count(by_column_, 0) > 0) {
    notes.push_back({"columns", ranges_of(by_column_, 1, size_[kColumn])});
  }
  return notes;
}

std::optional<std::string> describe_period(const std::vector<int64_t>& counts) {
  const auto length = std::ssize(counts);
  std::optional<std::string> best;
  double least_share = 1;
  for (int64_t period = 2; period <= 256 && 2 * period <= length; period *= 2) {
    // One struck stretch fits any long period, so the pattern must recur.
    const auto repeats = summed(counts, ceil_div(length, period), [&](int64_t i) { return i / period; });
    if (std::ssize(repeats) - std::ranges::count(repeats, 0) < std::min<int64_t>(4, std::ssize(repeats)))
      break;
    std::vector<int64_t> phases = summed(counts, period, [&](int64_t i) { return i % period; });
    const int64_t noise = std::ranges::max(phases) / 10;
    for (int64_t& count : phases) count = count > noise ? count : 0;
    const double share = 1 - static_cast<double>(std::ranges::count(phases, 0)) / static_cast<double>(period);
    if (share > 0.8 * least_share) continue;
    least_share = share;
    best = fmt::format("{} of every {}", ranges_of(phases, 1, period), period);
  }
  return best;
}

std::string describe_rate(int64_t wrong, int64_t runs) {
  // Wilson's interval.
  constexpr double kZ = 1.96;
  const auto n = static_cast<double>(runs);
  const double rate = static_cast<double>(wrong) / n;
  const double centre = (rate + kZ * kZ / (2 * n)) / (1 + kZ * kZ / n);
  const double half = kZ * std::sqrt(rate * (1 - rate) / n + kZ * kZ / (4 * n * n)) / (1 + kZ * kZ / n);
  return fmt::format("{} of {} wrong: {:.3g}% (95% interval {:.3g}% to {:.3g}%)", with_commas(wrong),
                     counted(runs, "run"), 100 * rate, 100 * (centre - half), 100 * (centre + half));
}

}  // namespace attn
