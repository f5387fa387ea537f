#pragma once

// The JSON forms of a problem, as case files and worker messages hold them. A missing key reads as the
// member's default, so that a member can be added without breaking stored files.

#include <nlohmann/json_fwd.hpp>

#include "attention/cause.hpp"
#include "attention/option.hpp"

namespace attn {

inline constexpr int kMaxNesting = 32;
inline constexpr size_t kLongestJson = 256 << 20;

/// Throws InputError, naming `what`, for a text that is too long or nests too deeply.
void limit_json(std::string_view text, std::string_view what, size_t limit);
/// Throws InputError.
Function function_from_text(std::string_view text);

#define ATTN_DECLARE_JSON(Type)                                                                     \
  void to_json(nlohmann::json& json, const Type& value);   /* NOLINT(bugprone-macro-parentheses) */ \
  void from_json(const nlohmann::json& json, Type& value); /* NOLINT(bugprone-macro-parentheses) */
ATTN_DECLARE_JSON(DType)
ATTN_DECLARE_JSON(Role)
ATTN_DECLARE_JSON(Cause)
ATTN_DECLARE_JSON(Align)
ATTN_DECLARE_JSON(Function)
ATTN_DECLARE_JSON(Problem)
ATTN_DECLARE_JSON(Setting)
#undef ATTN_DECLARE_JSON

}  // namespace attn
