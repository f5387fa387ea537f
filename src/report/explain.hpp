#pragma once

#include "trial/finding.hpp"

namespace attn {

struct Explanation {
  std::string_view title;
  std::string_view meaning;  ///< What was observed, and how.
  std::string_view advice;   ///< The usual causes, and what to try.
};

Explanation explanation_of(Code code);

}  // namespace attn
