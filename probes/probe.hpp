#pragma once

#include "core/random.hpp"
#include "trial/runner.hpp"

namespace attn {

/// What a probe may know of the kernel and the machine.
struct Scope {
  Abilities abilities;  ///< In an audit, narrowed to what the kernel was seen to take.
  int64_t least_head_dim = 0;
  int64_t longest_q = 0;     ///< If not 0, the kernel takes only short queries.
  bool keeps_heads = false;  ///< Their number is pinned.
  bool gpu = false;
  int64_t free_memory = 0;
  bool requested = false;    ///< The user named this probe.
  bool keeps_shape = false;  ///< Another shape would have to be compiled.
  int64_t turn = 0;          ///< How often the probe has had a case before.
};

/// One question asked of a kernel.
struct Probe {
  const char* name;
  const char* question;
  /// The trials that ask it of a case, the most telling first. Those that the kernel rules out are dropped.
  std::vector<Trial> (*derive)(const Trial& base, const Scope& scope, Random& random);
  /// Runs one of those trials, and whatever else it takes to judge it. By default the trial speaks for
  /// itself.
  Observation (*examine)(Runner& runner, const Trial& trial) = nullptr;

  int share = 1;      ///< Its share of an audit's cases,
  size_t trials = 1;  ///< and how many trials it gets of each.
  static constexpr size_t kAll = SIZE_MAX;
  size_t essential =
      0;  ///< The first trials, which even a kernel that compiles must get. By default `trials`.
  bool is_costly = false;  ///< An audit's plan gives it one case, and the kernel may run out of memory in it.
  bool in_check = false;
  bool at_edges = false;  ///< Most of its cases end in partial tiles; more are ragged, with spare slots.
  uint64_t wants = 0;     ///< Features that its cases must have,
  uint64_t avoids = 0;    ///< and must not.
};

/// The probe of ordinary calls.
inline constexpr std::string_view kReferenceProbe = "reference";

const std::vector<Probe>& all_probes();
/// Throws InputError, and names the probes that there are.
const Probe& probe_named(std::string_view name);
/// Judges the trial as the probe that made it does.
Observation examine(Runner& runner, const Trial& trial);

// For the probes' own use.

/// Collects variations of one trial.
class Variations {
 public:
  explicit Variations(Trial base) : base_(std::move(base)) {}
  Trial& add() { return trials_.emplace_back(base_); }
  /// Shuffles all but the first `fixed`.
  std::vector<Trial> shuffled(Random& random, size_t fixed = 0) &&;
  std::vector<Trial> in_order() && { return std::move(trials_); }
  size_t size() const { return trials_.size(); }

 private:
  Trial base_;
  std::vector<Trial> trials_;
};

/// The tensors whose placement is ours to choose.
std::vector<Role> placed_roles(const Problem& problem, const Abilities& abilities);
/// With generated inputs, in contiguous tensors.
Trial generated_like(const Trial& trial);
/// With at most two batch entries and KV heads, and lengths of at most `rows` that end in the same tail.
Trial cut_down(Trial trial, int64_t rows, const Abilities& abilities);
/// Gives it the least head size that the kernel takes. A latent cache keeps its sizes.
void narrow_heads(Problem& problem, const Scope& scope);
/// Repeats the trial in fp32, if the kernel takes that: rounding to 16 bits hides most changes in a sum's
/// order.
void add_in_fp32(std::vector<Trial>& trials, Trial trial, const Abilities& abilities);
/// The nearest length at or above `least` that the kernel takes.
int64_t length_from(int64_t least, const Abilities& abilities);

}  // namespace attn
