// Names a failure by the traits that it needs.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "commands/triage.hpp"
#include "core/text.hpp"
#include "diagnose/diagnose.hpp"

namespace attn {
namespace {

/// These say what is wrong, whatever it takes to bring them out.
bool names_itself(Code code) {
  return code == Code::hang || code == Code::launch_failed || code == Code::race ||
         code == Code::bad_dropout || code == Code::invalid_output || code == Code::nan_swallowed ||
         code == Code::history_dependent;
}

void rename(Finding& finding, const Failure& failure, const Trait& trait) {
  std::vector<Role> roles =
      trait.kind == Trait::Kind::tensor ? trait.holders(failure.trial) : std::vector<Role>{};
  if (failure.culprit) roles = {*failure.culprit};
  std::vector<std::string> tensors;
  tensors.reserve(roles.size());
  for (const Role role : roles) tensors.emplace_back(name_of(role));

  finding.notes.insert(finding.notes.begin(), {"effect", finding.message});
  finding.message = fmt::format(fmt::runtime(trait.headline), tensors.empty() ? "a tensor" : listed(tensors));
  if (finding.message.ends_with("and then"))
    finding.message += failure.observation.fatal ? " faults" : " answers wrongly";
  if (finding.pass) finding.message += fmt::format(" ({} pass)", name_of(*finding.pass));
  // The device knows a misaligned access from any other.
  const bool misaligned = finding.code == Code::misaligned && trait.code == Code::layout_dependent;
  finding.code = misaligned ? Code::misaligned : trait.code;
  const bool one_per_tensor = trait.code == Code::out_of_bounds || trait.code == Code::input_modified;
  finding.key = std::string(one_per_tensor ? "" : kAnyTensor) + (misaligned ? "alignment" : trait.key);
  // Reading from the wrong place without a fault is a worse defect, which a crash must not hide.
  if (finding.code == Code::misaligned && !failure.observation.fatal) finding.key += ", silent";
  if (!tensors.empty() || one_per_tensor) {
    finding.tensor = tensors.empty() ? "" : tensors[0];
    finding.index.reset();
  }
  finding.cause.clear();
  finding.mask.reset();
  std::erase_if(finding.notes, [](const Note& note) { return note.label == "note"; });
}

std::string needs_line(const Failure& failure) {
  std::vector<std::string> needs;
  needs.reserve(failure.needs.size());
  for (const Trait* trait : failure.needs) {
    const auto says_more = [&](const Trait* other) {
      return other->implies == std::string_view(trait->name) &&
             other->holders(failure.trial) == trait->holders(failure.trial);
    };
    if (std::ranges::none_of(failure.needs, says_more)) needs.push_back(trait->describe(failure.trial));
  }
  needs.insert(needs.end(), failure.size_needs.begin(), failure.size_needs.end());
  std::string line = fmt::format("{}", fmt::join(needs, "; "));
  if (failure.irrelevant.empty()) return line;
  return fmt::format("{}; {} {} not matter", line.empty() ? "nothing special" : line,
                     listed(failure.irrelevant),
                     failure.irrelevant.size() == 1 && failure.irrelevant[0].back() != 's' ? "does" : "do");
}

/// Other faults come near to these causes in some of their cases.
bool is_vague(const Finding& symptom) {
  return symptom.key.ends_with("wrong-scale") || symptom.fit == Cause::levelled_logits;
}

/// A kernel with a known shortcut is sometimes a little further off than the refit of that shortcut allows.
/// One that rounds on its way to a score loses any number of digits once the values are extreme.
bool follows_from_shortcut(const Failure& failure, const Finding& shortcut) {
  const Finding& symptom = failure.symptom();
  if (symptom.key == shortcut.key || shortcut.key.ends_with("truncation")) return false;
  // Unfused attention rounds at every step, and now and then some other single rounding fits as well.
  const auto generality = [](const Finding& warning) {
    return warning.key.ends_with("scores-in-16-bits") ? 2 : (warning.key.ends_with("scale-rounded") ? 0 : 1);
  };
  // Narrow sums are named on no better evidence than noise, which any other rounding makes too.
  if (symptom.code == Code::low_precision && symptom.key.ends_with("accumulation") &&
      shortcut.key.ends_with("dp-in-16-bits"))
    return true;
  if (symptom.code == Code::low_precision) return generality(symptom) < generality(shortcut);

  const bool named = failure.observation.diagnosed() && !is_vague(symptom);
  if (symptom.code != Code::mismatch || named) return false;
  const std::vector<Figures>& figures = failure.observation.figures;
  const auto within = [&](double Figures::* ratio, double limit) {
    return std::ranges::all_of(figures, [&](const Figures& of) { return of.*ratio <= limit; });
  };
  // Another layout can mean other values, as a stride of 0 does, and a wrong address errs by far more.
  if (failure.blamed() != nullptr)
    return failure.blamed()->kind == Trait::Kind::tensor && within(&Figures::worst, 1.5);
  if (!failure.is_needed("values")) return !failure.observation.diagnosed() && within(&Figures::typical, 2);
  return !shortcut.key.ends_with("accumulation") || within(&Figures::worst, 3);
}

}  // namespace

bool Failure::is_needed(std::string_view trait_name) const {
  return std::ranges::any_of(needs, [&](const Trait* trait) { return trait->name == trait_name; });
}

bool Failure::follows_from(const Failure& known) const {
  if (known.symptom().code == Code::low_precision) return follows_from_shortcut(*this, known.symptom());
  // An error that needs nothing special comes near to fitting a wrong scale, or a shortcut, in its mildest
  // cases.
  const bool is_loose_fit = symptom().code == Code::low_precision || is_vague(symptom());
  if (is_loose_fit && known.symptom().code == Code::mismatch && known.needs.empty() && !known.settled &&
      !known.observation.diagnosed()) {
    return !known.follows_from(*this);
  }
  // What spoils one case with NaN spoils another with finite values.
  const auto spoils_values = [](const Failure& failure) {
    const Code code = failure.symptom().code;
    return (code == Code::mismatch || code == Code::wrong_mask || code == Code::non_finite_output) &&
           failure.blamed() == nullptr;
  };
  // Two named causes are kept apart, unless both come of the same rare pair of options.
  const int64_t options = is_needed("values") ? 0 : std::ssize(needs) - (is_needed("backward") ? 1 : 0);
  if (options >= (observation.diagnosed() ? 2 : 1) && needs == known.needs && spoils_values(*this) &&
      spoils_values(known))
    return true;
  // Running past the end of each slice is the same fault as running past the end of the last.
  const Finding own = conclusion();
  const Finding other = known.conclusion();
  return own.code == Code::out_of_bounds && other.code == own.code && other.tensor == own.tensor &&
         own.key == "gaps" && other.key != own.key;
}

const Trait* Failure::blamed() const {
  const bool of_call = !needs.empty() && needs[0]->kind != Trait::Kind::problem;
  return of_call && !names_itself(symptom().code) ? needs[0] : nullptr;
}

Finding Failure::conclusion() const {
  Finding finding = symptom();
  finding.probe = trial.probe;
  const bool wrong_values = finding.code == Code::mismatch || finding.code == Code::wrong_mask;
  if (const Trait* trait = blamed()) {
    rename(finding, *this, *trait);
  } else if (wrong_values && !observation.diagnosed() && is_needed("dropout") &&
             finding.pass == Pass::backward) {
    finding.code = Code::bad_dropout;
    finding.cause =
        "the output fits the forward pass's dropout mask and the gradients do not: the backward pass uses "
        "another";
    finding.key = std::string(kAnyTensor) + "backward";
  } else if (!observation.diagnosed() && finding.key.empty() &&
             (wrong_values || observation.fatal || finding.code == Code::non_finite_output)) {
    finding.key = name_of(finding.pass.value_or(Pass::forward));
    for (const Trait* trait : needs) finding.key += fmt::format(", {}", trait->name);
  }
  if (nan_only) {
    finding.code = Code::masked_nan;
    finding.message =
        "NaN in slots that belong to no sequence reaches the result; finite junk there does not";
  }
  if (const std::string line = needs_line(*this); !line.empty()) finding.notes.push_back({"needs", line});
  for (const Trial& earlier : trial.earlier.size() == 1 ? trial.earlier : std::vector<Trial>{}) {
    std::string text = describe(earlier.problem());
    for (const Trait& trait : all_traits()) {
      if (trait.kind == Trait::Kind::tensor && trait.in(earlier)) text += ", " + trait.describe(earlier);
    }
    finding.notes.push_back(
        {"after",
         text + (earlier.subject.recipe != trial.subject.recipe ? ", other values in the same memory" : "")});
  }
  finding.notes.push_back({"case", describe(trial.problem())});
  return finding;
}

}  // namespace attn
