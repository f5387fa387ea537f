#pragma once

#include "io/formats/sources.hpp"

namespace attn {

/// The root attribute that marks a case file. Its value is the oldest format whose readers read the file
/// rightly.
inline constexpr const char* kCaseMark = "attn_check_case";
inline constexpr int64_t kCaseVersion = 2;

bool is_case_file(const SourceFile& file);
/// Flags override the stored problem. Throws as read_calls does.
SavedCall read_case(const SourceFile& file, const ReadOptions& options);

}  // namespace attn
