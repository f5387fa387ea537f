#pragma once

#include <set>

#include "stage/arguments.hpp"
#include "stage/own_memory.hpp"
#include "stage/stage.hpp"
#include "trial/observation.hpp"

namespace attn {

/// Hears when the kernel has control, so that a hang or a crash can be laid at its door.
class Listener {
 public:
  virtual ~Listener() = default;
  virtual void entering(Pass pass, const Trial& trial, const Tensors& tensors) = 0;
  /// The kernel has returned, and its queued work has yet to finish.
  virtual void launched() = 0;
  virtual void left() = 0;
  /// May come from any thread.
  virtual void compiling(double seconds) = 0;
};

struct CallOptions {
  bool forward_only = false;
  bool inspect = true;  ///< Looks for stray writes.
  Disturbance disturbance = Disturbance::none;
  uint64_t disturbance_seed = 0;
};

/// Makes the calls of the plug-in interface on staged tensors.
class Caller {
 public:
  Caller(Device& device, const AttnKernel& kernel, const Abilities& abilities, Stage& stage,
         Listener& listener);
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;
  ~Caller();

  /// The calls that follow get none of the tensor objects that those before got.
  void begin_series() { ++series_; }
  /// Poisons, runs the passes and waits for them. The results are not looked at. Throws DeviceFault.
  Observation call(const Trial& trial, const CallOptions& options = {});
  /// The staged tensors, without the results that the last call did not give.
  const Tensors& tensors() const { return tensors_; }
  /// Whether the last call returned the memory that the call before it had returned.
  bool reused_result() const { return reused_result_; }
  /// A gradient of the bias or a sink that the last call was asked for, and did not give.
  std::optional<Role> missing_gradient() const { return missing_gradient_; }
  /// The dtype of the last call's LSE, if that was narrower than fp32.
  std::optional<DType> narrow_lse() const { return narrow_lse_; }
  int64_t calls() const { return calls_; }
  /// The memory of earlier calls that stays mapped, since the kernel refers to it.
  int64_t held_bytes() const;
  /// Empty if the kernel has none.
  std::string python_source(const Trial& trial);

 private:
  struct Nested;

  void describe_call(const Trial& trial, const Tensors& tensors);
  void run_passes(const Trial& trial, const CallOptions& options, Observation& observation);
  void run_pass(Pass pass, const Trial& trial, const CallOptions& options, Observation& observation);
  AttnStatus launch(Pass pass, Observation& observation);
  AttnStatus launch_behind_producer(Pass pass, Observation& observation);
  AttnStatus launch_as_graph(const Trial& trial, Observation& observation);
  std::optional<Finding> inspect(Pass pass);
  void record_status(Pass pass, const Trial& trial, AttnStatus status, Observation& observation);
  AttnStatus deliver(int32_t output, const AttnTensor* tensor);

  Device& device_;
  AttnKernel kernel_;
  Abilities abilities_;
  Stage& stage_;
  Listener& listener_;
  OwnMemory own_memory_;
  AttnHost host_{};
  AttnCall call_{};
  CallArguments arguments_;
  std::vector<char> message_;
  Tensors tensors_;
  PerRole<bool> delivered_;
  PerRole<bool> withheld_;  ///< Said to be missing.
  std::optional<Role> missing_gradient_;
  std::optional<Finding> invalid_result_;
  std::string shortage_;                  ///< Why an allocation of the kernel's failed.
  std::array<double, 2> last_seconds_{};  ///< Of each pass.
  /// How long the host took to queue each pass behind a late producer. A first call may make streams and
  /// handles.
  std::array<double, 2> queueing_seconds_{1, 1};
  std::set<std::string> remarks_;
  bool reused_result_ = false;
  std::optional<DType> narrow_lse_;
  int64_t calls_ = 0;
  uint64_t series_ = 1;
  std::unique_ptr<Nested> nested_;  ///< Makes the call between the passes of an interleaved one.
  bool is_nested_ = false;
};

}  // namespace attn
