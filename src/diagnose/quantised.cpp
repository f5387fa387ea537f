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
  const char* flag;
};
constexpr Operands kOperands[] = {{"Q, K and V", Role::q, Role::v, "qk={0},v={0}"},
                                  {"Q and K", Role::q, Role::k, "qk={0}"},
                                  {"K and V", Role::k, Role::v, "qk={0},v={0}"}};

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

/// To int8, with a scale for each block of rows. With `centred`, the rows' mean is left out of the rounding.
void quantise_blocks(Reading& r, Role role, int64_t rows, bool centred) {
  const Dims size = r.tensors[role].size;
  std::vector<double> values = host_values(*r.device, r.tensors[role]);
  const int64_t columns = size[kColumn];
  const int64_t per_head = size[kRow] * columns;
  for (int64_t first = 0; first < std::ssize(values); first += per_head) {
    const std::span head(&values[first], per_head);
    std::vector<double> means(columns);
    for (int64_t i = 0; centred && i < per_head; ++i)
      means[i % columns] += head[i] / static_cast<double>(size[kRow]);
    for (int64_t begin = 0; begin < per_head; begin += rows * columns) {
      const int64_t end = std::min(begin + rows * columns, per_head);
      double step = 0;
      for (int64_t i = begin; i < end; ++i)
        step = std::max(step, std::abs(head[i] - means[i % columns]) / kLargestInt8);
      for (int64_t i = begin; i < end && step > 0; ++i)
        head[i] = means[i % columns] + step * std::nearbyint((head[i] - means[i % columns]) / step);
    }
  }
  const Dims strides = dense_strides(size);
  r.map(role, DType::f32,
        [&](const Dims& at, double) { return values[TensorView{.stride = strides}.offset(at)]; });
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

std::string with_flag(const std::string& text, const std::string& computes) {
  return fmt::format("it computes in 8 bits: {}; if that is by design, pass --computes {}", text, computes);
}

bool may_be_of_8_bits(const Refit& refit) {
  return !is_scaled(refit.problem().dtype) && refit.problem().computes.empty() && refit.is_wrong(Role::out) &&
         !is_gradient(refit.focus().role()) && !has_few_weights(refit.problem()) &&
         refit.comparisons()[refit.focus().role()]->non_finite == 0;
}

bool looks_rounded(const Refit& refit) {
  const Comparison& wrong = *refit.comparisons()[refit.focus().role()];
  return errs_in_most_rows(*refit.comparisons()[Role::out]) &&
         wrong.error_squares <= kLargestError * kLargestError * wrong.expected_squares;
}

double largest_in(const Reading& reading, Role role) {
  return maxima_of(host_values(*reading.device, reading.tensors[role]), 1)[0];
}

/// With the allowances that `--computes` gives.
Reading declaring(Reading reading, const std::string& computes) {
  const bool replay = reading.model.replay;
  reading.problem.computes = computes;
  reading.model = ErrorModel::standard(reading.problem);
  reading.model.replay = replay;
  return reading;
}

void offer_computes(Refit& refit, const std::string& words, const std::string& computes) {
  refit.offer_unscreened(
      {Cause::inputs_in_8_bits,
       fmt::format("the error is as large as if {}; if that is by design, pass --computes {}", words,
                   computes)},
      declaring(refit.given(), computes));
}

/// The rounding of Q can be repeated, which shows it at any logits. That of P follows the kernel's tiles.
void try_narrow_queries(Refit& refit) {
  const DType cache = refit.problem().dtype_of(Role::k);
  const std::string_view name = name_of(cache);
  const double largest = largest_in(refit.given(), Role::q);
  // P leaves about half of the error. A Q that is rounded for no reason adds as much.
  constexpr double kShareBesideP = 0.85;
  for (const Scaling& scaling : kScalings) {
    Reading reading = refit.given();
    reading.late_change = [=](Reading& r) { quantise(r, Role::q, cache, scaling, largest); };
    const double share = refit.focus().share_left(reading);
    if (share >= kShareBesideP || (share >= kProvingShare && !looks_rounded(refit))) continue;
    const std::string text =
        fmt::format("Q is rounded to the cache's {}{}, and P may be too", name, scaling.words);
    refit.offer_unscreened({Cause::inputs_in_8_bits, with_flag(text, fmt::format("qk={0},p={0}", name))},
                           declaring(reading, fmt::format("p={}", name)), share < kProvingShare);
  }
}

}  // namespace

