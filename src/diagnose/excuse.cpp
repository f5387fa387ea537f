// Whether shortcuts that a kernel is known to take can make the errors of one case.
#include "diagnose/excuse.hpp"

#include <algorithm>

#include "diagnose/causes.hpp"

namespace attn::diagnosis {
namespace {

constexpr int64_t kScreenRows = 16;
/// Of the roundings that fit the rows around the worst element, so many are tried on the whole.
constexpr size_t kMostTried = 3;

bool has(std::span<const Cause> shortcuts, Cause cause) { return std::ranges::count(shortcuts, cause) != 0; }

double relative_squares(const Comparison& c) {
  return c.error_squares / std::max(c.expected_squares, std::numeric_limits<double>::min());
}

class Search {
 public:
  Search(const Reading& given, std::span<const Cause> shortcuts, Inputs inputs)
      : given_(given), comparisons_(compare_results(given)), shortcuts_(shortcuts), inputs_(inputs) {
    // Unfused attention, which rounds its scores, is differentiated by autograd.
    rounds_dp_ = size_of(given.problem.dtype) == 2 &&
                 (has(shortcuts, Cause::dp_in_16_bits) || has(shortcuts, Cause::scores_in_16_bits));
    for (const Role role : kOutputs) {
      if (comparisons_[role] && !is_rounding(*comparisons_[role], true)) excuse_.left.push_back(role);
    }
  }

  Excuse run() && {
    const std::vector<Rounding> roundings = known_roundings();
    for (const Role role : std::vector(excuse_.left)) {
      if (is_left(role)) try_on(role, roundings);
      if (is_left(role) && is_gradient(role)) try_on(role, in_one_pass(roundings));
      // A gross fault in out is all that will be reported, and the gradients cost far more to refit.
      if (role == Role::out && is_left(role) && comparisons_[role]->worst.ratio > threshold::kFarLarger)
        break;
    }
    return std::move(excuse_);
  }

 private:
  bool is_left(Role role) const { return std::ranges::count(excuse_.left, role) != 0; }

  /// The first leaves the operands as they are: a kernel may take its shortcut only for some calls.
  std::vector<Rounding> known_roundings() const {
    std::vector<Rounding> roundings{{{}, [](Reading&) {}}};
    for (Rounding& rounding : operand_roundings(given_.problem)) {
      // Where one column of Q carries the logits, a rounded scale and a rounded product look the same.
      const Cause cause = rounding.cause.cause;
      if (has(shortcuts_, cause) ||
          (cause == Cause::scale_rounded && has(shortcuts_, Cause::scaled_in_16_bits)))
        roundings.push_back(std::move(rounding));
    }
    return roundings;
  }

  /// Each rounding in the backward pass, after a forward pass with none, or with the one that out showed.
  std::vector<Rounding> in_one_pass(const std::vector<Rounding>& roundings) const {
    if (!has(shortcuts_, Cause::scaled_in_16_bits) || size_of(given_.problem.dtype) != 2) return {};
    if (any_is_on(given_.problem, Option::Effect::bends)) {
      return {{{}, [](Reading& r) {
                 r.model.product += unit_roundoff(r.problem.dtype) / std::sqrt(r.problem.head_dim);
               }}};
    }
    std::vector<Change> forwards{roundings[0].apply};
    if (forward_) forwards.push_back(forward_);
    std::vector<Rounding> mixed;
    for (const Change& forward : forwards) {
      for (const Rounding& backward : roundings) {
        mixed.push_back({backward.cause, [forward, apply = backward.apply](Reading& r) {
                           round_passes_differently(r, forward, apply);
                         }});
      }
    }
    return mixed;
  }

  /// `strictly` leaves no room for the roughness of a shortcut's model.
  bool is_rounding(const Comparison& c, bool strictly = false) const {
    if (c.worst.ratio > 1 || c.lost_nans > 0) return false;
    if (c.typical.ratio <= 1) return true;
    if (strictly) return false;
    const bool by_chance =
        c.typical.ratio < threshold::kMarginalError && c.typical.count <= threshold::kMarginalElements;
    return inputs_ == Inputs::any || by_chance ||
           (c.typical.ratio <= threshold::kRoughModel && is_diffuse(c));
  }

