#pragma once

#include <set>

#include "sanitizer/addresses.hpp"
#include "sanitizer/records.hpp"
#include "trial/report.hpp"

namespace attn::sanitizer {

/// The bytes that memcheck leaves free after each allocation, so that an overrun does not land in the next.
inline constexpr int64_t kPadding = 256 << 10;

/// Folds the records of one report into one finding for each source line and kind of fault.
class Faults {
 public:
  explicit Faults(AddressBook addresses = {}) : addresses_(std::move(addresses)) {}

  void add(const Record& record);
  std::vector<Finding> findings() const;
  /// What the sanitizer said of itself: that it could not check, or not everything.
  const std::set<std::string>& doubts() const { return doubts_; }

 private:
  struct Fault {
    Code code;
    Site site;
    Record example;
    std::optional<Place> place;
    int64_t records = 0;
    int64_t hazards = 0;
    std::set<std::string> rivals;  ///< The other sides of a race.
  };

  bool is_echo(const Record& record);
  static Finding to_finding(const Fault& fault);

  AddressBook addresses_;
  std::vector<Fault> faults_;
  std::map<std::pair<Code, std::string>, size_t> positions_;
  std::set<std::string> doubts_;
  bool device_faulted_ = false;
  int last_result_ = 0;
};

}  // namespace attn::sanitizer
