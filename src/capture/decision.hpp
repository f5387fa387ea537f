#pragma once

// What a call's scans mean, decided where they ran: by the time that the host hears of it, the tensors are
// gone.

#include "capture/closer_look.hpp"
#include "capture/extract.hpp"

namespace attn::capture {

enum class Trouble : uint32_t {
  none,
  bad_input,
  bad_output,    ///< From finite inputs.
  bad_gradient,  ///< Likewise.
  changed,       ///< Q, K or V, between the passes.
  scaled_input,  ///< dout is not finite, as a gradient scaler might have made it.
  scaled_gradient,
};
inline constexpr int kTroubleCount = static_cast<int>(Trouble::scaled_gradient) + 1;
ATTN_HD constexpr uint32_t bit(Trouble trouble) { return 1U << static_cast<uint32_t>(trouble); }

inline constexpr int kSlots = 8192;  ///< Calls whose scans may be under way, unread or in a graph.
/// Forward calls that a backward call can be compared with. Those in graphs come on top, by their slots.
inline constexpr int kMemories = 16384;

/// Left by the first call with each kind of trouble.
struct Evidence {
  Sights sights;
  Role role;  ///< The tensor to name.
  Selection selection;
  int64_t offset;  ///< Of the copy, in the arena.
  int64_t replay;  ///< From 1, for a call in a graph.
};

/// In the device's memory; all zeros at first.
struct Ledger {
  struct Memory {
    unsigned long long hashes[3];  ///< Of Q, K and V.
    bool made_bad_output;
  };
  struct Runs {
    int64_t turn;  ///< Of the call that last had the slot.
    int64_t count;
  };
  Sights sights[kSlots];
  Runs runs[kSlots];
  Memory memories[kMemories + kSlots];
  unsigned long long reported;  ///< Bits of troubles that need no more evidence.
  unsigned long long arena;     ///< 256 * the bytes in use + the copies ever made.
};

struct ReplayCounts {
  unsigned long long passes[2];  ///< Forward and backward.
  unsigned long long later;      ///< With NaN or Inf that is no news.
};

/// In host memory that the device reaches, followed by the arena; all zeros at first.
struct alignas(4096) Mailbox {
  static constexpr uint32_t kDone = 1U << 8;
  static constexpr uint32_t kHasEvidence = 1U << 9;
  /// The trouble, these two bits, and from bit 16 on the peaks of Q, K and V. The device writes it last.
  uint64_t status[kSlots];
  /// A call in a graph has no status. With evidence, it leaves 1 + its slot under its trouble.
  uint32_t replayed[kTroubleCount];
  ReplayCounts replays;
  uint32_t copies_read;
  Evidence evidence[kTroubleCount];

