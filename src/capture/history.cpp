#include "capture/history.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace attn::capture {
namespace {

constexpr size_t kMostLayers = 128;
constexpr size_t kMostSteps = 32;
constexpr size_t kKeptSteps = 12;  ///< The latest, which are never joined.

/// Joins the two entries that span the fewest steps for their age. The first entry stays as it is.
void thin(Peaks& layer) {
  const std::vector<int64_t>& steps = layer.steps;
  const auto loss = [&](size_t i) {
    return static_cast<double>(steps[i + 1] - steps[i - 1]) / static_cast<double>(steps.back() - steps[i]);
  };
  size_t least = 1;
  for (size_t i = 2; i + kKeptSteps + 1 < steps.size(); ++i) least = loss(i) < loss(least) ? i : least;
  for (std::vector<float>& peaks : layer.largest) {
    peaks[least + 1] = std::max(peaks[least + 1], peaks[least]);
    peaks.erase(peaks.begin() + static_cast<int64_t>(least));
  }
  layer.steps.erase(layer.steps.begin() + static_cast<int64_t>(least));
}

}  // namespace

void History::add(const Place& place, const std::array<float, 3>& peaks) {
  const std::string module = place.module.text();
  auto layer = std::ranges::find(layers_, module, &Peaks::module);
  if (layer == layers_.end() && layers_.size() == kMostLayers) return;
  if (layer == layers_.end()) layer = layers_.insert(layer, {module});
  const int64_t last = layer->steps.empty() ? -1 : layer->steps.back();
  const int64_t step = place.step >= 0 ? place.step : last + 1;
  if (step < last) *layer = {module};  // Its calls were counted until the optimizer was made.
  if (step != last) layer->steps.push_back(step);
  for (size_t i = 0; i < peaks.size(); ++i) {
    std::vector<float>& largest = layer->largest.at(i);
    largest.resize(layer->steps.size());
    largest.back() = std::max(largest.back(), peaks.at(i));
  }
  if (layer->steps.size() > kMostSteps) thin(*layer);
}

std::optional<Note> History::note_on(const Place& place) const {
  constexpr size_t kEarlier = 4;
  constexpr size_t kLatest = 4;
  const auto layer = std::ranges::find(layers_, place.module.text(), &Peaks::module);
  if (layer == layers_.end() || layer->steps.size() < 2) return std::nullopt;
  const size_t count = layer->steps.size();
  const size_t earlier = count - std::min(count, kLatest);
  const size_t stride = std::max<size_t>((earlier + kEarlier - 1) / kEarlier, 1);
  std::array<std::string, 4> lines{place.step >= 0 ? "step" : "call", " |q|", " |k|", " |v|"};
  for (size_t i = 0; i < count; ++i) {
    if (i < earlier && i % stride != 0) continue;
    lines[0] += fmt::format("{:>9}", layer->steps[i]);
    for (size_t j = 0; j < layer->largest.size(); ++j)
      lines.at(j + 1) += fmt::format("{:>9.3g}", layer->largest.at(j)[i]);
  }
  return Note{"history", fmt::format("{}\n{}\n{}\n{}", lines[0], lines[1], lines[2], lines[3])};
}

}  // namespace attn::capture
