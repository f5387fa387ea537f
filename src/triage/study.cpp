#include "triage/study.hpp"

#include "triage/steps.hpp"

namespace attn {

Study::Study(Lab lab, Failure sighting, bool may_be_history)
    : lab_(std::move(lab)),
      sighting_(std::move(sighting)),
      shortcuts_(lab_.shortcuts()),
      may_be_history_(may_be_history),
      failure_(sighting_) {}

void Study::run(Runner& runner) {
  lab_ = lab_.on(runner);
  const Code code = failure_.symptom().code;
  const bool is_shortcut = code == Code::low_precision && lab_.simplifies();
  failure_.settled = code == Code::race || (!failure_.observation.failed() && !is_shortcut);
  if (failure_.settled) return;
  if (code != Code::hang) failure_.trial.reruns = {};
  if (may_be_history_) quiet_rerun_ = passes_afresh(lab_, failure_.trial);
  if (code != Code::hang && !is_shortcut && !quiet_rerun_) quiet_rerun_ = repeat(lab_, failure_);
  if (!quiet_rerun_ && !failure_.settled) isolate_soundly();
}

bool Study::stands_for(const Study& other) const {
  // A race's bad run stays with the worker that met it.
  return sighting_.trial == other.sighting_.trial && sighting_.stands_out == other.sighting_.stands_out &&
         sighting_.symptom().code == other.sighting_.symptom().code && shortcuts_ == other.shortcuts_ &&
         failure_.symptom().code != Code::race;
}

void Study::explain(Runner& runner, std::vector<Trial> history, const Failure* flaky) {
  if (!quiet_rerun_) return;
  lab_ = lab_.on(runner);
  if (flaky != nullptr) {
    failure_ = *flaky;
  } else if (repeats_after_history(lab_, failure_, std::move(history), *quiet_rerun_)) {
    isolate_soundly();
  }
}

void Study::isolate_soundly() {
  confirmed_ = failure_;
  lab_.simplify_soundly(failure_, [&] { isolate(lab_, failure_); });
}

}  // namespace attn
