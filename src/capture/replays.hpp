#pragma once

#include <deque>
#include <map>

#include "capture/process_report.hpp"

namespace attn::capture {

/// The calls that were recorded into CUDA graphs, with their scans. The host hears nothing of a single
/// replay: the GPU counts them, and leaves the evidence of the first bad ones. Any thread may call it.
class Replays {
 public:
  explicit Replays(ProcessReport& process_report) : process_report_(process_report) {}

  /// Calls from now on go into this graph, which has a number only so that its replays can be told.
  void begin_graph(int64_t graph);
  void count_replay(int64_t graph, int64_t step);
  void add(const Call& call, AsyncScanner& scanner, int slot);

  /// Reports what the replays have found so far, at `turn`.
  void read(int64_t turn);
  /// Waits for those that are queued.
  void drain();
  /// Whether a graph can still write to the scanner's memory.
  bool holds(const AsyncScanner& scanner) const;

 private:
  struct Graph {
    int64_t replays = 0;
    std::deque<int64_t> steps;  ///< Of the latest replays.
  };
  struct Recorded {
    Call call;
    std::weak_ptr<void> life;
    std::shared_ptr<Graph> graph;
  };
  void read_locked(int64_t turn);
  void forget_dead_graphs();

  ProcessReport& process_report_;
  mutable std::mutex mutex_;
  std::map<AsyncScanner*, std::map<int, Recorded>> recorded_;  ///< By slot.
  std::map<int64_t, std::weak_ptr<Graph>> graphs_;
  std::shared_ptr<Graph> current_;
  int64_t turn_ = 0;
};

}  // namespace attn::capture
