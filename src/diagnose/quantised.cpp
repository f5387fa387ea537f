// Operands that are rounded to 8 bits, where the problem's have more.
#include <fmt/format.h>

#include <algorithm>

#include "diagnose/causes.hpp"

namespace attn::diagnosis {
namespace {

/// An fp8 dtype, or else int8.
using Grid = std::optional<DType>;
constexpr double kLargestInt8 = 127;
/// Beyond this relative error, rounding is no longer the simplest account.
constexpr double kLargestError = 0.5;
constexpr double kLargestShare = 0.6;  ///< Of the squared error, which a rounded P may leave.
constexpr double kProvingShare = 0.25;

struct Scaling {
  const char* words;
  int axes;  ///< So many of the leading axes tell one group of elements from the next. -1: there is no scale.
};
constexpr Scaling kScalings[] = {{"", -1},
                                 {", with one scale for each", 0},
                                 {", with a scale for each head", 2},
                                 {", with a scale for each row", 3}};

struct Operands {
  const char* words;
  Role first, last;
};
constexpr Operands kOperands[] = {
    {"Q, K and V", Role::q, Role::v}, {"Q and K", Role::q, Role::k}, {"K and V", Role::k, Role::v}};

/// The largest finite size in each of so many equal runs.
std::vector<double> maxima_of(const std::vector<double>& values, int64_t runs) {
  std::vector<double> maxima(runs);
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    double& largest = maxima[i / (std::ssize(values) / runs)];
    if (std::isfinite(values[i])) largest = std::max(largest, std::abs(values[i]));
  }
  return maxima;
}

/// `largest` is that of the whole tensor, which a reading that is cut no longer holds.
void quantise(Reading& r, Role role, Grid grid, const Scaling& scaling, double largest) {
  const Dims size = r.tensors[role].size;
  const auto group_of = [&](const Dims& at) {
    int64_t group = 0;
    for (int axis = 0; axis < scaling.axes; ++axis) group = group * size[axis] + at[axis];
    return group;
  };
  const double top = grid ? largest_finite(*grid) : kLargestInt8;
  std::vector<double> maxima{scaling.axes == 0 ? largest : top};
  if (scaling.axes > 0)
    maxima = maxima_of(host_values(*r.device, r.tensors[role]),
                       group_of({size[0] - 1, size[1] - 1, size[2] - 1}) + 1);
  r.map(role, DType::f32, [&](const Dims& at, double x) {
    const double step = maxima[group_of(at)] / top;
    if (step == 0) return x;
    const double steps = std::clamp(x / step, -top, top);
    return step * (grid ? round_to(*grid, steps) : std::nearbyint(steps));
  });
}

/// Rounded operands reach every row. A wider allowance would also hide the fault of a few.
bool errs_in_most_rows(const Comparison& out) {
  constexpr float kBeyondRounding = 0.5;
  return 2 * std::ranges::count_if(out.row_ratios, [](float ratio) { return ratio > kBeyondRounding; }) >
         std::ranges::count_if(out.row_ratios, [](float ratio) { return ratio > 0; });
}

std::vector<Grid> all_grids() {
  std::vector<Grid> grids;
  std::ranges::copy_if(operand_dtypes(), std::back_inserter(grids), is_scaled);
  grids.emplace_back();
  return grids;
}

}  // namespace

void try_narrow_operands(Refit& refit) {
  const Comparison& wrong = *refit.comparisons()[refit.focus().role()];
  if (is_scaled(refit.problem().dtype) || !refit.is_wrong(Role::out) || is_gradient(refit.focus().role()) ||
      !errs_in_most_rows(*refit.comparisons()[Role::out]) || has_few_weights(refit.problem()) ||
      wrong.non_finite > 0 || wrong.error_squares > kLargestError * kLargestError * wrong.expected_squares)
    return;
  PerRole<double> largest;
  for (const Role role : {Role::q, Role::k, Role::v})
    largest[role] = maxima_of(host_values(*refit.given().device, refit.given().tensors[role]), 1)[0];

  double least = kLargestShare;
  std::optional<std::pair<Diagnosis, Reading>> best;
  for (const Grid grid : all_grids()) {
    for (const Scaling& scaling : std::span(kScalings).subspan(grid ? 0 : 1)) {
      for (const Operands& operands : kOperands) {
        Reading reading = refit.given();
        reading.late_change = [=](Reading& r) {
          r.gather_pages();
          for (const Role role : {Role::q, Role::k, Role::v}) {
            if (role >= operands.first && role <= operands.last)
              quantise(r, role, grid, scaling, largest[role]);
          }
        };
        const double share = refit.focus().share_left(reading);
        if (share >= 0.9 * least) continue;
        least = share;
        best = {{Cause::inputs_in_8_bits,
                 fmt::format("it computes in 8 bits: {} are rounded to {}{}", operands.words,
                             grid ? name_of(*grid) : "int8", scaling.words)},
                reading};
      }
    }
  }
  if (!best) return;
  // What follows the first product may be in 16 bits, or in 8 too.
  Reading& reading = best->second;
  for (const DType rest : {DType::bf16, all_grids()[0].value()}) {
    reading.model.probability = reading.model.output = unit_roundoff(rest);
    reading.model.probability_underflow = format_of(rest).weight_underflow;
    reading.model.product = unit_roundoff(DType::bf16);
    refit.offer_unscreened(best->first, reading, least < kProvingShare);
  }
}

}  // namespace attn::diagnosis
