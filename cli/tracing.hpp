#pragma once

#include "attention/option.hpp"

namespace attn {

/// The text that Option::read takes, for `FILE.py:FUNCTION`, `py:MODULE:FUNCTION`, a `.json` file that holds
/// a traced function, or `none`. Throws InputError, or Inconclusive without PyTorch.
std::string traced_function(const Option& option, const std::string& name, const std::string& python);

}  // namespace attn
