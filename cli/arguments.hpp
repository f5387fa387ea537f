#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace CLI {
class App;
}

namespace attn {

/// Declares the flags of one command. It keeps CLI11's large header in one source file.
/// A `value` is the placeholder that the help shows. Targets must outlive the parse.
class Arguments {
 public:
  Arguments(CLI::App& app, const std::vector<std::string>& typed) : app_(app), typed_(typed) {}

  /// The whole command line, from "attn-check" on.
  const std::vector<std::string>& typed() const { return typed_; }

  /// The heading under which the help lists the flags that follow.
  void group(const std::string& heading) { group_ = heading; }
  void switch_on(const std::string& name, bool& target, const std::string& help);
  /// These three also declare the --no- form.
  void flag(const std::string& name, bool& target, const std::string& help);
  void flag(const std::string& name, std::optional<bool>& target, const std::string& help);
  void flag(const std::string& name, const std::function<void(bool)>& set, const std::string& help);
  void option(const std::string& name, const std::string& value, std::string& target,
              const std::string& help);
  /// `parse` is called for each use of the option, and throws InputError.
  void option(const std::string& name, const std::string& value,
              const std::function<void(const std::string&)>& parse, const std::string& help);
  /// Takes one or more words. With a name without dashes these are the positional ones, or those after "--".
  void words(const std::string& name, std::vector<std::string>& target, const std::string& help);

 private:
  CLI::App& app_;
  const std::vector<std::string>& typed_;
  std::string group_ = "Options";
};

// Parsers for values. They throw InputError with the text and the form wanted.
int64_t parse_integer(const std::string& text, int64_t least);
double parse_number(const std::string& text);
/// "90", "90s", "10m", "1h", "500ms"
double parse_seconds(const std::string& text);
/// "1000", "64MiB", "1GiB"
int64_t parse_bytes(const std::string& text);
std::vector<std::string> split(const std::string& text, char separator);

}  // namespace attn
