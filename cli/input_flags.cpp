#include "cli/input_flags.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "cli/tracing.hpp"
#include "core/error.hpp"
#include "core/text.hpp"

namespace attn {
namespace {

using Text = const std::string&;

constexpr int64_t kLargestSize = INT32_MAX;

int64_t parse_size(Text text) {
  const int64_t size = parse_integer(text, 1);
  if (size > kLargestSize) throw InputError(fmt::format("{} is above the limit of 2^31 - 1", text));
  return size;
}

Dims parse_shape(Text text) {
  const std::vector<std::string> parts =
      split(lower_case(text), text.find(',') == std::string::npos ? 'x' : ',');
  if (parts.size() != 4) throw InputError(fmt::format("'{}' is not of the form B,H,S,D", text));
  return {parse_size(parts[0]), parse_size(parts[1]), parse_size(parts[2]), parse_size(parts[3])};
}

std::string dtype_names() {
  std::vector<std::string> names;
  for (const DType dtype : operand_dtypes()) names.emplace_back(name_of(dtype));
  return listed(names);
}

DType parse_float_dtype(Text text) {
  const std::optional<DType> dtype = parse_dtype(lower_case(text.substr(text.rfind('.') + 1)));
  if (!dtype || !format_of(*dtype).result)
    throw InputError(fmt::format("'{}' is none of {}", text, dtype_names()));
  return *dtype;
}

Setting parse_setting(const Option& option, Text text, Text python) {
  Given given{.text = option.form() == Option::Form::function ? traced_function(option, text, python) : text};
  if (option.form() == Option::Form::numbers) {
    const std::vector<std::string> parts = split(text, ',');
    if (parts.size() != option.members.size())
      throw InputError(fmt::format("'{}' is not of the form {}", text, option.placeholder));
    for (const std::string& part : parts) given.numbers.push_back(parse_number(part));
  }
  Setting setting{&option};
  option.read(given, setting.holder);
  return setting;
}

void declare_option(Arguments& arguments, const Option& option, Pins& pins, bool lists,
                    const std::string& python) {
  const auto forget = [&option, &pins] {
    std::erase_if(pins.options, [&](const Setting& setting) { return setting.option == &option; });
  };
  if (option.form() == Option::Form::on_off) {
    const auto set = [&option, &pins, forget](bool on) {
      forget();
      option.read({{on ? 1.0 : 0.0}}, pins.options.emplace_back(Setting{&option}).holder);
    };
    return arguments.flag(option.flag(), set, option.help);
  }
  const bool has_list = lists && option.form() != Option::Form::choice;
  const bool splits = option.form() == Option::Form::numbers && option.members.size() == 1;
  const auto add = [&option, &pins, &python, forget, has_list, splits](Text text) {
    const std::vector<std::string> parts = splits ? split(text, ',') : std::vector{text};
    if (!has_list && parts.size() > 1) throw InputError("only audit takes a list of values");
    if (!has_list) forget();
    for (const std::string& part : parts) pins.options.push_back(parse_setting(option, part, python));
  };
  std::string form = option.placeholder;
  for (const char* choice : option.choices) form.append(form.empty() ? "" : "|").append(parts_of(choice)[0]);
  arguments.option(option.flag(), form + (has_list && splits ? ",.." : ""), add, option.help);
}

/// The position of the text among the choices.
int parse_choice(Text text, const std::vector<std::string>& choices) {
  const auto found = std::ranges::find(choices, lower_case(text));
  if (found == choices.end())
    throw InputError(fmt::format("'{}' is not one of {}", text, fmt::join(choices, ", ")));
  return static_cast<int>(found - choices.begin());
}

}  // namespace

void declare_problem(Arguments& arguments, Pins& pins, bool lists, const std::string& python) {
  // Where one value has commas of its own, a list is made by repeating the flag.
  const auto values = [&](const char* name, std::string_view value, auto& target, auto parse,
                          const std::string& help) {
    const bool splits = value.find(',') == std::string_view::npos;
    const auto add = [&target, parse, splits, lists](Text text) {
      const std::vector<std::string> parts = splits ? split(text, ',') : std::vector{text};
      if (!lists && parts.size() > 1) throw InputError("only audit takes a list of values");
      if (!lists) target.clear();
      for (const std::string& part : parts) target.push_back(parse(part));
    };
    arguments.option(name, std::string(value) + (lists && splits ? ",.." : ""), add, help);
  };
  arguments.group(lists ? "Problem (each flag pins what would otherwise vary)" : "Problem");
  values("--shape", "B,H,S,D", pins.shapes, parse_shape,
         "Batch, heads, queries and head size, always in this order");
  values("--kv-len", "N", pins.kv_lens, parse_size, "Keys");
  values("--heads", "N", pins.heads, parse_size, "Heads of Q");
  values("--kv-heads", "N", pins.kv_heads, parse_size, "Heads of K and V");
  values("--head-dim", "N", pins.head_dims, parse_size, "Head size");
  values("--v-dim", "N", pins.v_dims, parse_size, "Head size of V");
  values("--page-size", "N", pins.page_sizes, parse_size, "Keys in a page, where the cache is paged");
  values("--dtype", "DTYPE", pins.dtypes, parse_float_dtype, "One of " + dtype_names());
  for (const Option* option : kOptions) {
    if (option->form() != Option::Form::none) declare_option(arguments, *option, pins, lists, python);
  }
}

void declare_layout(Arguments& arguments, std::optional<Layout>& layout) {
  arguments.option(
      "--layout", "bhsd|bshd|thd",
      [&](Text text) { layout = static_cast<Layout>(parse_choice(text, {"bhsd", "bshd", "thd"})); },
      "The order of the axes in files, and for a Python kernel");
}

void declare_map(Arguments& arguments, std::map<std::string, std::string>& names) {
  const auto add_names = [&](Text text) {
    for (const std::string& item : split(text, ',')) {
      const size_t equals = item.find('=');
      if (equals == std::string::npos || equals == 0 || equals + 1 == item.size()) {
        throw InputError(fmt::format("'{}' is not of the form q=NAME", item));
      }
      names[item.substr(0, equals)] = item.substr(equals + 1);
    }
  };
  arguments.option("--map", "q=NAME,..", add_names,
                   "What the files, or a Python function's parameters, call a tensor or an option");
}

void declare_files(Arguments& arguments, ReadOptions& options) {
  arguments.group("Files");
  declare_layout(arguments, options.layout);
  declare_map(arguments, options.names);
  arguments.option(
      "--precision", "DTYPE", [&](Text text) { options.precision = parse_float_dtype(text); },
      "The dtype that the kernel worked in, if the tensors were saved in a wider one");
}

void reject_sizes(const Pins& pins) {
  if (!pins.has_sizes()) return;
  throw InputError(
      "files have their own sizes and dtype, so --shape, --dtype and the like do not apply; "
      "--layout and --precision say how to read them");
}

}  // namespace attn
