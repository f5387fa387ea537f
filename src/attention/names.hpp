#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "attention/option.hpp"

namespace attn {

enum class NameKind {
  tensor,      ///< Only an array counts under this name: "value" is also an ordinary word.
  table,       ///< An array, a list or one number.
  option,      ///< A flag, a number, a text or a short list.
  unmodelled,  ///< Changes the result in a way that the reference does not follow.
  parameter    ///< Something derived from the call, which only a function's signature can ask for.
};

/// Something that a file, a signature or an operator can say about an attention call.
struct KnownName {
  std::string_view name;
  NameKind kind;
  std::string_view other_spellings;  ///< Separated by spaces.
  const Option* option = nullptr;
  const Member* member = nullptr;  ///< Of that option, if the name stands for one alone.
};

const std::vector<KnownName>& all_names();
/// Null for an unknown spelling, and for a parameter. Case does not matter.
const KnownName* find_name(std::string_view spelling);
/// Whether a name only tells about the run, as "step" and "torch_version" do.
bool describes_run(std::string_view name);
/// The runs of letters.
std::vector<std::string> words_of(std::string_view name);

}  // namespace attn
