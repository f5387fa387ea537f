#include "io/interpret/fields.hpp"

#include <algorithm>
#include <charconv>

#include "attention/names.hpp"
#include "core/text.hpp"
#include "io/formats/entry.hpp"

namespace attn {
namespace {

/// safetensors keeps options as text: "True", "0.125", "(128, None)".
std::vector<double> spelled_numbers(std::string_view text) {
  constexpr std::string_view kGaps = "()[], ";
  std::vector<double> numbers;
  for (size_t at = 0; (at = text.find_first_not_of(kGaps, at)) != std::string_view::npos;) {
    const std::string_view word = text.substr(at, text.find_first_of(kGaps, at) - at);
    at += word.size();
    double& number = numbers.emplace_back(word == "true" ? 1 : word == "false" ? 0 : -1);
    if (word == "true" || word == "false" || word == "none" || word == "null") continue;
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), number);
    if (error != std::errc{} || end != word.data() + word.size())
      reject("'{}' is no number", child_name("", word.substr(0, 40)));
  }
  return numbers;
}

bool is_whole(double number, double bound) {
  return std::abs(number) < bound && number == std::trunc(number);
}

}  // namespace

const Array& Field::array() const {
  const auto* array = std::get_if<Array>(&value);
  if (array == nullptr || array->element == Element::other)
    reject("{} is not a plain tensor of a supported type", label);
  return *array;
}

std::vector<double> Field::numbers() const {
  return blaming(label, [&]() -> std::vector<double> {
    if (const auto* flag = std::get_if<bool>(&value)) return {*flag ? 1.0 : 0.0};
    if (const auto* whole = std::get_if<int64_t>(&value)) return {static_cast<double>(*whole)};
    if (const auto* real = std::get_if<double>(&value)) return {*real};
    if (const auto* list = std::get_if<std::vector<double>>(&value)) return *list;
    if (const auto* array = std::get_if<Array>(&value)) return numbers_of(*array);
    return spelled_numbers(text());
  });
}

double Field::number() const {
  const std::vector<double> all = numbers();
  if (all.size() != 1) reject("{} must be one number, but holds {}", label, all.size());
  return all[0];
}

int64_t Field::integer() const {
  const double real = number();
  if (!is_whole(real, 0x1p62)) reject("{} must be a whole number, but is {}", label, real);
  return static_cast<int64_t>(real);
}

std::vector<int32_t> Field::indices() const {
  std::vector<int32_t> whole;
  for (const double real : numbers()) {
    if (!is_whole(real + (real < 0 ? 1 : 0), 0x1p31))
      reject("{} holds {}, which is no 32-bit integer", label, real);
    whole.push_back(static_cast<int32_t>(real));
  }
  return whole;
}

uint64_t Field::seed() const {
  if (const auto* whole = std::get_if<int64_t>(&value)) return *whole;
  const std::string digits = text();
  uint64_t seed = 0;
  if (std::from_chars(digits.data(), digits.data() + digits.size(), seed).ec == std::errc{}) return seed;
  const auto* array = std::get_if<Array>(&value);
  if (array == nullptr || !is_integer(array->element) || size_of(array->element) != 8) return integer();
  number();
  return *static_cast<const uint64_t*>(array->data);
}

std::string Field::text() const {
  const auto* text = std::get_if<std::string>(&value);
  return text == nullptr ? "" : lower_case(*text);
}

bool Field::active() const {
  if (const auto* array = std::get_if<Array>(&value)) {
    const int64_t count = element_count(array->shape);
    if (count != 1 || array->element == Element::other || array->on_device) return count != 0;
  }
  if (std::holds_alternative<std::string>(value))
    return !text().empty() && text() != "0" && text() != "false";
  return std::ranges::any_of(numbers(), [](double number) { return number != 0; });
}

std::string first_few(std::vector<std::string> names, int64_t shown) {
  if (const int64_t more = std::ssize(names) - shown; more > 1) {
    names.resize(shown);
    names.push_back(with_commas(more) + " more");
  }
  return listed(names);
}

}  // namespace attn
