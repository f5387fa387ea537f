#pragma once

#include "core/thresholds.hpp"
#include "diagnose/diagnose.hpp"
#include "diagnose/reading.hpp"

namespace attn::diagnosis {

using Change = std::function<void(Reading&)>;
using Comparisons = PerRole<std::optional<Comparison>>;

/// Some rows of one head of a result, around its worst element. Readings are screened on it.
class Excerpt {
 public:
  /// The values of one reading, on the host: (row, column).
  struct Values {
    std::vector<double> expected, error, allowance;
  };

  Excerpt(const Reading& given, Role role, const Place& worst, int64_t rows);

  Role role() const { return role_; }
  const Place& worst() const { return worst_; }
  int64_t columns() const { return columns_; }
  /// Under the problem as it was given.
  const Values& given() const { return given_; }
  /// Cuts a reading down to what these rows need.
  Reading cut(Reading reading) const;
  /// Of a reading that is cut.
  Values values_of(const Reading& part, bool with_allowance = false) const;
  /// The squared error of the wrong rows, or of all if none is wrong, as a share of the given reading's.
  double share_left(const Values& values) const;
  double share_left(const Reading& reading) const;

 private:
  double wrong_squares(const Values& values, bool weighted) const;

  Role role_;
  Place worst_;
  int64_t first_row_, rows_, columns_;
  Values given_;
  std::vector<uint8_t> wrong_rows_;
};

/// The search for a reading that fits. Causes offer readings, simplest first.
class Refit {
 public:
  /// It closes once its readings have done so much Reading::work.
  Refit(Reading given, double work, Inputs inputs);

  /// From now on it stays open for shortcuts, whatever the work.
  void lift_work_limit() { is_limited_ = false; }

  const Reading& given() const { return given_; }
  const Problem& problem() const { return given_.problem; }
  Inputs inputs() const { return inputs_; }
  const Comparisons& comparisons() const { return comparisons_; }
  bool is_wrong(Role role) const;
  bool beyond_worst() const;
  /// Equal keys round alike: their errors add up, and so few differ that some reading suits them by chance.
  bool keys_repeat() const { return keys_repeat_; }
  /// Whether that alone could explain the excess.
  bool may_be_rounding() const;
  bool has_focus() const { return focus_.has_value(); }
  /// Around the worst element of the result that shows the fault best.
  const Excerpt& focus() const { return *focus_; }
  /// The focus if that is in out or lse; otherwise around the worst element of out, if there is one.
  const Excerpt& forward_focus() const { return forward_ ? *forward_ : *focus_; }
  /// Around the worst element of a wrong result.
  Excerpt excerpt_of(Role role, int64_t rows) const;
  /// Whether more readings are wanted.
  bool open() const;

  /// `limit` is the largest share of the focus's squared error that the reading may leave.
  void offer(const Diagnosis& cause, const Change& change, double limit = 0.5);
  /// For readings so alike that several may fit: the one that leaves least of the error goes first.
  void offer_rivals(const std::vector<std::pair<Diagnosis, Change>>& readings, double limit);
  /// Whether the reading passes the screen of `offer`.
  bool is_promising(const Reading& reading) const;
  /// Judges a reading for which the caller has evidence of its own, at once. With `proven`, the evidence is
  /// so strong that the reading may leave most rows too blunt to check.
  void offer_unscreened(const Diagnosis& cause, Reading reading, bool proven = false);
  /// Judges the readings that passed the screen, best first.
  void settle();
  const std::optional<Diagnosis>& answer() const { return answer_; }

 private:
  struct Candidate {
    Diagnosis cause;
    Reading reading;
    double share = 0;
    bool proven = false;
  };
  enum class Fit { none, worst, typical };

  void choose_focus();
  double screen(const Reading& reading) const;
  Candidate screened(const Diagnosis& cause, const Change& change) const;
  void admit(Candidate candidate, double limit);
  Fit fit_of(const Candidate& candidate) const;
  void judge(const Candidate& candidate);

  Reading given_;
  double work_limit_;
  bool is_limited_ = true;
  Inputs inputs_;
  Comparisons comparisons_;
  std::optional<Excerpt> focus_, forward_;
  bool keys_repeat_ = false;
  std::vector<Candidate> waiting_;
  std::optional<Diagnosis> answer_;
  Fit answer_fit_ = Fit::none;
};

/// Of each result of a reading that has no late change.
Comparisons compare_results(const Reading& reading);
/// Of the element that is furthest beyond either allowance.
const Dims& worst_index(const Comparison& comparison);
/// Whether an excess is the tail of an error that many rows share, not the fault of a few.
bool is_diffuse(const Comparison& comparison);

}  // namespace attn::diagnosis
