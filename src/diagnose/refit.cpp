#include "diagnose/refit.hpp"

#include <algorithm>
#include <unordered_set>
#include <utility>

namespace attn::diagnosis {
namespace {

constexpr int64_t kFocusRows = 16;
/// Stands for an error that is not finite. Its square still is.
constexpr double kHugeError = 1e100;
/// A reading that leaves so little of the error has no rival.
constexpr double kDecisiveShare = 0.01;
/// One that leaves so little is right even where its allowances are too wide to say so, as on junk keys.
constexpr double kProvingShare = 1e-8;
/// A later, less simple reading goes first only if it leaves this much less.
constexpr double kClearlyLess = 0.7;

double excess_of(const Comparison& comparison) {
  return std::max(comparison.typical.ratio, comparison.worst.ratio);
}

/// Whether over a quarter of some first keys of a reading of one KV head have come before.
bool has_equal_keys(Reading part) {
  constexpr int64_t kLeastKeys = 64;
  constexpr int64_t kMostKeys = 4096;
  const int64_t keys = part.problem.kv_len = std::min(part.problem.kv_len, kMostKeys);
  part.gather_pages();
  const std::vector<double> k = host_values(*part.device, part.tensors[Role::k].slice(kRow, 0, keys));
  const size_t bytes = part.problem.head_dim * sizeof(double);
  std::unordered_set<std::string_view> different;
  for (int64_t seen = 1; seen <= keys; ++seen) {
    different.emplace(reinterpret_cast<const char*>(k.data()) + (seen - 1) * bytes, bytes);
    if (seen >= std::min(keys, kLeastKeys) && 4 * (seen - std::ssize(different)) > seen) return true;
  }
  return false;
}

}  // namespace

Excerpt::Excerpt(const Reading& given, Role role, const Place& worst, int64_t rows)
    : role_(role), worst_(worst), columns_(given.tensors[role].size[kColumn]) {
  const Sequence sequence = given.problem.sequence(worst.sequence);
  const int64_t length = has_key_rows(role) ? sequence.kv_len : sequence.q_len;
  rows_ = std::min(rows, length);
  first_row_ = std::clamp<int64_t>(worst.row - rows_ / 2, 0, length - rows_);
  given_ = values_of(cut(given), true);
  wrong_rows_.resize(rows_);
  for (size_t i = 0; i < given_.error.size(); ++i) {
    if (std::abs(given_.error[i]) > given_.allowance[i]) wrong_rows_[i / columns_] = 1;
  }
  if (std::ranges::count(wrong_rows_, 1) == 0) std::ranges::fill(wrong_rows_, 1);
}

Reading Excerpt::cut(Reading reading) const {
  const bool keys = has_key_rows(role_);
  reading.keep_results({role_});
  reading.keep_sequence(worst_.sequence);
  keys ? reading.keep_kv_head(worst_.head) : reading.keep_head(worst_.head);
  reading.apply_late_change();
  if (!keys) reading.keep_rows(first_row_, rows_);
  return reading;
}

Excerpt::Values Excerpt::values_of(const Reading& part, bool with_allowance) const {
  const Reference reference = part.compute();
  const auto fetch = [&](const TensorView& tensor) {
    return host_values(*part.device, tensor.slice(kRow, has_key_rows(role_) ? first_row_ : 0, rows_));
  };
  Values values{fetch(reference.expected[role_].value), fetch(part.tensors[role_])};
  for (size_t i = 0; i < values.error.size(); ++i) {
    double& error = values.error[i];
    error = std::isinf(error) && std::isinf(values.expected[i]) ? 0 : error - values.expected[i];
    if (!std::isfinite(error)) error = kHugeError;
  }
  if (with_allowance) values.allowance = fetch(reference.expected[role_].typical);
  return values;
}

double Excerpt::wrong_squares(const Values& values, bool weighted) const {
  double squares = 0;
  for (size_t i = 0; i < values.error.size(); ++i) {
    if (wrong_rows_[i / columns_] == 0 || !std::isfinite(given_.allowance[i])) continue;
    const double error = weighted ? values.error[i] / given_.allowance[i] : values.error[i];
    squares += error * error;
  }
  return squares;
}

double Excerpt::share_left(const Values& values) const {
  // A slight fault shows in the elements with small allowances; after a gross one they mean nothing.
  const double left = wrong_squares(values, false);
  return left == 0 ? 0
                   : std::min(left / wrong_squares(given_, false),
                              wrong_squares(values, true) / wrong_squares(given_, true));
}

double Excerpt::share_left(const Reading& reading) const {
  return reading.tensors[role_] ? share_left(values_of(cut(reading))) : 1;
}

Comparisons compare_results(const Reading& reading) {
  const Reference reference = reading.compute();
  Comparisons comparisons;
  for (const Role role : kOutputs) {
    if (reading.tensors[role]) comparisons[role] = reading.compare(reference, role);
  }
  return comparisons;
}

const Dims& worst_index(const Comparison& comparison) {
  return comparison.worst.ratio > comparison.typical.ratio ? comparison.worst.index
                                                           : comparison.typical.index;
}

bool is_diffuse(const Comparison& comparison) {
  // Rounding has a short tail, so that many rows come near the worst. Rows with no error at all do not count.
  const auto rows_above = [&](double ratio) {
    return std::ranges::count_if(comparison.row_ratios, [ratio](float row) { return row > ratio; });
  };
  return 20 * rows_above(0.4 * comparison.typical.ratio) >= rows_above(0.05);
}

Refit::Refit(Reading given, double work, Inputs inputs)
    : given_(std::move(given)),
      work_limit_(*given_.work + work),
      inputs_(inputs),
      comparisons_(compare_results(given_)) {
  choose_focus();
}

void Refit::choose_focus() {
  // The forward results are the cheapest to refit. A gradient may be far beyond the typical allowance by
  // rounding alone, so among gradients the worst allowance decides.
  const auto rank = [&](Role role) {
    const Comparison& c = *comparisons_[role];
    if (!is_gradient(role) && excess_of(c) > 1.5) return std::pair(role == Role::out ? 4 : 3, 0.0);
    if (c.worst.ratio > 1) return std::pair(2, c.worst.ratio);
    return std::pair(is_gradient(role) ? 0 : 1, c.typical.ratio);
  };
  const auto place = [&](Role role) { return place_of(problem(), role, worst_index(*comparisons_[role])); };
  std::optional<Role> best;
  for (const Role role : kOutputs) {
    if (!is_wrong(role)) continue;
    if (!place(role)) return;  // No reading changes a row that belongs to no sequence.
    if (!best || rank(role) > rank(*best)) best = role;
  }
  if (!best) return;
  focus_ = excerpt_of(*best, kFocusRows);
  keys_repeat_ = has_equal_keys(focus_->cut(given_));
  if (is_gradient(*best) && comparisons_[Role::out] && place(Role::out)) {
    forward_ = excerpt_of(Role::out, kFocusRows);
  }
}

Excerpt Refit::excerpt_of(Role role, int64_t rows) const {
  return {given_, role, *place_of(problem(), role, worst_index(*comparisons_[role])), rows};
}

bool Refit::is_wrong(Role role) const { return comparisons_[role] && excess_of(*comparisons_[role]) > 1; }

bool Refit::beyond_worst() const {
  return std::ranges::any_of(comparisons_.items, [](const auto& c) { return c && c->worst.ratio > 1; });
}

bool Refit::may_be_rounding() const { return keys_repeat_ && !beyond_worst() && !given_.model.replay; }

bool Refit::open() const {
  return focus_ && answer_fit_ != Fit::typical && (!is_limited_ || *given_.work < work_limit_);
}

double Refit::screen(const Reading& reading) const {
  // The true reading of a wrong gradient makes out no worse, and out is far cheaper to try.
  constexpr double kSpoilt = 1.05;
  if (forward_ && forward_->share_left(reading) > kSpoilt) return kSpoilt;
  return focus_->share_left(reading);
}

bool Refit::is_promising(const Reading& reading) const { return screen(reading) <= 0.5; }

Refit::Candidate Refit::screened(const Diagnosis& cause, const Change& change) const {
  Candidate candidate{cause, given_};
  change(candidate.reading);
  candidate.share = screen(candidate.reading);
  candidate.proven = candidate.share < kProvingShare;
  return candidate;
}

void Refit::offer(const Diagnosis& cause, const Change& change, double limit) {
  if (open()) admit(screened(cause, change), limit);
}

void Refit::offer_rivals(const std::vector<std::pair<Diagnosis, Change>>& readings, double limit) {
  std::vector<Candidate> rivals;
  rivals.reserve(readings.size());
  for (const auto& [cause, change] : readings) rivals.push_back(screened(cause, change));
  std::ranges::stable_sort(rivals, {}, &Candidate::share);
  for (Candidate& rival : rivals) {
    if (answer_fit_ != Fit::typical) admit(std::move(rival), limit);
  }
}

void Refit::admit(Candidate candidate, double limit) {
  if (candidate.share > (may_be_rounding() ? kDecisiveShare : limit)) return;
  if (candidate.share > kDecisiveShare) return waiting_.push_back(std::move(candidate));
  judge(candidate);
}

void Refit::offer_unscreened(const Diagnosis& cause, Reading reading, bool proven) {
  if (open()) judge({cause, std::move(reading), 0, proven});
}

void Refit::settle() {
  while (!waiting_.empty() && answer_fit_ != Fit::typical) {
    auto best = waiting_.begin();
    for (auto other = best; other != waiting_.end(); ++other) {
      if (other->share < kClearlyLess * best->share) best = other;
    }
    judge(*best);
    waiting_.erase(best);
    if (*given_.work >= work_limit_)
      std::erase_if(waiting_, [](const Candidate& other) { return !is_shortcut(other.cause.cause); });
  }
  waiting_.clear();
}

Refit::Fit Refit::fit_of(const Candidate& candidate) const {
  Fit fit = Fit::typical;
  const auto weigh = [&](const Comparison& c) {
    // A shortcut is only a warning, so it may leave no fault behind: no local one, and none that hides in
    // the worst-case allowance of a long sum whose errors cannot line up.
    const bool is_rounding =
        is_diffuse(c) && (inputs_ == Inputs::any || c.typical.ratio <= threshold::kRoughModel);
    const bool loose = beyond_worst() && (!is_shortcut(candidate.cause.cause) || is_rounding);
    if (c.typical.ratio > 1) fit = std::min(fit, loose ? Fit::worst : Fit::none);
    if (c.worst.ratio > 1 || c.non_finite > 0 || c.lost_nans > 0) fit = Fit::none;
  };
  const Reading& whole = candidate.reading;
  for (const Role role : kOutputs) {
    if (comparisons_[role] && !whole.tensors[role]) weigh(*comparisons_[role]);
  }
  const bool by_sequence = whole.late_change && whole.problem.ragged();
  Comparison total;  // Of the focus's result.
  for (int64_t i = 0; i < (by_sequence ? whole.problem.batch : 1) && fit != Fit::none; ++i) {
    Reading part = whole;
    if (by_sequence) part.keep_sequence(i);
    part.apply_late_change();
    const Comparisons comparisons = compare_results(part);
    for (const std::optional<Comparison>& comparison : comparisons.items) {
      if (comparison) weigh(*comparison);
    }
    const Comparison& focus = *comparisons[focus_->role()];
    total.checked += focus.checked;
    total.unchecked += focus.unchecked;
    total.error_squares += focus.error_squares;
    total.expected_squares += focus.expected_squares;
  }
  if (candidate.proven) return fit;
  const Comparison& given = *comparisons_[focus_->role()];
  // A reading under which most rows are too blunt to check would fit anything.
  if (total.unchecked - given.unchecked >= total.checked) return Fit::none;
  // One row's error may hang on one score, and so suit a wrong reading by chance. The other rows then lose.
  const bool gains =
      total.error_squares * given.expected_squares < given.error_squares * total.expected_squares;
  return gains || candidate.share <= kDecisiveShare ? fit : Fit::none;
}

void Refit::judge(const Candidate& candidate) {
  if (const Fit fit = fit_of(candidate); fit > answer_fit_) {
    answer_ = candidate.cause;
    answer_fit_ = fit;
  }
}

}  // namespace attn::diagnosis
