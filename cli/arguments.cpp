#include "cli/arguments.hpp"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <cmath>
#include <map>

#include "cli/commands.hpp"
#include "core/error.hpp"

namespace attn {
namespace {

/// A number that is not negative, followed by one of `units`.
double parse_with_unit(const std::string& text, const std::map<std::string, double>& units,
                       const char* example) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  const auto unit = units.find(end);
  if (error != std::errc{} || unit == units.end() || !(number >= 0 && number * unit->second < 0x1p62)) {
    throw InputError(fmt::format("'{}' is not of the form {}", text, example));
  }
  return number * unit->second;
}

}  // namespace

void Arguments::switch_on(const std::string& name, bool& target, const std::string& help) {
  app_.add_flag(name, target, help)->group(group_);
}

void Arguments::flag(const std::string& name, bool& target, const std::string& help) {
  app_.add_flag(fmt::format("{},!--no-{}", name, name.substr(2)), target, help)->group(group_);
}

void Arguments::flag(const std::string& name, std::optional<bool>& target, const std::string& help) {
  flag(name, [&target](bool on) { target = on; }, help);
}

void Arguments::flag(const std::string& name, const std::function<void(bool)>& set, const std::string& help) {
  app_.add_flag_callback(name, [set] { set(true); }, help)->group(group_);
  app_.add_flag_callback("--no-" + name.substr(2), [set] { set(false); })->group("");
}

void Arguments::option(const std::string& name, const std::string& value, std::string& target,
                       const std::string& help) {
  option(name, value, [&target](const std::string& text) { target = text; }, help);
}

void Arguments::option(const std::string& name, const std::string& value,
                       const std::function<void(const std::string&)>& parse, const std::string& help) {
  const auto each = [name, parse](const CLI::results_t& texts) {
    try {
      for (const std::string& text : texts) parse(text);
    } catch (const InputError& error) {
      throw InputError(fmt::format("{}: {}", name, error.what()));
    }
    return true;
  };
  app_.add_option(name, each, help)->type_name(value)->take_all()->group(group_);
}

void Arguments::words(const std::string& name, std::vector<std::string>& target, const std::string& help) {
  CLI::Option* words = app_.add_option(name, target, help)->type_name(name[0] == '-' ? "FILE" : "");
  words->group(group_);
}

int64_t parse_integer(const std::string& text, int64_t least) {
  int64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc{} || *end != '\0' || number < least) {
    throw InputError(fmt::format("'{}' is not a whole number of at least {}", text, least));
  }
  return number;
}

double parse_number(const std::string& text) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc{} || *end != '\0' || !std::isfinite(number)) {
    throw InputError(fmt::format("'{}' is not a finite number", text));
  }
  return number;
}

double parse_seconds(const std::string& text) {
  return parse_with_unit(text, {{"", 1}, {"ms", 1e-3}, {"s", 1}, {"m", 60}, {"h", 3600}}, "90s, 10m or 1h");
}

int64_t parse_bytes(const std::string& text) {
  return static_cast<int64_t>(parse_with_unit(
      text, {{"", 1}, {"B", 1}, {"KiB", 0x1p10}, {"MiB", 0x1p20}, {"GiB", 0x1p30}, {"MB", 1e6}, {"GB", 1e9}},
      "4096, 64MiB or 1GiB"));
}

std::vector<std::string> split(const std::string& text, char separator) {
  return CLI::detail::split(text, separator);
}

int run_command_line(int argc, const char* const* argv, std::span<const CommandEntry> commands) {
  CLI::App app("Checks an attention kernel against an fp64 reference, with no tolerance to pick.",
               "attn-check");
  app.set_version_flag("--version", "attn-check " ATTN_CHECK_VERSION);
  app.require_subcommand(1);
  std::vector<std::string> typed{"attn-check"};
  typed.insert(typed.end(), argv + 1, argv + argc);
  std::map<const CLI::App*, Action> actions;
  for (const CommandEntry& command : commands) {
    CLI::App* sub = app.add_subcommand(command.name, command.summary);
    Arguments arguments(*sub, typed);
    actions[sub] = command.declare(arguments);
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  return actions.at(app.get_subcommands().front())();
}

}  // namespace attn
