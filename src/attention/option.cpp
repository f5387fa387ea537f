#include "attention/option.hpp"

#include <fmt/format.h>

#include "attention/json.hpp"
#include "core/reject.hpp"
#include "core/text.hpp"

namespace attn {
namespace {

int64_t whole(double number) {
  require(std::abs(number) < 0x1p62 && number == std::trunc(number), "{} is no whole number", number);
  return static_cast<int64_t>(number);
}

double choice_in(const std::vector<const char*>& choices, const Given& given) {
  std::string text =
      given.numbers.size() == 1 ? fmt::format("{:.4g}", given.numbers[0]) : lower_case(given.text);
  std::ranges::replace(text, '_', '-');
  std::vector<std::string_view> names;
  for (const char* spellings : choices) {
    if (std::ranges::count(parts_of(spellings), text) != 0) return static_cast<double>(names.size());
    names.push_back(parts_of(spellings)[0]);
  }
  reject("'{:.40}' is not one of {}", text, fmt::join(names, ", "));
}

double number_in(const Member& member, const Problem& problem) {
  const auto number = [&]<class T>(T Problem::* field) -> double {
    if constexpr (requires { static_cast<double>(problem.*field); }) {
      return static_cast<double>(problem.*field);
    } else if constexpr (requires { static_cast<double>(*(problem.*field)); }) {
      return problem.*field ? static_cast<double>(*(problem.*field)) : NAN;
    } else {
      return NAN;
    }
  };
  return std::visit(number, member.field);
}

}  // namespace

std::string Option::text_in(const Problem& problem) const {
  const std::string& text = problem.*std::get<std::string Problem::*>(members[0].field);
  return text.empty() ? "none" : text;
}

Option::Form Option::form() const {
  if (*help == '\0') return Form::none;
  if (!choices.empty()) return Form::choice;
  if (std::holds_alternative<bool Problem::*>(members[0].field)) return Form::on_off;
  if (std::holds_alternative<std::string Problem::*>(members[0].field)) return Form::text;
  return std::holds_alternative<Function Problem::*>(members[0].field) ? Form::function : Form::numbers;
}

std::string Option::flag() const {
  std::string text = fmt::format("--{}", name);
  std::ranges::replace(text, '_', '-');
  return text;
}

bool Option::is_on(const Problem& problem) const {
  static const Problem kOff;
  return applies != nullptr ? applies(problem) : !agree(problem, kOff);
}

bool Option::needs_feature(const Problem& problem) const {
  return feature != 0 && (calls_for_feature != nullptr ? calls_for_feature(problem) : is_on(problem));
}

bool Option::agree(const Problem& a, const Problem& b) const {
  return std::ranges::all_of(members, [&](const Member& member) {
    return std::visit([&](auto field) { return a.*field == b.*field; }, member.field);
  });
}

void Option::copy(const Problem& from, Problem& to) const {
  for (const Member& member : members) std::visit([&](auto field) { to.*field = from.*field; }, member.field);
}

void Option::turn_on(Problem& problem, Random& random) const {
  draw != nullptr ? draw(problem, random) : usual(problem);
}

bool Option::goes_with(const Problem& problem) const {
  const auto clashes = [&](const Option* other) {
    return other != this && other->effect >= Effect::adds && (stands_alone || other->stands_alone) &&
           other->is_on(problem);
  };
  return effect < Effect::adds || std::ranges::none_of(kOptions, clashes);
}

bool Option::has_room(const Problem& problem) const {
  if (make_room == nullptr || !is_on(problem)) return true;
  Problem cleared = problem;
  make_room(cleared);
  return cleared == problem;
}

void Option::read(const Member& member, double number, Problem& problem) const {
  const auto set = [&]<class T>(T Problem::* field) {
    if constexpr (std::is_same_v<T, bool>) {
      problem.*field = number != 0;
    } else if constexpr (std::is_same_v<T, Align>) {
      problem.*field = static_cast<Align>(number);
    } else if constexpr (std::is_same_v<T, int64_t> || std::is_same_v<T, std::optional<int64_t>>) {
      problem.*field = whole(number);
    } else if constexpr (std::is_same_v<T, double> || std::is_same_v<T, std::optional<double>>) {
      problem.*field = number;
    }
  };
  std::visit(set, member.field);
  validate(problem);
}

void Option::read(Given given, Problem& problem) const {
  if (prepare != nullptr) prepare(given);
  if (form() == Form::function) {
    problem.*std::get<Function Problem::*>(members[0].field) =
        given.text == "none" ? Function{} : function_from_text(given.text);
    return validate(problem);
  }
  if (form() == Form::text) {
    require(given.numbers.empty(), "it must be of the form {}", placeholder);
    const std::string text = lower_case(given.text);
    problem.*std::get<std::string Problem::*>(members[0].field) = text == "none" ? "" : text;
    return validate(problem);
  }
  if (form() == Form::choice) given.numbers = {choice_in(choices, given)};
  require(given.numbers.size() == members.size(), "it must be {}, but holds {}",
          members.size() == 1 ? "one number" : fmt::format("of the form {}", placeholder),
          given.numbers.size());
  for (size_t i = 0; i < members.size(); ++i) read(members[i], given.numbers[i], problem);
}

void Option::validate(const Problem& problem) const {
  if (check != nullptr) check(problem);
}

std::string Option::spelled(const Problem& problem) const {
  if (form() == Form::on_off) return is_on(problem) ? flag() : "--no-" + flag().substr(2);
  if (form() == Form::function) {
    const Function& function = function_in(problem);
    return fmt::format("{} {}", flag(), function ? function.name : "none");
  }
  if (form() == Form::text) return fmt::format("{} {}", flag(), text_in(problem));
  std::vector<double> numbers;
  numbers.reserve(members.size());
  for (const Member& member : members) numbers.push_back(number_in(member, problem));
  if (form() == Form::choice)
    return fmt::format("{} {}", flag(), parts_of(choices.at(static_cast<size_t>(numbers[0])))[0]);
  // A value that begins with a dash and is no plain number would pass for a flag.
  const bool is_joined = numbers.size() > 1 && numbers[0] < 0;
  return std::isnan(numbers[0])
             ? ""
             : fmt::format("{}{}{}", flag(), is_joined ? '=' : ' ', fmt::join(numbers, ","));
}

bool any_is_on(const Problem& problem, bool Option::* property) {
  return std::ranges::any_of(
      kOptions, [&](const Option* option) { return option->*property && option->is_on(problem); });
}

bool any_is_on(const Problem& problem, Option::Effect effect) {
  return std::ranges::any_of(
      kOptions, [&](const Option* option) { return option->effect == effect && option->is_on(problem); });
}

bool is_masked(const Problem& problem) {
  return any_is_on(problem, Option::Effect::hides) || problem.bias || problem.score_mod;
}

const Problem* ProblemFlags::find(const Option& option) const {
  const auto found = std::ranges::find(settings, &option, &Setting::option);
  return found == settings.end() ? nullptr : &found->holder;
}

void ProblemFlags::apply_to(Problem& problem) const {
  for (const auto& [option, holder] : settings) option->copy(holder, problem);
}

}  // namespace attn
