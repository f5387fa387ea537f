#include <algorithm>
#include <bit>
#include <set>

#include "core/stopwatch.hpp"
#include "triage/resize.hpp"
#include "triage/steps.hpp"

namespace attn {
namespace {

using enum Dimension;

constexpr int64_t kStepsOfOne = 300;

std::set<int64_t> smaller_sizes(Dimension dimension, int64_t size) {
  if (dimension == head_dim) return {8, 16, 32, 64, 128};
  std::set<int64_t> sizes{1, 2, size / 2, size - 1};
  // Kernels change their method at powers of two.
  for (int64_t limit = 4; limit < size; limit *= 2) sizes.insert({limit, limit + 1});
  if (dimension <= group) {
    sizes.insert(3);
    return sizes;
  }
  // Lengths that keep the tail.
  for (const int64_t tile : {16, 64, 128, 256}) sizes.insert({size % tile, size % tile + tile});
  return sizes;
}

/// With one sequence less, or with one of them shorter.
std::vector<Problem> simpler_sequences(const Problem& problem) {
  const std::vector<SequenceChoice> all = sequences_of(problem);
  std::vector<Problem> problems;
  for (int64_t i = problem.batch - 1; i >= 0 && problem.batch > 1; --i) {
    std::vector<SequenceChoice> rest = all;
    rest.erase(rest.begin() + i);
    problems.push_back(with_sequences(problem, rest));
  }
  for (int64_t i = 0; i < problem.batch; ++i) {
    std::vector<SequenceChoice> halved = all;
    halved[i].kv_len -= halved[i].kv_len / 2;
    if (!problem.cu_seqlens_q.empty()) halved[i].q_len -= halved[i].q_len / 2;
    if (const Problem shorter = with_sequences(problem, halved); shorter != problem)
      problems.push_back(shorter);
  }
  return problems;
}

class Shrinker {
 public:
  Shrinker(Lab& lab, Failure& failure, double seconds, const std::vector<std::vector<Trait>>& foreign)
      : lab_(lab), failure_(failure), seconds_(seconds), foreign_(foreign), first_(failure.trial.problem()) {}

  /// Leaves a quarter of the time for `explain`.
  void reduce() {
    if (strikes_by_chance()) {
      std::erase_if(failure_.needs, [](Trait trait) {
        return rule_of(trait).kind == TraitRule::Kind::size && rule_of(trait).reach == Reach::ordinary;
      });
    }
    for (bool progress = true; progress;) {
      progress = false;
      for (const Dimension dimension : {batch, kv_heads, group, window, length, q_len, kv_len, head_dim})
        progress = reduce(dimension) || progress;
      while (problem().ragged() && failure_.trial.earlier.empty() && reduce_sequences()) progress = true;
    }
  }

  void explain() {
    for (const Dimension dimension : {batch, kv_heads}) {
      const bool lone = dimension == batch ? problem().batch == 1 : problem().heads == 1;
      if (lone && size_along(first_, dimension) > 1) failure_.irrelevant_sizes.push_back(dimension);
    }
    // A slight error, or a statistic, passes in a smaller case for want of evidence.
    if (failure_.is_slight() || failure_.symptom().code == Code::bad_dropout || strikes_by_chance()) return;
    // A stride shows only along an axis of more than one element.
    const int64_t least = failure_.culprits.empty() ? 2 : 3;
    for (const Dimension dimension : {batch, kv_heads, group}) explain_count(dimension, least);
    if (failure_.is_needed(Trait::wide_window)) explain_threshold(window);
    const size_t known = failure_.bounds.size();
    if (problem().q_len == problem().kv_len && explain_length(length) && lab_.plain().same_length) return;
    const size_t tied = failure_.bounds.size();
    if (!explain_length(q_len)) explain_few_queries();
    explain_length(kv_len);
    // A bound on one length says more than one on both.
    if (tied > known && failure_.bounds.size() > tied) failure_.bounds.erase(failure_.bounds.begin() + known);
  }

 private:
  const Problem& problem() const { return failure_.trial.problem(); }
  bool has_time(double share) const {
    // Compiling is free, up to a point.
    const double compiling = std::min(lab_.runner().compile_seconds() - compiled_before_, 2 * seconds_);
    return watch_.seconds() - compiling < share * seconds_;
  }

  /// Whether only some draws of its unusual values fail. A size then changes the odds, and proves nothing.
  bool strikes_by_chance() {
    constexpr int kDraws = 3;
    const bool of_values = failure_.is_needed(Trait::logit_values) || failure_.is_needed(Trait::value_values);
    if (!of_values || failure_.symptom().manner != Manner::values || failure_.trial.subject.source)
      return false;
    Trial other = failure_.trial;
    for (int draw = 0; draw < kDraws && has_time(1); ++draw) {
      ++other.subject.recipe.seed;
      if (Failure scratch = failure_; lab_.attempt(scratch, other, Likeness::loose) == Attempt::gone)
        return true;
    }
    return false;
  }

