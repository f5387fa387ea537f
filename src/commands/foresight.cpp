#include "commands/foresight.hpp"

#include <algorithm>

namespace attn {

Foresight::Looks Foresight::looks_of(const Study& study) {
  const Failure& failure = study.failure();
  std::vector<Trait> unusual;
  for (const TraitRule& rule : trait_rules()) {
    if ((rule.is_of_call() || rule.reach != Reach::ordinary || rule.trait == Trait::wide_bias) &&
        has_trait(failure.trial, rule.trait, study.lab().plain()))
      unusual.push_back(rule.trait);
  }
  return {failure.symptom().manner, failure.symptom().pass, unusual};
}

/// Failures that look alike are taken for one fault, whose study will explain the others. But where results
/// depend on earlier calls, each wrong one needs a fresh process of its own.
bool Foresight::is_covered(const Study& study) const {
  if (!study.may_be_history()) return studied_.contains(looks_of(study));
  return std::ranges::any_of(guesses_, [&](const Guess& guess) { return guess.begun->stands_for(study); });
}

void Foresight::run(Study& study, Runner& leader) {
  studied_.insert(looks_of(study));
  look_ahead();
  const auto guess =
      std::ranges::find_if(guesses_, [&](const Guess& x) { return x.begun->stands_for(study); });
  if (guess != guesses_.end()) {
    while (!crew_.collect(guess->ticket, 0.2) && crew_.is_in_hand(guess->ticket)) look_ahead();
    if (crew_.is_done(guess->ticket) && guess->done->stands_for(study)) return void(study = *guess->done);
  }
  study.run(leader);
}

std::vector<Failure> Foresight::isolated() const {
  std::vector<Failure> failures;
  for (const Guess& guess : guesses_) {
    if (crew_.is_done(guess.ticket) && guess.done->confirmed()) failures.push_back(guess.done->failure());
  }
  return failures;
}

void Foresight::look_ahead() {
  const std::vector<Failure> known = isolated();
  auto open =
      std::ranges::count_if(guesses_, [&](const Guess& guess) { return crew_.is_in_hand(guess.ticket); });
  for (const Ahead& ahead : cases_) {
    if (!crew_.is_done(ahead.ticket)) continue;
    for (const Examined& examined : *ahead.trials) {
      const std::optional<Study> study = casebook_.foresee(examined, known);
      if (!study || is_covered(*study)) continue;
      if (++open > crew_.size() / 2) return;
      studied_.insert(looks_of(*study));
      Guess& guess = guesses_.emplace_back(std::make_shared<Study>(*study), std::make_shared<Study>(*study));
      const auto work = [begun = guess.begun, done = guess.done](Runner& runner) {
        *done = *begun;
        done->run(runner);
      };
      guess.ticket = crew_.submit(work, true);
    }
  }
}

}  // namespace attn
