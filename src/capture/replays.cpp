#include "capture/replays.hpp"

#include <algorithm>

namespace attn::capture {

void Replays::begin_graph(int64_t graph) {
  const std::lock_guard lock(mutex_);
  forget_dead_graphs();
  graphs_[graph] = current_ = std::make_shared<Graph>();
}

void Replays::count_replay(int64_t graph, int64_t step) {
  constexpr size_t kMostAhead = 4096;
  const std::lock_guard lock(mutex_);
  const auto found = graphs_.find(graph);
  const std::shared_ptr<Graph> known = found == graphs_.end() ? nullptr : found->second.lock();
  if (!known) return;
  ++known->replays;
  known->steps.push_back(step);
  if (known->steps.size() > kMostAhead) known->steps.pop_front();
}

void Replays::add(const Call& call, AsyncScanner& scanner, int slot) {
  const std::weak_ptr<void> life = scanner.life_of_graph(call.stream);
  const std::lock_guard lock(mutex_);
  recorded_[&scanner][slot] = {call, life, current_};
}

void Replays::forget_dead_graphs() {
  std::vector<std::pair<AsyncScanner*, int>> dead;
  for (const auto& [scanner, calls] : recorded_) {
    for (const auto& [slot, recorded] : calls) {
      if (recorded.life.expired()) dead.emplace_back(scanner, slot);
    }
  }
  read_locked(turn_);  // Their last replays.
  for (const auto& [scanner, slot] : dead) {
    recorded_[scanner].erase(slot);
    scanner->release(slot);
  }
  std::erase_if(graphs_, [](const auto& entry) { return entry.second.expired(); });
}

void Replays::read(int64_t turn) {
  const std::lock_guard lock(mutex_);
  read_locked(turn_ = turn);
}

void Replays::read_locked(int64_t turn) {
  for (const auto& [scanner, calls] : recorded_) {
    const ReplayCounts counts = scanner->new_replays();
    for (const int pass : {0, 1})
      std::atomic_ref(process_report_.journal().facts().read[pass]) +=
          static_cast<int64_t>(counts.passes[pass]);
    while (const auto troubled = scanner->next_troubled_replay()) {
      const Recorded& recorded = calls.at(troubled->slot);
      Call call = recorded.call;
      call.turn = turn;
      call.place.replay = troubled->evidence->replay;
      const int64_t back = recorded.graph ? recorded.graph->replays - call.place.replay : -1;
      const bool has_step = back >= 0 && back < std::ssize(recorded.graph->steps);
      call.place.step = has_step ? recorded.graph->steps.rbegin()[back] : -1;
      const Outcome outcome = scanner->outcome_of(call, troubled->trouble);
      process_report_.record(call, outcome);
      scanner->free_copy();
    }
    process_report_.count_later(static_cast<int64_t>(counts.later));
  }
}

void Replays::drain() {
  const std::lock_guard lock(mutex_);
  for (const auto& [scanner, calls] : recorded_) scanner->drain();
}

bool Replays::holds(const AsyncScanner& scanner) const {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(recorded_, [&](const auto& entry) {
    return entry.first == &scanner &&
           std::ranges::any_of(entry.second, [](const auto& call) { return !call.second.life.expired(); });
  });
}

}  // namespace attn::capture