  /// A few wrong numbers fit many causes, and a mask of a few keys shows no shape.
  bool is_too_small(const Problem& smaller) const {
    constexpr int64_t kLeast = 8;
    const Code code = failure_.symptom().code;
    if (failure_.blamed() || (code != Code::mismatch && code != Code::wrong_mask)) return false;
    return smaller.kv_len < std::min(problem().kv_len, kLeast) ||
           smaller.q_len < std::min(problem().q_len, kLeast);
  }

  bool meets_another_fault(const Trial& trial) const {
    return std::ranges::any_of(foreign_, [&](const std::vector<Trait>& needs) {
      return has_all(trial, needs, lab_.plain()) && !has_all(failure_.trial, needs, lab_.plain());
    });
  }

  /// The traits that named the failure must stay, and with them its name.
  bool holds(const Trial& trial) {
    if (!has_all(trial, failure_.needs, lab_.plain()) || is_too_small(trial.problem()) ||
        meets_another_fault(trial) || !has_time(0.75) || !tried_.insert(to_json_text(trial)).second)
      return false;
    Failure candidate = failure_;
    const Likeness likeness = failure_.blamed() ? Likeness::loose : Likeness::strict;
    if (lab_.attempt(candidate, trial, likeness) != Attempt::holds) return false;
    // With one key, many faults show in the LSE alone, which tells a user less.
    if (candidate.symptom().tensor == Role::lse && failure_.symptom().tensor != Role::lse) return false;
    if (candidate.symptom().pass > failure_.symptom().pass ||
        (candidate.is_slight() && !failure_.is_slight()))
      return false;
    failure_ = std::move(candidate);
    return true;
  }

  bool reduce(Dimension dimension) {
    if (dimension == head_dim && failure_.is_needed(Trait::head_size)) return false;
    const int64_t size = size_along(problem(), dimension);
    return std::ranges::any_of(smaller_sizes(dimension, size), [&](int64_t candidate) {
      // Steps of one would take long from a large size, and gain little.
      const bool is_worth_it =
          candidate + 1 < size || size < kStepsOfOne || std::has_single_bit<uint64_t>(candidate);
      return candidate > 0 && candidate < size && is_worth_it &&
             holds(resized(failure_.trial, dimension, candidate));
    });
  }

  bool reduce_sequences() {
    return std::ranges::any_of(simpler_sequences(problem()), [&](const Problem& simpler) {
      Trial trial = failure_.trial;
      trial.problem() = simpler;
      return holds(trial);
    });
  }

  Attempt look_at(Dimension dimension, int64_t size) {
    Failure scratch = failure_;
    return has_time(1) ? lab_.attempt_closely(scratch, resized(failure_.trial, dimension, size))
                       : Attempt::unclear;
  }
  bool note(Dimension dimension, Bound::Kind kind, int64_t value) {
    failure_.bounds.push_back({dimension, kind, value});
    return true;
  }

  void explain_count(Dimension dimension, int64_t least) {
    const int64_t count = size_along(problem(), dimension);
    const bool is_said = count >= 65536 || (dimension == group && count == 2);
    if (count >= least && !is_said && look_at(dimension, count - 1) == Attempt::gone)
      note(dimension, Bound::Kind::above, count - 1);
  }

  /// Long lengths are not shrunk one by one.
  bool explain_threshold(Dimension dimension) {
    const int64_t size = size_along(problem(), dimension);
    if (size <= 2) return false;
    const int64_t lower =
        size < kStepsOfOne ? size - 1 : static_cast<int64_t>(std::bit_floor<uint64_t>(size - 1));
    for (const int64_t limit : std::set<int64_t, std::greater<>>{size - 1, lower}) {
      if (look_at(dimension, limit) == Attempt::gone) return note(dimension, Bound::Kind::above, limit);
    }
    return false;
  }

  bool explain_length(Dimension dimension) {
    const int64_t size = size_along(problem(), dimension);
    for (const int64_t tile : {64, 128}) {
      // Longer by whole tiles it still fails, so the tail is what counts.
      if (size % tile == 0 || look_at(dimension, round_up(size, tile)) != Attempt::gone) continue;
      if (look_at(dimension, size + tile) != Attempt::holds) break;
      return note(dimension, Bound::Kind::no_multiple_of, tile);
    }
    return explain_threshold(dimension);
  }

  /// Kernels have a path of their own for decoding.
  void explain_few_queries() {
    const int64_t count = size_along(problem(), q_len);
    if (count > 0 && count <= 8 && look_at(q_len, 128) == Attempt::gone &&
        look_at(q_len, 128 + count) == Attempt::gone)
      note(q_len, Bound::Kind::at_most, count);
  }

  Lab& lab_;
  Failure& failure_;
  double seconds_;
  const std::vector<std::vector<Trait>>& foreign_;
  Problem first_;
  double compiled_before_ = lab_.runner().compile_seconds();
  Stopwatch watch_;
  std::set<std::string> tried_;
};

}  // namespace

void shrink(Lab& lab, Failure& failure, double seconds, const std::vector<std::vector<Trait>>& foreign) {
  Shrinker shrinker(lab, failure, seconds, foreign);
  shrinker.reduce();
  shrinker.explain();
}

}  // namespace attn
