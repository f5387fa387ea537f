#include "capture/scanner.hpp"

#include <sys/mman.h>

#include <atomic>
#include <numeric>

#include "core/error.hpp"

namespace attn::capture {
namespace {

constexpr int64_t kGranule = 2 << 20;

/// Untouched pages cost nothing.
void* map_zeros(int64_t bytes) {
  void* pages =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) throw Inconclusive("too little address space for copies; lower --max-dump");
  // After a fork, copy-on-write would part the pages that we read from those that the GPU writes.
  madvise(pages, bytes, MADV_DONTFORK);
  return pages;
}

class CpuScanner final : public AsyncScanner {
 public:
  explicit CpuScanner(int64_t cap)
      : AsyncScanner(cap), ledger_(static_cast<Ledger*>(map_zeros(sizeof(Ledger)))) {}
  ~CpuScanner() override { munmap(ledger_, sizeof(Ledger)); }
  bool is_alive() override { return true; }

 private:
  void scan(std::span<const Target> targets, int slot, void* /*stream*/) override {
    constexpr int64_t kTask = 16384;
    for (const Target& target : targets) {
      std::vector<Sight> sights(ceil_div(target.walk.packets, kTask));
      parallel_for(std::ssize(sights), [&](int64_t task) {
        const int64_t end = std::min(target.walk.packets, (task + 1) * kTask);
        sights[task] = scan_share(target, {task * kTask, end, 1, {0, 0, 0, 1}});
      });
      for (const Sight& sight : sights) ledger_->sights[slot][target.role].merge(sight);
    }
  }

  void settle(const Briefing& briefing, void* /*stream*/) override {
    Sights sights = std::exchange(ledger_->sights[briefing.slot], {});
    briefing.look.take(briefing.extract.tensors, sights[Role::out], is_troubled(sights, briefing, *ledger_),
                       0, 1, [&](Role role, const Sight& sight) { sights[role].merge(sight); });
    const uint64_t status = decide(sights, briefing, *ledger_, *mailbox());
    const Evidence& evidence = mailbox()->evidence[static_cast<int>(trouble_in(status))];
    if ((status & Mailbox::kHasEvidence) != 0 && evidence.selection.extent != Extent::nothing) {
      briefing.extract.copy(evidence.selection, mailbox()->arena() + evidence.offset, 0, 1, 0, 1);
    }
    std::atomic_ref(mailbox()->status[briefing.slot]).store(status);
  }

  bool expose(std::byte* /*pages*/, int64_t /*bytes*/) override { return true; }

  Ledger* ledger_;
};

}  // namespace

Extract extract_of(const Call& call) { return {call.tensors, !call.has_tables()}; }

AsyncScanner::AsyncScanner(int64_t cap)
    : cap_(cap),
      mapped_(round_up(cap, kGranule) + int64_t{sizeof(Mailbox)}),
      mailbox_(static_cast<Mailbox*>(map_zeros(mapped_))),
      free_slots_(kSlots) {
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
}

AsyncScanner::~AsyncScanner() { munmap(mailbox_, mapped_); }

int AsyncScanner::before(const Call& call, const ForwardLink& link) {
  const std::vector<Target> targets = targets_before(call, link);
  std::unique_lock lock(mutex_);
  if (free_slots_.empty()) throw Inconclusive("too many calls were in graphs, or ahead of their scans");
  const int slot = free_slots_.back();
  free_slots_.pop_back();
  lock.unlock();
  if (!targets.empty()) scan(targets, slot, call.stream);
  return slot;
}

void AsyncScanner::after(const Call& call, int slot, const ForwardLink& link, bool has_scaler) {
  const std::vector<Target> targets = targets_after(call, link);
  if (!targets.empty()) scan(targets, slot, call.stream);

  Briefing briefing{extract_of(call),
                    closer_look_at(call, link),
                    call.turn,
                    call.is_recorded,
                    slot,
                    link.memory,
                    link.compared,
                    call.backward,
                    has_scaler};
  // A gradient sums one term for each query.
  const TensorView& q = call.tensors[Role::q];
  const double terms = static_cast<double>(std::max<int64_t>(q.size[kRow] * briefing.extract.group(), 1));
  briefing.overflow_from = static_cast<float>(std::min<double>(largest_finite(q.dtype) / terms, FLT_MAX));
  briefing.whole_bytes = briefing.extract.bytes(Extent::whole);
  briefing.sample_bytes = briefing.extract.bytes(Extent::sample);
  // Room for two backward calls, since one may still be on its way to the disk. Each is twice the size of
  // its forward call.
  briefing.room = room_for(briefing.whole_bytes * (call.backward ? 2 : 4));
  settle(briefing, call.stream);
}