  ATTN_HD std::byte* arena() { return reinterpret_cast<std::byte*>(this + 1); }
};

/// What the host knows of a call.
struct Briefing {
  Extract extract;
  CloserLook look;
  int64_t turn;
  bool is_recorded;
  int slot;
  int memory;         ///< Where the forward call leaves its hashes; -1 if it did not.
  uint32_t compared;  ///< Bits 0 to 2: Q, K and V lie where the forward call read them.
  bool backward;
  bool has_scaler;
  /// The least max |dout| * max |V| at which a true gradient may pass the dtype's range.
  float overflow_from;
  int64_t whole_bytes, sample_bytes, room;
};

ATTN_HD inline unsigned long long exchange_if(unsigned long long& word, unsigned long long expected,
                                              unsigned long long wanted) {
#ifdef __CUDA_ARCH__
  return atomicCAS(&word, expected, wanted);
#else
  return __sync_val_compare_and_swap(&word, expected, wanted);
#endif
}

/// Replaces the word by change(word), whatever calls on other streams do meanwhile. Returns the old value.
template <class Change>
ATTN_HD unsigned long long update(unsigned long long& word, const Change& change) {
  unsigned long long expected = 0;
  for (unsigned long long found; (found = exchange_if(word, expected, change(expected))) != expected;)
    expected = found;
  return expected;
}

ATTN_HD inline bool has_changed(const Sights& sights, const Briefing& call, const Ledger& ledger, int input) {
  return (call.compared >> input & 1) != 0 &&
         ledger.memories[call.memory].hashes[input] != sights.items[input].hash;
}

/// Whether the scans so far call for a closer look.
ATTN_HD inline bool is_troubled(const Sights& sights, const Briefing& call, const Ledger& ledger) {
  bool any = false;
  for (int i = 0; i < kRoleCount; ++i)
    any = any || sights.items[i].is_bad() || (i < 3 && has_changed(sights, call, ledger, i));
  return any;
}

struct Diagnosis {
  Trouble trouble;
  Role role;
};

ATTN_HD inline bool looks_scaled(const Sight& dout, const Briefing& call) {
  // In a wide dtype, a few NaNs among modest values are no overflow.
  return call.extract.tensors[Role::q].dtype == DType::f16 ||
         (call.has_scaler && (dout.infinities > 0 || dout.peak() == 0 || dout.peak() >= 0x1p14F));
}

ATTN_HD inline Diagnosis diagnose(const Sights& sights, const Briefing& call, Ledger& ledger) {
  if (call.memory >= 0) {
    Ledger::Memory& memory = ledger.memories[call.memory];
    for (int i = 0; i < 3; ++i) {
      if (!call.backward) memory.hashes[i] = sights.items[i].hash;
      if (has_changed(sights, call, ledger, i)) return {Trouble::changed, static_cast<Role>(i)};
    }
    if (!call.backward) memory.made_bad_output = sights[Role::out].is_bad();
    if (call.backward && memory.made_bad_output) return {Trouble::bad_input, Role::out};
  }
  for (int i = 0; i < kRoleCount; ++i) {
    const auto role = static_cast<Role>(i);
    if (!sights[role].is_bad() || role == Role::dout || is_gradient(role)) continue;
    return {is_input(role) || call.backward ? Trouble::bad_input : Trouble::bad_output, role};
  }
  const Sight& dout = sights[Role::dout];
  if (dout.is_bad())
    return {looks_scaled(dout, call) ? Trouble::scaled_input : Trouble::bad_input, Role::dout};
  for (const Role role : {Role::dq, Role::dk, Role::dv}) {
    if (!sights[role].is_bad()) continue;
    const bool may_overflow = dout.peak() * fmaxf(sights[Role::v].peak(), 1) >= call.overflow_from;
    const bool scaled = may_overflow && (call.has_scaler || call.extract.tensors[role].dtype == DType::f16);
    return {scaled ? Trouble::scaled_gradient : Trouble::bad_gradient, role};
  }
  return {Trouble::none, Role::q};
}

/// A NaN spreads, so the bad inputs that follow it are no news.
ATTN_HD inline uint32_t explained_by(const Diagnosis& found, const Sights& sights) {
  const uint32_t own = bit(found.trouble);
  if (found.trouble == Trouble::changed && !sights[found.role].is_bad()) return own;
  return own | bit(Trouble::scaled_input) |
         (found.trouble < Trouble::scaled_input ? bit(Trouble::bad_input) : 0);
}

/// Takes room for the copy. The arena starts afresh whenever the host has read all that is in it.
ATTN_HD inline Extent claim_room(const Briefing& call, Ledger& ledger, const Mailbox& mailbox,
                                 int64_t& offset) {
  Extent extent = Extent::nothing;
  update(ledger.arena, [&](unsigned long long state) {
    const auto copies = static_cast<uint32_t>(state & 255);
    offset = *static_cast<const volatile uint32_t*>(&mailbox.copies_read) == copies ? 0 : state >> 8;
    const int64_t left = call.room - offset;
    extent = call.whole_bytes <= left    ? Extent::whole
             : call.sample_bytes <= left ? Extent::sample
                                         : Extent::nothing;
    const int64_t bytes = extent == Extent::whole    ? call.whole_bytes
                          : extent == Extent::sample ? call.sample_bytes
                                                     : 0;
    return static_cast<unsigned long long>(offset + bytes) << 8 | (copies + 1);
  });
  return extent;
}

/// A peak has no sign, and 16 bits hold enough of the rest.
inline constexpr int kPeakShift = 15;
ATTN_HD inline uint32_t shortened(uint32_t peak_bits) {
  return std::min(peak_bits + (1U << (kPeakShift - 1)), bits_as<uint32_t>(FLT_MAX)) >> kPeakShift;
}

/// Returns the call's status. If that has kHasEvidence, the copy that the evidence describes is still to be
/// made.
ATTN_HD inline uint64_t decide(const Sights& sights, const Briefing& call, Ledger& ledger, Mailbox& mailbox) {
  Ledger::Runs& runs = ledger.runs[call.slot];
  if (call.is_recorded) runs = {call.turn, runs.turn == call.turn ? runs.count + 1 : 1};
  const Diagnosis found = diagnose(sights, call, ledger);
  uint64_t status = Mailbox::kDone | static_cast<uint32_t>(found.trouble);
  for (int i = 0; i < 3; ++i) status |= uint64_t{shortened(sights.items[i].peak_bits)} << 16 * (i + 1);
  if (found.trouble == Trouble::none) return status;
  const uint32_t explained = explained_by(found, sights);
  if ((update(ledger.reported, [&](unsigned long long bits) { return bits | explained; }) &
       bit(found.trouble)) != 0) {
    return status;
  }
  Evidence& evidence = mailbox.evidence[static_cast<int>(found.trouble)];
  int64_t offset = 0;
  const Extent extent = claim_room(call, ledger, mailbox, offset);
  evidence.sights = sights;
  evidence.role = found.role;
  evidence.selection = call.extract.around(extent, found.role, sights[found.role].first());
  evidence.offset = offset;
  evidence.replay = runs.count;
  return status | Mailbox::kHasEvidence;
}

ATTN_HD inline Trouble trouble_in(uint64_t status) { return static_cast<Trouble>(status & 255); }
inline float peak_in(uint64_t status, int input) {
  return bits_as<float>(static_cast<uint32_t>(status >> 16 * (input + 1) & 0xffff) << kPeakShift);
}

}  // namespace attn::capture
