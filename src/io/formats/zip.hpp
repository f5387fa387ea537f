#pragma once

#include <map>

#include "io/bytes.hpp"

namespace attn {

/// A zip archive in memory. Throws InputError.
class Zip {
 public:
  struct Member {
    int64_t size, stored_size, header_offset;
    uint32_t checksum;
    bool compressed;
  };

  explicit Zip(Bytes file);

  const std::map<std::string, Member>& members() const { return members_; }
  /// A stored member is a slice of the file, at any alignment; a compressed one is inflated.
  Bytes read(const std::string& name) const;

 private:
  Bytes file_;
  std::map<std::string, Member> members_;
};

}  // namespace attn
