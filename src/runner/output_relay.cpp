#include "runner/output_relay.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <vector>

#include "core/error.hpp"

namespace attn {

OutputRelay::OutputRelay() {
  if (pipe2(pipe_.data(), O_CLOEXEC) != 0)
    throw Inconclusive(fmt::format("cannot make a pipe: {}", std::strerror(errno)));
  thread_ = std::jthread([this](const std::stop_token& stop) { relay(stop); });
}

OutputRelay::~OutputRelay() {
  thread_.request_stop();
  close(pipe_[1]);
  thread_.join();
  close(pipe_[0]);
}

void OutputRelay::relay(const std::stop_token& stop) const {
  constexpr uint8_t kLeadOfControls = 0xc2;  // Terminals obey U+0080 to U+009F too.
  std::vector<uint8_t> bytes(64 << 10);
  bool lead_waits = false;
  for (bool last = false; !last;) {
    last = stop.stop_requested();
    pollfd waiting{.fd = pipe_[0], .events = POLLIN};
    if (poll(&waiting, 1, last ? 0 : 100) <= 0) continue;
    const ssize_t count = read(pipe_[0], bytes.data(), bytes.size());
    if (count == 0) return;
    std::string text;
    for (ssize_t i = 0; i < count; ++i) {
      const uint8_t byte = bytes[i];
      const bool is_control =
          lead_waits ? byte < 0xa0 : (byte < 0x20 && byte != '\n' && byte != '\t') || byte == 0x7f;
      if (lead_waits && !is_control) text += static_cast<char>(kLeadOfControls);
      lead_waits = byte == kLeadOfControls;
      if (!lead_waits)
        text += is_control ? fmt::format("\\x{:02x}", byte) : std::string(1, static_cast<char>(byte));
    }
    std::fwrite(text.data(), 1, text.size(), stderr);
  }
}

}  // namespace attn
