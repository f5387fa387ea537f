#pragma once

#include "device/device.hpp"
#include "io/saved_case.hpp"
#include "trial/report.hpp"

namespace attn {

struct StoredOptions {
  bool on_device = false;  ///< The case's views already point into `device`'s memory.
  bool sampled = false;    ///< Judge some rows of some heads, at a small fraction of the cost.
  uint64_t sample_seed = 0;
  bool needs_layout = false;    ///< A kernel will run on the inputs, so their layout always matters.
  bool kernel_follows = false;  ///< That run will judge what the stored results leave open.
  bool mean_will_do = false;    ///< The inputs are a program's own, and need not tell out from a mean of V.
  bool exact = false;           ///< Every element goes through the reference, and none through the screen.
  std::span<const SavedCall> others;  ///< Calls saved with this one, which may settle its layout.
};

/// The named device; by default a GPU, if there is one.
std::unique_ptr<Device> open_judging_device(const std::string& name);

/// The one layout that the shapes or the stored output allow. Where it does not matter, because the inputs
/// are not finite or there is nothing to judge, the one with fewer heads. Throws InputError otherwise.
SavedCase& choose_reading(Device& device, SavedCall& call, const StoredOptions& options, Report& report);

/// Scans a saved case and judges its stored results, those under other names too, without a kernel. Adds
/// findings, figures, assumptions and doubts to the report. Where the alignment was not stated,
/// `saved.problem` gets the one that fits.
void judge_stored(Device& device, SavedCase& saved, const StoredOptions& options, Report& report);

}  // namespace attn
