#include "commands/foresight.hpp"

#include <algorithm>

namespace attn {
namespace {

auto looks_of(const Study& study) {
  const Failure& failure = study.failure();
  std::vector<Trait> unusual;
  for (const TraitRule& rule : trait_rules()) {
    if ((rule.is_of_call() || rule.reach != Reach::ordinary || rule.trait == Trait::wide_bias) &&
        has_trait(failure.trial, rule.trait, study.lab().plain()))
      unusual.push_back(rule.trait);
  }
  return std::tuple(failure.symptom().manner, failure.symptom().pass, unusual);
}

}  // namespace

void Foresight::run(Study& study, Runner& leader) {
  const Guess& guess = guesses_[looks_of(study)];
  look_ahead();
  if (guess.ticket && guess.begun->stands_for(study)) {
    while (!crew_.collect(guess.ticket, 0.2) && crew_.is_in_hand(guess.ticket)) look_ahead();
    if (crew_.is_done(guess.ticket) && guess.done->stands_for(study)) return void(study = *guess.done);
  }
  study.run(leader);
}

void Foresight::look_ahead() {
  auto open = std::ranges::count_if(guesses_, [&](const auto& entry) {
    return entry.second.ticket && crew_.is_in_hand(entry.second.ticket);
  });
  for (const Ahead& ahead : cases_) {
    if (!crew_.is_done(ahead.ticket)) continue;
    for (const Examined& examined : *ahead.trials) {
      const std::optional<Study> study = casebook_.foresee(examined);
      if (!study || guesses_.contains(looks_of(*study))) continue;
      if (++open > crew_.size() / 2) return;
      Guess& guess = guesses_[looks_of(*study)];
      guess = {std::make_shared<Study>(*study), std::make_shared<Study>(*study)};
      const auto work = [begun = guess.begun, done = guess.done](Runner& runner) {
        *done = *begun;
        done->run(runner);
      };
      guess.ticket = crew_.submit(work, true);
    }
  }
}

}  // namespace attn
