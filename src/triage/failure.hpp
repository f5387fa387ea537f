#pragma once

#include "triage/traits.hpp"
#include "trial/observation.hpp"

namespace attn {

/// How a failure shows. Failures of different manners are different faults.
enum class Manner {
  values,  ///< A result is wrong or not finite, and nothing says so.
  fault,   ///< The process or the device is lost.
  hang,
  other,  ///< Its code says it all.
};

/// What one observation shows of a failure, without words.
struct Symptom {
  Code code;
  Manner manner;
  Pass pass;
  std::optional<Role> tensor;
  std::optional<Cause> cause;
  std::optional<Size> size;
  PerRole<double> excess;  ///< Each result's largest error over its typical allowance.
  std::string detail;      ///< Tells symptoms of one code apart. It is only ever compared.

  bool has_pattern() const { return cause && kind_of(*cause) == CauseKind::pattern; }
  /// An infinite LSE only says that a row was given no weight.
  bool has_nan() const { return code == Code::non_finite_output && tensor != Role::lse; }
};

/// The observation must have a finding.
Symptom symptom_of(const Observation& observation);
/// Whether two symptoms may be of one fault, sizes and causes aside.
bool look_alike(const Symptom& a, const Symptom& b);
/// Whether each has a cause, and the two cannot be of one fault.
bool differ_in_cause(const Symptom& a, const Symptom& b);
/// Whether the first errs by far more. A result that is not finite errs by more than any that is, and a wrong
/// mask by its wrong keys.
bool is_far_larger(const Symptom& a, const Symptom& b);

/// A trial that fails, and what is known of why.
struct Failure {
  Trial trial;
  Observation observation;   ///< As the trial gives it, before any trait has renamed it.
  std::vector<Trait> needs;  ///< In order.
  std::vector<Trait> irrelevant;
  std::vector<Bound> bounds;
  std::vector<Dimension> irrelevant_sizes;
  std::vector<Role> culprits;  ///< The tensors that the blamed trait was seen to matter in.

  /// The trial before it is shrunk, which is large enough to show how wide the fault is, and its size there.
  std::optional<Trial> measured_on;
  std::optional<Size> size;

  bool settled = false;   ///< It is studied no further: it does not repeat, is too large, or needs no study.
  bool nan_only = false;  ///< It needs NaN in unused slots, and finite junk there is harmless.
  bool also_faults = false;  ///< In other cases the same fault loses the process or the device.
  bool stands_out = false;   ///< A known, far smaller fault shows in the same case.
  bool wanders = false;      ///< It is too large for reruns, and its repeat was wrong in other elements.
  std::optional<Cause> confirmed;  ///< The cause that a second case fitted too.

  /// Its error is so near to the allowance that it comes and goes with the values.
  bool is_slight() const;
  Symptom symptom() const { return symptom_of(observation); }
  bool is_needed(Trait trait) const;
  /// The needed trait that names the fault, if it is one of the call.
  std::optional<Trait> blamed() const;
};

/// The furthest reach of these traits, as the trial has them.
Reach reach_of(std::span<const Trait> needs, const Trial& trial, const Plain& plain);
/// The finding, with its code, id, reach, severity and words.
Finding conclude(const Failure& failure, const Plain& plain);

}  // namespace attn