void try_narrow_products(Refit& refit) {
  if (!refit.problem().is_quantised() || !may_be_of_8_bits(refit)) return;
  try_narrow_queries(refit);
  if (refit.answer() || !looks_rounded(refit)) return;
  // Rounding errors are like noise: everywhere, and unrelated to the right values.
  constexpr double kLargestAlignment = 0.2;
  const Comparison& out = *refit.comparisons()[Role::out];
  if (!is_diffuse(out) || std::abs(out.error_dot_expected) >
                              kLargestAlignment * std::sqrt(out.error_squares * out.expected_squares))
    return;
  // The error must be of that type's size, and too large for sums in 16 bits, which grow with the keys.
  const Problem& p = refit.problem();
  const double of_sums = unit_roundoff(p.dtype) * std::sqrt(static_cast<double>(p.kv_len) / 32);
  const double least = std::max(unit_roundoff(p.dtype_of(Role::k)) / 8, of_sums);
  if (out.error_squares < least * least * out.expected_squares) return;
  const std::string dtype(name_of(p.dtype_of(Role::k)));
  offer_computes(refit, "P were rounded to the cache's " + dtype, "p=" + dtype);
  offer_computes(refit, "Q and P were rounded to the cache's " + dtype, fmt::format("qk={0},p={0}", dtype));
}

void try_narrow_operands(Refit& refit) {
  if (!may_be_of_8_bits(refit) || !looks_rounded(refit) || refit.problem().is_quantised()) return;
  PerRole<double> largest;
  for (const Role role : {Role::q, Role::k, Role::v}) largest[role] = largest_in(refit.given(), role);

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
        const std::string_view name = grid ? name_of(*grid) : "int8";
        best = {{Cause::inputs_in_8_bits,
                 with_flag(fmt::format("{} are rounded to {}{}", operands.words, name, scaling.words),
                           fmt::format(fmt::runtime(operands.flag), name))},
                reading};
      }
    }
  }
  // These need whole heads, so they cannot wait until the reading is cut.
  constexpr int64_t kMostElements = 1 << 20;
  const Tensors& given = refit.given().tensors;
  const bool is_small =
      !refit.problem().ragged() && given[Role::q].count() + given[Role::k].count() <= kMostElements;
  for (const auto& [q_rows, k_rows] : {std::pair{1, 1}, {32, 64}, {64, 64}, {128, 64}, {128, 128}}) {
    for (int centred = 0; centred < 2 && is_small; ++centred) {
      Reading reading = refit.given();
      quantise_blocks(reading, Role::q, q_rows, false);
      quantise_blocks(reading, Role::k, k_rows, centred == 1);
      const double share = refit.focus().share_left(reading);
      if (share >= 0.9 * least) continue;
      least = share;
      const std::string text =
          fmt::format("Q and K{} are rounded to int8, with a scale for each block of rows",
                      centred == 1 ? " less its mean" : "");
      best = {{Cause::inputs_in_8_bits, with_flag(text, "qk=int8")}, reading};
    }
  }
  if (!best) return;
  // What follows the first product may be in 16 bits, or in 8 too.
  Reading& reading = best->second;
  for (const DType rest : {DType::bf16, all_grids()[0].value()}) {
    reading.model.probability = reading.model.output = unit_roundoff(rest);
    reading.model.probability_underflow = format_of(rest).weight_underflow;
    reading.model.product = unit_roundoff(DType::bf16);
    Diagnosis cause = best->first;
    if (is_scaled(rest)) cause.text += fmt::format(",p={}", name_of(rest));
    refit.offer_unscreened(cause, reading, least < kProvingShare);
  }
}

}  // namespace attn::diagnosis
