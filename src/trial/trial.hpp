#pragma once

#include <nlohmann/json_fwd.hpp>

#include "attention/cause.hpp"
#include "attention/read_options.hpp"
#include "trial/delays.hpp"

namespace attn {

/// Saved tensors, which each worker reads for itself.
struct Source {
  std::vector<std::string> files;
  ReadOptions options;
  int64_t call = 0;  ///< Among the calls in the files, and among that call's readings.
  int64_t reading = 0;

  bool operator==(const Source&) const = default;
};

struct PlantedNan {
  Role role = Role::q;
  Dims index{};

  bool operator==(const PlantedNan&) const = default;
};

/// A problem and its inputs.
struct Case {
  Problem problem;
  Recipe recipe;
  /// Takes the recipe's place. A problem smaller than the saved one gets the leading part of each tensor.
  std::optional<Source> source;
  std::optional<PlantedNan> nan;
  /// So many seeded edits follow the recipe, each of a few elements of Q, K or V. Saved tensors hold them
  /// already.
  int64_t edits = 0;

  bool operator==(const Case&) const = default;
};

/// Which end of a tensor lies flush against unmapped memory.
enum class Guard { none, end, start };

using AxisOrder = std::array<int, 4>;  ///< Outermost first.
inline constexpr AxisOrder kHeadMajor{kBatch, kHead, kRow, kColumn};
inline constexpr AxisOrder kRowMajor{kBatch, kRow, kHead, kColumn};

/// How a tensor lies in memory, in terms that still apply when its sizes change. The default is contiguous.
struct Placement {
  std::optional<AxisOrder> order;
  int64_t pad = 0;         ///< Elements after each run along the innermost axis.
  int64_t spare_rows = 0;  ///< It is the first rows of a tensor with this many more.
  int64_t offset = 0;      ///< Elements from an aligned address.
  unsigned broadcast = 0;  ///< Bit n gives axis n a stride of 0.
  bool packed = false;     ///< Its rows interleave with those of the other packed tensors.
  int far_axis = -1;       ///< The second half of this axis lies `far_reach` elements or more from the start.
  int64_t far_reach = 0;
  std::optional<Dims> stride;  ///< As saved. It overrides all the above but `offset`.
  int storage = -1;            ///< Saved tensors with the same number share memory.
  Guard guard = Guard::none;
  bool read_only = false;

  bool operator==(const Placement&) const = default;
};

inline constexpr uint8_t kNanPoison = 0xFF;   ///< A NaN in every float type.
inline constexpr uint8_t kJunkPoison = 0x4B;  ///< Finite, and far from ordinary values.

/// Memory whose contents must not matter.
enum class Area { outputs, workspace, surroundings, slots, shared_memory, own_memory };
inline constexpr std::array kAreas{Area::outputs, Area::workspace,     Area::surroundings,
                                   Area::slots,   Area::shared_memory, Area::own_memory};

/// The byte that fills each area before a call.
struct Poison {
  static constexpr int kLeftAlone = -1;  ///< Not for the first three areas.
  std::array<int, kAreas.size()> bytes{kNanPoison, kNanPoison, kNanPoison,
                                       kLeftAlone, kLeftAlone, kLeftAlone};

  bool operator==(const Poison&) const = default;
  int& operator[](Area area) { return bytes[static_cast<size_t>(area)]; }
  int operator[](Area area) const { return bytes[static_cast<size_t>(area)]; }
  /// With `byte` in every area that is filled with anything but 0.
  Poison replaced_by(uint8_t byte) const;
};

enum class Launch {
  plain,
  late_producer,  ///< On a side stream, whose earlier work has yet to write the inputs.
  graph,          ///< Recorded with other inputs, then replayed.
};

/// The state of a framework's autograd during a call.
enum class GradMode { enabled, no_grad, inference };

enum class MaskReading { never, on_mismatch, always };

/// Further calls on the same inputs, whose results are compared with the first call's.
struct Reruns {
  int64_t count = 0;
  double seconds = 0;  ///< If not 0, they stop early after so long.
  bool disturbed = true;
  uint64_t seed = 0;
  std::optional<Delays> delays;

  bool operator==(const Reruns&) const = default;
};

/// A case, and how the kernel is called on it.
struct Trial {
  Case subject;
  std::string probe = "reference";  ///< Which judges it.
  AxisOrder natural_order = kHeadMajor;
  PerRole<Placement> placements;
  Guard own_memory_guard = Guard::none;  ///< For memory that the kernel allocates through us.
  Poison poison;
  Launch launch = Launch::plain;
  Reruns reruns;
  MaskReading mask_reading = MaskReading::never;
  bool sampled = false;         ///< Only some heads are compared with the reference.
  bool judged = true;           ///< Otherwise the results are not looked at.
  bool gradients_only = false;  ///< Out and LSE are known to be wrong, and are not looked at.
  bool first_entry = false;     ///< The results' hashes cover batch entry 0 alone.
  bool first_row = false;       ///< Likewise for row 0.
  bool alone = false;           ///< Other work on the device would hide what it looks for. Not stored.
  std::vector<Trial> earlier;   ///< Calls that come first, with their inputs in the same memory.

  GradMode grad_mode = GradMode::enabled;
  std::vector<Role> frozen;   ///< Those of Q, K and V that get no gradient.
  bool interleaved = false;   ///< Both passes of another call, in other memory, come between its two.
  bool same_objects = false;  ///< Its calls get the same tensor objects wherever they get the same memory.
  bool stepwise = false;      ///< A call with each smaller number of edits comes first, and is judged too.

  /// Those that the kernel is known to take. An error that they can make on this case is only a warning.
  std::vector<Cause> shortcuts;
  double effort = 1;  ///< Scales the work that goes into naming the cause of a wrong result.

  bool operator==(const Trial&) const = default;
  Problem& problem() { return subject.problem; }
  const Problem& problem() const { return subject.problem; }
};

/// The tensors with batch, head, row and column axes that a kernel addresses by strides.
inline constexpr std::array kStrided{Role::q,   Role::k,  Role::v,  Role::dout, Role::bias,
                                     Role::out, Role::dq, Role::dk, Role::dv};

inline bool is_within_keys(const Problem& problem, Role role) {
  return role == Role::v && problem.latent > 0;
}
/// Whether a call has the tensor, in memory that is set aside for it.
bool has_own_memory(const Problem& problem, Role role);

/// A placement worked out for a problem's sizes.
struct Site {
  Dims stride{};
  int64_t offset = 0;
  int storage = -1;
};
Site site_of(const Trial& trial, Role role);
/// The view that the kernel will get, without its address.
TensorView view_of(const Trial& trial, Role role);
/// The bytes that the tensors of a trial occupy.
int64_t bytes_of(const Trial& trial);
/// Beyond this, a trial has the device to itself.
inline constexpr int64_t kLargeTrialBytes = int64_t{1} << 30;

/// The multiply-adds of a problem's passes, roughly.
double work_of(const Problem& problem);

/// The form that case files hold. It leaves out the source.
std::string to_json_text(const Trial& trial);
/// Throws InputError.
Trial trial_from_json_text(const std::string& text);
void to_json(nlohmann::json& json, const Trial& trial);
void from_json(const nlohmann::json& json, Trial& trial);

}  // namespace attn