int64_t AsyncScanner::room_for(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  if (exposed_ < std::min(bytes, cap_)) {
    const int64_t wanted = round_up(std::min(std::max(bytes, 2 * exposed_), cap_), kGranule);
    if (expose(mailbox_->arena() + exposed_, wanted - exposed_)) {
      exposed_ = wanted;
    } else {
      cap_ = std::max(exposed_, wanted / 2 - kGranule);  // The next call asks for less.
    }
  }
  return std::min(exposed_, cap_);
}

std::optional<Outcome> AsyncScanner::outcome(const Call& call, int slot) const {
  const uint64_t status = std::atomic_ref(mailbox_->status[slot]).load();
  if ((status & Mailbox::kDone) == 0) return std::nullopt;
  Outcome outcome = (status & Mailbox::kHasEvidence) != 0 ? outcome_of(call, trouble_in(status))
                                                          : Outcome{trouble_in(status)};
  for (int i = 0; i < 3; ++i) outcome.peaks.at(i) = peak_in(status, i);
  return outcome;
}

Outcome AsyncScanner::outcome_of(const Call& call, Trouble with_evidence) const {
  const Evidence& evidence = mailbox_->evidence[static_cast<int>(with_evidence)];
  return {with_evidence, &evidence,
          extract_of(call).packed(evidence.selection, mailbox_->arena() + evidence.offset)};
}

void AsyncScanner::free_copy() { ++std::atomic_ref(mailbox_->copies_read); }

std::optional<AsyncScanner::TroubledReplay> AsyncScanner::next_troubled_replay() {
  std::optional<TroubledReplay> first;
  for (int trouble = 0; trouble < kTroubleCount; ++trouble) {
    const auto slot = static_cast<int>(std::atomic_ref(mailbox_->replayed[trouble]).load()) - 1;
    const Evidence& evidence = mailbox_->evidence[trouble];
    if (slot >= 0 && (!first || evidence.replay < first->evidence->replay))
      first = {slot, static_cast<Trouble>(trouble), &evidence};
  }
  // The device writes each of them just once.
  if (first) std::atomic_ref(mailbox_->replayed[static_cast<int>(first->trouble)]).store(0);
  return first;
}

ReplayCounts AsyncScanner::new_replays() {
  const auto growth = [](unsigned long long& counter, unsigned long long& counted) {
    const unsigned long long now = std::atomic_ref(counter).load();
    return now - std::exchange(counted, now);
  };
  ReplayCounts& counts = mailbox_->replays;
  return {{growth(counts.passes[0], counted_.passes[0]), growth(counts.passes[1], counted_.passes[1])},
          growth(counts.later, counted_.later)};
}

void AsyncScanner::release(int slot) {
  std::atomic_ref(mailbox_->status[slot]).store(0);
  const std::lock_guard lock(mutex_);
  free_slots_.push_back(slot);
}

bool is_recording([[maybe_unused]] DeviceId device, [[maybe_unused]] void* stream) {
#ifdef ATTN_HAS_CUDA
  if (device.is_cuda()) return is_cuda_recording(device.index, stream);
#endif
  return false;
}

std::unique_ptr<AsyncScanner> make_scanner(DeviceId device, int64_t cap) {
  if (!device.is_cuda()) return std::make_unique<CpuScanner>(cap);
#ifdef ATTN_HAS_CUDA
  return make_cuda_scanner(device.index, cap);
#else
  throw Inconclusive("this build has no GPU code: build it again with nvcc on the PATH");
#endif
}

}  // namespace attn::capture
