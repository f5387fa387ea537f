#include "cli/arguments.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <cmath>
#include <map>

#include "cli/commands.hpp"
#include "core/reject.hpp"
#include "core/text.hpp"

namespace attn {
namespace {

using Words = std::vector<std::string>;
constexpr const char* kConfigFlag = "--config";

/// A number that is not negative, followed by one of `units`.
double parse_with_unit(const std::string& text, const std::map<std::string, double>& units,
                       const char* example) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  const auto unit = units.find(lower_case(end));
  if (error != std::errc{} || unit == units.end() || !(number >= 0 && number * unit->second < 0x1p62)) {
    throw InputError(fmt::format("'{}' is not of the form {}", text, example));
  }
  return number * unit->second;
}

/// The file's flags that this command has: those outside any section, and those of its own.
Words flags_from(const std::string& path, const CLI::App& app, const std::string& command) {
  std::map<std::string, Words> flags;
  const CLI::App* own = app.get_subcommand(command);
  const auto commands = app.get_subcommands([](const CLI::App*) { return true; });
  for (const CLI::ConfigItem& item : CLI::ConfigTOML().from_file(path)) {
    if (item.name == "++" || item.name == "--") continue;  // A section opens or closes.
    std::string flag = "--" + item.name;
    std::ranges::replace(flag, '_', '-');
    const auto takes_it = [&](const CLI::App* sub) {
      return (item.parents.empty() || item.parents == Words{sub->get_name()}) && flag != kConfigFlag &&
             sub->get_option_no_throw(flag) != nullptr;
    };
    require(std::ranges::any_of(commands, takes_it), "{}: '{}' is no flag of any command", path,
            item.fullname());
    if (!takes_it(own) || (item.parents.empty() && flags.contains(flag))) continue;
    Words& words = flags[flag] = {};
    if (own->get_option(flag)->get_expected_max() == 0) {
      require(item.inputs == Words{"true"} || item.inputs == Words{"false"}, "{}: {} must be true or false",
              path, item.name);
      const std::string spelled = item.inputs[0] == "true" ? flag : "--no-" + flag.substr(2);
      if (own->get_option_no_throw(spelled) != nullptr) words.push_back(spelled);
    } else if (std::ranges::all_of(item.inputs,
                                   [](const std::string& x) { return CLI::Number(x).empty(); })) {
      words.push_back(fmt::format("{}={}", flag, fmt::join(item.inputs, ",")));
    } else {
      for (const std::string& input : item.inputs) words.push_back(fmt::format("{}={}", flag, input));
    }
  }
  Words all;
  for (const auto& [flag, words] : flags) all.insert(all.end(), words.begin(), words.end());
  return all;
}

/// "--causal" of "--no-causal", and "--seed" of "--seed=1".
std::string flag_of(const std::string& word) {
  const std::string name = word.substr(0, word.find('='));
  return name.starts_with("--no-") ? "--" + name.substr(5) : name;
}

/// The command line, with the flags of its --config file in that flag's place, but for those that are typed.
Words with_config(const CLI::App& app, Words words) {
  const auto end = std::ranges::find(words, "--");
  const auto at = std::ranges::find(words.begin(), end, kConfigFlag, flag_of);
  const bool is_apart = at != end && *at == kConfigFlag;
  if (at == end || (is_apart && at + 1 == end)) return words;
  const std::string path = is_apart ? at[1] : at->substr(at->find('=') + 1);
  Words flags = flags_from(path, app, words[1]);
  std::erase_if(flags, [&](const std::string& flag) {
    return std::ranges::count(words.begin(), end, flag_of(flag), flag_of) > 0;
  });
  words.insert(words.erase(at, at + (is_apart ? 2 : 1)), flags.begin(), flags.end());
  return words;
}

/// The word after a flag that takes none would pass for a file.
void refuse_truth_values(const CLI::App& app, const Words& words) {
  const auto commands = app.get_subcommands(
      [&](const CLI::App* sub) { return words.size() > 1 && sub->get_name() == words[1]; });
  for (size_t i = 2; !commands.empty() && i + 1 < words.size() && words[i] != "--"; ++i) {
    const CLI::Option* flag =
        words[i].starts_with("--") ? commands[0]->get_option_no_throw(words[i]) : nullptr;
    const std::string next = lower_case(words[i + 1]);
    if (flag == nullptr || flag->get_expected_max() > 0 || (next != "true" && next != "false")) continue;
    const std::string off = "--no-" + flag_of(words[i]).substr(2);
    reject("{} takes no value: write it alone{}", words[i],
           commands[0]->get_option_no_throw(off) != nullptr ? ", or " + off + " for false" : "");
  }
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
  return static_cast<int64_t>(parse_with_unit(text,
                                              {{"", 1},
                                               {"b", 1},
                                               {"k", 0x1p10},
                                               {"kib", 0x1p10},
                                               {"m", 0x1p20},
                                               {"mib", 0x1p20},
                                               {"g", 0x1p30},
                                               {"gib", 0x1p30},
                                               {"kb", 1e3},
                                               {"mb", 1e6},
                                               {"gb", 1e9}},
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
    sub->add_option(kConfigFlag, "Take further flags from this TOML file")
        ->type_name("FILE")
        ->each([](const std::string&) { reject("--config may be given once"); });
    actions[sub] = command.declare(arguments);
  }
  try {
    const Words words = with_config(app, typed);
    refuse_truth_values(app, words);
    app.parse(Words(words.rbegin(), words.rend() - 1));
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  return actions.at(app.get_subcommands().front())();
}

}  // namespace attn
