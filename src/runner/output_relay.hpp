#pragma once

#include <array>
#include <thread>

namespace attn {

/// Passes what a kernel prints on to our stderr, with control characters spelled out.
class OutputRelay {
 public:
  /// Throws Inconclusive if it gets no pipe.
  OutputRelay();
  OutputRelay(const OutputRelay&) = delete;
  OutputRelay& operator=(const OutputRelay&) = delete;
  /// Passes on what has been written so far, and waits for no more.
  ~OutputRelay();

  /// The descriptor for a child to write to.
  int inlet() const { return pipe_[1]; }

 private:
  void relay(const std::stop_token& stop) const;

  std::array<int, 2> pipe_{};
  std::jthread thread_;
};

}  // namespace attn
