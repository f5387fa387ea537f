#pragma once

#include <filesystem>

#include "capture/call.hpp"
#include "capture/extract.hpp"
#include "io/descriptor.hpp"
#include "trial/report.hpp"

namespace attn::capture {

/// One process's account, in a mapped file. Whatever is stored survives however the process ends, and the
/// room for it is taken at the start, so that a disk which fills up later loses no finding.
class Journal {
 public:
  enum class Flight : int32_t { none, running, threw };

  /// Fields that are simply stored into.
  struct Facts {
    int64_t rank;     ///< -1 without one.
    int64_t unread;   ///< Passes whose scans were queued, and have not been read.
    int64_t read[2];  ///< Forward and backward.
    int64_t first_error_turn;
    Flight flight;  ///< Of `call`, whose inputs are in the payload.
    Extent extent;
    Call call;
  };

  enum class Open { create_in_folder, existing };
  /// Throws Inconclusive.
  Journal(const std::filesystem::path& path, Open open);
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;
  ~Journal();

  Facts& facts() const;
  /// Replaces the last one. A reader finds one or the other whole.
  void store(Report report);
  Report load() const;
  /// At least so many bytes, which keep their contents. Throws Inconclusive if the disk has no room.
  std::byte* payload(int64_t bytes);

 private:
  struct Head;
  void* map(int64_t offset, int64_t bytes) const;

  std::string path_;
  Descriptor file_;
  Head* head_ = nullptr;
  std::span<std::byte> payload_;
};

}  // namespace attn::capture
