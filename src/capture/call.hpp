#pragma once

#include <type_traits>
#include <utility>

#include "attention/read_options.hpp"
#include "device/device.hpp"
#include "trial/finding.hpp"

namespace attn::capture {

// No observed call has a keep mask or a workspace, so their places carry the dropout state, as 32-bit words.
inline constexpr Role kSeed = Role::dropout_keep;
inline constexpr Role kSeedOffset = Role::workspace;

/// A text of bounded length. A longer one is cut.
template <size_t kSize = 256>
struct Text {
  std::array<char, kSize> letters{};

  Text& operator=(std::string_view text) {
    letters[text.copy(letters.data(), letters.size() - 1)] = '\0';
    return *this;
  }
  std::string text() const { return letters.data(); }
  bool empty() const { return letters[0] == '\0'; }
};

using Label = Text<>;

/// A Where, in a form that can be kept as bytes.
struct Place {
  Label module;
  int64_t step = -1;
  int64_t replay = 0;
  Text<1024> stack;  ///< One frame in each line, innermost first.

  std::optional<Where> where() const;
};

/// One pass of one attention call in the watched program.
struct Call {
  Label name;
  Label kernel;              ///< What `check --kernel` would call it, if anything.
  Label unmodelled;          ///< An argument that changes the result, and that a Problem cannot state.
  Label doubted;             ///< An argument that is set, and may change the result.
  Place place;               ///< Of the forward call.
  bool is_function = false;  ///< Seen by `watch`, not as an operator.
  bool backward = false;
  bool is_recorded = false;  ///< Into a CUDA graph.
  uint64_t functions = 0;    ///< If not 0, the tracer knows its mask and score functions by this number.
  int64_t number = -1;       ///< Of the forward call; -1 for a backward call whose forward is not known.
  int64_t turn = 0;          ///< Counts both passes.
  uint64_t pair = 0;         ///< The same in a forward call and its backward call, or 0.
  DeviceId device;
  void* stream = nullptr;

  Layout layout = Layout::bhsd;
  Tensors tensors;  ///< On the device. In a backward call, `out` and `lse` are inputs.
  PerRole<int64_t> offsets;
  PerRole<uint64_t> storages;

  /// Each argument that sets a member of an option, in their order.
  struct Number {
    uint8_t option, member;
    double value;
  };
  std::array<Number, 16> numbers{};
  int number_count = 0;
  std::array<uint64_t, 2> dropout_state{};  ///< Seed and offset, where they were given on the host.
  int64_t longest_q = 0;
  int64_t longest_kv = 0;

  Pass pass() const { return backward ? Pass::backward : Pass::forward; }
  bool reads(Role role) const { return backward ? !is_gradient(role) : !is_output(role); }
  bool has_tables() const;
  /// A value that the option cannot have makes the call unmodelled.
  void set(const Option& option, double value, size_t member = 0);
  /// The last value that its first member was given.
  std::optional<double> stated(const Option& option) const;
  void leave_out_functions(const Option& because_of) { unmodelled = because_of.name, functions = 0; }
  bool has_dropout() const { return stated(kDropout).value_or(0) > 0; }
};
static_assert(std::is_trivially_copyable_v<Call>, "a journal keeps a call as its bytes");

/// "call 14 (forward)", or "call 14 (forward, in blocks.2.attn at step 3)"
std::string title_of(const Call& call);

/// Gives a call's mask or score function as an expression: "none" without one, or "" if it cannot be had.
using Tracer = const char* (*)(uint64_t functions, const char* option);
/// Null withdraws it.
void set_tracer(Tracer tracer) noexcept;
/// Makes a call unmodelled whose functions cannot be traced.
Call with_functions_checked(Call call);

/// The sizes are those of `tensors`, which may be a part of the call's. Their index tables and dropout state
/// must be on the host. The result is not validated: a call's tables may be just what is wrong with it.
Problem problem_of(const Call& call, const Tensors& tensors);

/// Whether the kernel's LSE must equal the reference's. Conventions differ for ALiBi and for rows without
/// keys.
bool has_standard_lse(const Problem& problem);

}  // namespace attn::capture