  /// Of a reading of sequences of one length: `role`, and the results that one reference gives with it.
  Comparisons compare(Reading reading, Role role, const Rounding& rounding) const {
    is_gradient(role) ? reading.keep_results({Role::dq, Role::dk, Role::dv})
                      : reading.keep_results({Role::out, Role::lse});
    const DType dtype = reading.problem.dtype;
    allow_for(reading, shortcuts_, inputs_);
    rounding.apply(reading);
    if (rounds_dp_ && (role == Role::dq || role == Role::dk)) allow_rounded_dp(reading, dtype, inputs_);
    return compare_results(reading);
  }

  void try_on(Role role, const std::vector<Rounding>& roundings) {
    const auto place = place_of(given_.problem, role, worst_index(*comparisons_[role]));
    if (!place || roundings.empty()) return;
    if (roundings.size() == 1) return try_on_whole(role, roundings[0]);
    const Reading rows = Excerpt(given_, role, *place, kScreenRows).cut(given_);
    std::vector<std::pair<double, const Rounding*>> fitting;
    for (const Rounding& rounding : roundings) {
      const Comparison c = *compare(rows, role, rounding)[role];
      if (is_rounding(c)) fitting.emplace_back(relative_squares(c), &rounding);
    }
    std::ranges::sort(fitting);
    fitting.resize(std::min(fitting.size(), kMostTried));
    for (const auto& [squares, rounding] : fitting) {
      try_on_whole(role, *rounding);
      if (is_left(role)) continue;
      if (!is_gradient(role)) forward_ = rounding->apply;
      const double before = relative_squares(*compare_results(rows)[role]);
      if (!excuse_.evident && !rounding->cause.text.empty() && squares < kShareOfOtherRoundings * before)
        excuse_.evident = *rounding;
      return;
    }
  }

  void try_on_whole(Role role, const Rounding& rounding) {
    std::vector<Role> fitting = excuse_.left;
    const bool ragged = given_.problem.ragged();
    for (int64_t i = 0; i < (ragged ? given_.problem.batch : 1) && !fitting.empty(); ++i) {
      Reading part = given_;
      if (ragged) part.keep_sequence(i);
      const Comparisons comparisons = compare(part, role, rounding);
      std::erase_if(fitting, [&](Role r) { return !comparisons[r] || !is_rounding(*comparisons[r]); });
    }
    for (const Role fitted : fitting) {
      // No sequence holds the rows between them, and no rounding writes there.
      if (place_of(given_.problem, fitted, comparisons_[fitted]->worst.index) ||
          comparisons_[fitted]->worst.ratio <= 1) {
        std::erase(excuse_.left, fitted);
      }
    }
  }

  const Reading& given_;
  Comparisons comparisons_;
  std::span<const Cause> shortcuts_;
  Inputs inputs_;
  bool rounds_dp_;
  Change forward_;  ///< The rounding that fits the forward results.
  Excuse excuse_;
};

}  // namespace

void allow_for(Reading& reading, std::span<const Cause> shortcuts, Inputs inputs) {
  const DType dtype = reading.problem.dtype;
  // A truncated result loses up to 2u, and a truncated P takes up to u more from it on average.
  if (dtype != DType::f32 && has(shortcuts, Cause::truncation)) reading.model.output *= 3;
  if (size_of(dtype) != 2) return;
  if (has(shortcuts, Cause::scores_in_16_bits)) allow_rounded_scores(reading);
  if (has(shortcuts, Cause::sums_in_16_bits)) allow_narrow_sums(reading, inputs);
}

Excuse excuse(const Reading& given, std::span<const Cause> shortcuts, Inputs inputs) {
  return Search(given, shortcuts, inputs).run();
}

}  // namespace attn::diagnosis
