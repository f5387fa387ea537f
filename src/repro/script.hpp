#pragma once

#include <functional>

#include "trial/finding.hpp"
#include "trial/trial.hpp"

namespace attn {

/// The failure that a script has to show, as its trial gave it.
struct ScriptGoal {
  Code code = Code::mismatch;
  bool loud = false;
  std::optional<Role> tensor;
  Dims index{};        ///< Of a wrong element in that tensor.
  double timeout = 0;  ///< Of a hang.
};

struct ScriptRequest {
  ScriptGoal goal;
  std::string headline;
  std::string case_file;  ///< Which holds the inputs, if they have no recipe.
  bool on_gpu = false;
  /// The source of a Python function `attention` that makes a trial's call, or nothing.
  std::function<std::string(const Trial&)> source_of;
};

/// A script prints lines that begin so: before it first calls the kernel, and when it sees the fault.
inline constexpr std::string_view kScriptCalls = "calling the kernel";
inline constexpr std::string_view kScriptSees = "fault: ";

/// A Python program that needs only PyTorch (and h5py, for saved inputs), and fails while a finding shows.
/// Empty for a kernel that Python cannot call.
std::string standalone_script(const Trial& trial, const ScriptRequest& request);

}  // namespace attn
