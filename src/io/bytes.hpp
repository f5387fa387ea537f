#pragma once

#include <fmt/format.h>

#include <cstring>
#include <filesystem>
#include <memory>
#include <string_view>

#include "core/reject.hpp"

namespace attn {

/// Memory, with a share in whatever owns it.
struct Bytes {
  char* data = nullptr;
  int64_t size = 0;
  std::shared_ptr<const void> owner;
  bool mapped = false;

  std::string_view text() const { return {data, static_cast<size_t>(size)}; }
  /// Throws InputError, saying that `what` is cut short, unless the range lies inside.
  Bytes slice(int64_t offset, int64_t length, std::string_view what) const;
  /// The little-endian number at `offset`.
  template <class T>
  T number(int64_t offset, std::string_view what) const {
    T value;
    std::memcpy(&value, slice(offset, sizeof value, what).data, sizeof value);
    return value;
  }
};

/// Writing to the mapping never changes the file.
Bytes map_file(const std::filesystem::path& path);
/// Filled with zeros.
Bytes allocate_bytes(int64_t size);
Bytes copy_of(const Bytes& bytes);
/// The same bytes, copied only if they do not start at a multiple of `alignment`.
Bytes aligned(const Bytes& bytes, int64_t alignment);

/// Throws InputError if a file of `file_size` bytes has no business expanding to `expanded` bytes.
void limit_expansion(double expanded, int64_t file_size);

}  // namespace attn
