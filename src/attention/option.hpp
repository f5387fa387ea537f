#pragma once

// All that the rest of the program knows of an option. Flags, files, JSON, the plug-in's call, the survey,
// the generator, shrinking and diagnosis loop over kOptions. docs/architecture.md says how to add one.

#include <variant>

#include "attention/program.hpp"
#include "attention/recipe.hpp"
#include "core/random.hpp"

namespace attn {

/// One of the members of Problem that hold an option.
struct Member {
  const char* key;  ///< In the JSON of a problem.
  std::variant<bool Problem::*, int64_t Problem::*, double Problem::*, std::optional<int64_t> Problem::*,
               std::optional<double> Problem::*, Align Problem::*, std::optional<DType> Problem::*,
               Function Problem::*, std::string Problem::*>
      field;
  ptrdiff_t in_call = -1;      ///< The offset of its member of AttnCall.
  const char* spellings = "";  ///< Where an option has several members, each may be given alone.
};
#define ATTN_HELD(name) #name, &Problem::name
#define ATTN_HELD_AND_PASSED(name) ATTN_HELD(name), offsetof(AttnCall, name)

/// What a faulty kernel might make of an option.
struct Misreading {
  const char* cause;  ///< Part of a finding's id, so it never changes.
  const char* how;    ///< Completes "the result matches attention ...".
  /// Returns false if the problem leaves no room for it.
  bool (*apply)(Problem& problem, Edit& edit);
};

/// What a flag or a file says.
struct Given {
  std::vector<double> numbers;
  std::string text;
};

struct Option {
  enum class Form { none, on_off, choice, numbers, function, text };
  enum class Effect { none, hides, adds, bends };  ///< On the logits. Only `bends` changes their slope.

  const char* name;            ///< In files, as a Python keyword, and with dashes as a flag.
  const char* spellings = "";  ///< Its other names in files and signatures, separated by spaces.
  std::vector<Member> members = {};
  std::optional<Role> tensor = {};  ///< Which a call has just when the option is on.
  int first_format = 1;             ///< Of the case files whose readers all know it.

  // Without help it has no flag, and files state it by its tensor.
  const char* help = "";
  const char* placeholder = "";
  std::vector<const char*> choices = {};  ///< For each value, its spellings.
  void (*prepare)(Given& given) = nullptr;
  void (*check)(const Problem& problem) = nullptr;  ///< Throws InputError.

  // Its mathematics.
  Effect effect = Effect::none;
  bool follows_diagonal = false;
  bool (*applies)(const Problem&) = nullptr;  ///< By default: a member is not at its default.
  void (*lower)(const Problem& problem, Program& program) = nullptr;

  // Kernels.
  uint64_t feature = 0;
  bool (*calls_for_feature)(const Problem&) = nullptr;  ///< By default: it is on.
  uint64_t need = 0;  ///< The bit by which a kernel says that it takes no call without it.
  /// Only of a form, which changes what the kernel is handed: takes away all that cannot go with it. A call
  /// has one form at most.
  void (*make_room)(Problem& problem) = nullptr;

  // Audits.
  void (*usual)(Problem& problem) = nullptr;                 ///< Turns it on.
  int chance = 0;                                            ///< In percent, of being drawn.
  void (*draw)(Problem& problem, Random& random) = nullptr;  ///< By default, the usual value.
  std::vector<void (*)(Problem&, Recipe&, Random&)> edges = {};
  bool mixes = false;         ///< Kernels that take it take it with any other.
  bool stands_alone = false;  ///< Kernels differ on whether it comes before other changes of the score.

  // Reports.
  const char* noun = "";   ///< As a feature.
  const char* trait = "";  ///< As the trigger of a fault. Reports store it, so it never changes.
  const char* words = "";  ///< For that trigger.
  std::string (*describe)(const Problem&) = nullptr;  ///< Within a problem. Empty if there is nothing to say.
  std::vector<Misreading> misreadings = {};

  Form form() const;
  /// "--lse-base"
  std::string flag() const;
  /// Of one whose form is `function`.
  const Function& function_in(const Problem& problem) const {
    return problem.*std::get<Function Problem::*>(members[0].field);
  }
  /// Of one whose form is `text`.
  std::string text_in(const Problem& problem) const;
  bool is_on(const Problem& problem) const;
  bool needs_feature(const Problem& problem) const;
  bool agree(const Problem& a, const Problem& b) const;
  void copy(const Problem& from, Problem& to) const;
  void turn_off(Problem& problem) const { copy({}, problem); }
  void turn_on(Problem& problem, Random& random) const;
  /// Whether it can be added to the problem with one meaning.
  bool goes_with(const Problem& problem) const;
  /// False for a form that is on beside something that cannot go with it.
  bool has_room(const Problem& problem) const;

  /// These three throw InputError. `member` reads one of several.
  void read(Given given, Problem& problem) const;
  void read(const Member& member, double number, Problem& problem) const;
  void validate(const Problem& problem) const;
  /// The flag that gives the problem's value: "--window 31,0", "--no-causal".
  std::string spelled(const Problem& problem) const;
};

bool any_is_on(const Problem& problem, bool Option::* property);
bool any_is_on(const Problem& problem, Option::Effect effect);
/// Whether some key may be hidden from some row, or pushed out by a term.
bool is_masked(const Problem& problem);

template <const Option& kOption>
bool ignoring(Problem& problem, Edit& /*edit*/) {
  kOption.turn_off(problem);
  return true;
}

/// The value of one option.
struct Setting {
  const Option* option;
  Problem holder;

  bool operator==(const Setting&) const = default;
};

/// What the user stated about the problem. It overrides what a file stores.
struct ProblemFlags {
  std::vector<Setting> settings;

  bool operator==(const ProblemFlags&) const = default;
  /// The problem that holds the option's value; null if it is not stated.
  const Problem* find(const Option& option) const;
  void apply_to(Problem& problem) const;
};

}  // namespace attn
