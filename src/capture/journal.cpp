#include "capture/journal.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>

#include <atomic>

#include "capture/quiet.hpp"
#include "core/error.hpp"
#include "report/formats.hpp"

namespace attn::capture {
namespace {

constexpr int64_t kHeadBytes = 1 << 20;  // A multiple of every page size.
constexpr size_t kReportBytes = 500 << 10;

}  // namespace

struct Journal::Head {
  Facts facts;
  uint32_t current;
  char reports[2][kReportBytes];
};

Journal::Journal(const std::filesystem::path& path, Open open)
    : path_(open == Open::existing ? path : path / fmt::format("{}-XXXXXX", getpid())),
      file_(open == Open::existing ? ::open(path_.c_str(), O_RDWR | O_CLOEXEC)
                                   : mkostemp(path_.data(), O_CLOEXEC)) {
  static_assert(sizeof(Head) <= kHeadBytes);
  if (!file_) throw Inconclusive(fmt::format("cannot open {}: {}", path_, strerror(errno)));
  head_ = static_cast<Head*>(map(0, kHeadBytes));
}

Journal::~Journal() {
  munmap(head_, kHeadBytes);
  if (!payload_.empty()) munmap(payload_.data(), payload_.size());
}

void* Journal::map(int64_t offset, int64_t bytes) const {
  // A store into a page for which the disk has no block would raise SIGBUS.
  const QuietWrites quiet;
  int error = posix_fallocate(file_.get(), offset, bytes);
  if (error == 0) {
    void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), offset);
    if (pages != MAP_FAILED) return pages;
    error = errno;
  }
  throw Inconclusive(fmt::format("cannot write {}: {}; TMPDIR names another folder", path_, strerror(error)));
}

Journal::Facts& Journal::facts() const { return head_->facts; }

void Journal::store(Report report) {
  std::string text = render_json(report);
  if (text.size() >= kReportBytes) {
    for (Finding& finding : report.findings) finding.heat_map.reset(), finding.history.clear();
    report.coverage.values.erase("operator");
    text = render_json(report);
  }
  while (text.size() >= kReportBytes) {
    report.assumed.resize(report.assumed.size() / 2);
    report.inconclusive.resize(report.inconclusive.size() / 2);
    report.findings.resize(report.findings.size() -
                           (report.assumed.empty() && !report.findings.empty() ? 1 : 0));
    if (report.findings.empty()) report.coverage.values.clear();
    report.doubt("a process had more to report than its journal holds");
    text = render_json(report);
  }
  const uint32_t spare = 1 - head_->current;
  memcpy(head_->reports[spare], text.c_str(), text.size() + 1);
  std::atomic_ref(head_->current).store(spare);
}

Report Journal::load() const {
  const char* text = head_->reports[std::atomic_ref(head_->current).load() & 1];
  if (*text == '\0') throw Inconclusive("a process could not keep its journal in " + path_);
  return parse_report({text, strnlen(text, kReportBytes)});
}

std::byte* Journal::payload(int64_t bytes) {
  if (bytes > std::ssize(payload_)) {
    auto* larger = static_cast<std::byte*>(map(kHeadBytes, bytes));
    if (!payload_.empty()) munmap(payload_.data(), payload_.size());
    payload_ = {larger, static_cast<size_t>(bytes)};
  }
  return payload_.data();
}

}  // namespace attn::capture
