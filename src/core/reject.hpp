#pragma once

#include <fmt/core.h>

#include "core/error.hpp"

namespace attn {

template <class... Args>
[[noreturn]] void reject(fmt::format_string<Args...> cause, Args&&... args) {
  throw InputError(fmt::format(cause, std::forward<Args>(args)...));
}

template <class... Args>
void require(bool holds, fmt::format_string<Args...> rule, Args&&... args) {
  if (!holds) reject(rule, std::forward<Args>(args)...);
}

/// Runs `action`, and puts `source` in front of the message of any error about the input.
template <class Action>
auto blaming(const std::string& source, const Action& action) {
  try {
    return action();
  } catch (const InputError& error) {
    throw InputError(source + ": " + error.what());
  } catch (const Inconclusive& error) {
    throw Inconclusive(source + ": " + error.what());
  }
}

}  // namespace attn
