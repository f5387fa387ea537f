#pragma once

#include <functional>

#include "core/finding.hpp"
#include "core/trial.hpp"

namespace attn {

struct ScriptRequest {
  Code code = Code::mismatch;
  std::string headline;
  std::string case_file;  ///< Which holds the inputs, if they have no recipe.
  bool on_gpu = false;
  /// The source of a Python function `attention` that makes a trial's call, or nothing.
  std::function<std::string(const Trial&)> source_of;
};

/// A Python program that needs only PyTorch (and h5py, for saved inputs), and fails while a finding shows.
/// Returns nothing for a trial that such a program cannot stage.
std::optional<std::string> standalone_script(const Trial& trial, const ScriptRequest& request);

}  // namespace attn
