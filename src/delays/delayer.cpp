#include "delays/delayer.hpp"

#include <algorithm>
#include <tuple>

#include "delays/board.hpp"

namespace attn::delays {
namespace {

constexpr int64_t kLateBytes = sizeof(LateCopies) * kLateBlocks * kMostThreads;

void post(Board& board, uint64_t key, const Hold& hold) {
  for (uint32_t probe = 0; probe < kMostProbes; ++probe) {
    Slot& slot = board.slots[slot_for(key, probe)];
    if (slot.key != 0 && slot.key != key) continue;
    slot = {.key = key,
            .held_warps = hold.warps,
            .held_blocks = hold.blocks,
            .nanoseconds = static_cast<uint32_t>(1000 * hold.microseconds)};
    return;
  }
}

}  // namespace

Delayer::Delayer(Patcher& patcher, Device& device, std::string disassembler)
    : patcher_(patcher),
      device_(device),
      disassembler_(std::move(disassembler)),
      board_(device.allocate(sizeof(Board))),
      late_(device.allocate(kLateBytes)) {}

void Delayer::release() {
  patcher_.set_board(nullptr);
  patcher_.take_launched();
}

void Delayer::hold(const std::vector<Hold>& holds) {
  functions_ = patcher_.take_launched();
  const auto board = std::make_unique<Board>();
  for (const Hold& hold : holds) {
    if (hold.site.point == HoldPoint::landing) board->late = reinterpret_cast<LateCopies*>(late_.get());
    for (const Function& function : functions_) {
      if (function.name == hold.site.kernel && hold.site.offset < function.size)
        post(*board, key_of(function.address + hold.site.offset, hold.site.point), hold);
    }
  }
  if (board->late != nullptr) device_.fill({late_.get(), kLateBytes}, 0);
  device_.upload(board_.get(), board.get(), sizeof(Board));
  patcher_.set_board(board_.get());
}

std::vector<Visited> Delayer::visited(int64_t calls) {
  const auto board = std::make_unique<Board>();
  device_.download(board.get(), board_.get(), sizeof(Board));
  std::vector<Visited> found;
  for (const Slot& slot : board->slots) {
    const uint64_t address = slot.key & ~kPointBits;
    const auto function =
        std::ranges::find_if(functions_, [&](const Function& f) { return address - f.address < f.size; });
    if (slot.visits == 0 || function == functions_.end()) continue;
    found.push_back(
        {{function->name, address - function->address, static_cast<HoldPoint>(slot.key & kPointBits)},
         slot.seen_warps,
         ceil_div(slot.visits, std::max<int64_t>(calls, 1))});
  }
  std::ranges::sort(found, {},
                    [](const Visited& v) { return std::tie(v.site.kernel, v.site.offset, v.site.point); });
  return found;
}

SiteLocation Delayer::locate(const HoldSite& site, const std::vector<Visited>& visited) {
  // Of several specialisations with one name, those that only the first call launched were being tuned.
  for (const Function& latest : patcher_.take_launched()) functions_.insert(functions_.begin(), latest);
  const auto function = std::ranges::find(functions_, site.kernel, &Function::name);
  if (function == functions_.end()) return {.obstacle = "the kernel was not launched again"};
  std::vector<uint64_t> others;
  for (const Visited& other : visited) {
    if (other.site.kernel == site.kernel) others.push_back(other.site.offset);
  }
  try {
    return location_in(disassemble(disassembler_, *function->cubin, site.kernel), site.offset, others);
  } catch (const std::runtime_error& error) {
    return {.obstacle = error.what()};
  }
}

}  // namespace attn::delays
