#pragma once

#include "attention/problem.hpp"

namespace attn {

/// Says where a function of the problem indexes a table out of range at a pair that is seen, if one does.
std::optional<std::string> index_error(const Problem& problem);

}  // namespace attn
