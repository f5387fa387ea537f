#pragma once

#include <type_traits>
#include <utility>

#include "core/finding.hpp"
#include "core/read_options.hpp"
#include "device/device.hpp"

namespace attn::capture {

// No observed call has a keep mask or a workspace, so their places carry the dropout state, as 32-bit words.
inline constexpr Role kSeed = Role::dropout_keep;
inline constexpr Role kSeedOffset = Role::workspace;

/// A text of bounded length. A longer one is cut.
struct Label {
  std::array<char, 256> letters{};

  Label& operator=(std::string_view text) {
    letters[text.copy(letters.data(), letters.size() - 1)] = '\0';
    return *this;
  }
  std::string text() const { return letters.data(); }
  bool empty() const { return letters[0] == '\0'; }
};

/// One pass of one attention call in the watched program.
struct Call {
  Label name;
  Label kernel;              ///< What `check --kernel` would call it, if anything.
  Label unmodelled;          ///< An argument that changes the result, and that a Problem cannot state.
  bool is_function = false;  ///< Seen by `watch`, not as an operator.
  bool backward = false;
  int64_t number = -1;  ///< Of the forward call; -1 for a backward call whose forward is not known.
  int64_t turn = 0;     ///< Counts both passes.
  uint64_t pair = 0;    ///< The same in a forward call and its backward call, or 0.
  DeviceId device;
  void* stream = nullptr;

  Layout layout = Layout::bhsd;
  Tensors tensors;  ///< On the device. In a backward call, `out` and `lse` are inputs.
  PerRole<int64_t> offsets;
  PerRole<uint64_t> storages;

  std::optional<bool> causal;
  std::optional<Align> align;
  int64_t window_left = -1;
  int64_t window_right = -1;
  std::optional<double> scale;
  double softcap = 0;
  double dropout = 0;
  std::array<uint64_t, 2> dropout_state{};  ///< Seed and offset, where they were given on the host.
  int64_t longest_q = 0;
  int64_t longest_kv = 0;

  Pass pass() const { return backward ? Pass::backward : Pass::forward; }
  bool reads(Role role) const { return backward ? !is_gradient(role) : !is_output(role); }
  bool has_tables() const;
};
static_assert(std::is_trivially_copyable_v<Call>, "a journal keeps a call as its bytes");

/// "call 14 (forward)"
std::string title_of(const Call& call);

/// The sizes are those of `tensors`, which may be a part of the call's. Their index tables and dropout state
/// must be on the host. The result is not validated: a call's tables may be just what is wrong with it.
Problem problem_of(const Call& call, const Tensors& tensors);

/// Whether the kernel's LSE must equal the reference's. Conventions differ for ALiBi and for rows without
/// keys.
bool has_standard_lse(const Problem& problem);

}  // namespace attn::capture
