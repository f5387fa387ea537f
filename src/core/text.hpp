#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace attn {

/// "1,057"
std::string with_commas(int64_t number);
/// "1 key", "1,057 keys"
std::string counted(int64_t number, std::string_view noun);
/// "4 KiB", "1.5 GiB"
std::string byte_size(int64_t bytes);
/// "a", "a and b", "a, b and c"
std::string listed(const std::vector<std::string>& items);
/// The parts between the separators that are not empty.
std::vector<std::string_view> parts_of(std::string_view text, char separator = ' ');
std::string lower_case(std::string_view text);
/// Words joined into a line that a POSIX shell splits into the same words.
std::string shell_line(const std::vector<std::string>& words);

}  // namespace attn
