#pragma once

#include "delays/delayer.hpp"
#include "judge/assess.hpp"
#include "repro/script.hpp"
#include "stage/caller.hpp"

namespace attn {

struct DumpRequest {
  std::string folder;
  std::string stem;
  int64_t most_bytes = 0;  ///< Above it, the file keeps the recipe or a sample.
  std::string kernel;
  std::string note;
  std::map<std::string, std::string> environment;
  std::optional<ScriptGoal> script;  ///< Also make a standalone script, if the kernel can give its call.
};

struct Dump {
  std::string case_file;
  std::string script;  ///< Its source.
  std::string remark;  ///< What the file leaves out.
};

/// Wraps a kernel: runs one trial at a time, judges it, and keeps its tensors until the next.
class Instrument {
 public:
  struct Settings {
    bool for_sanitizer = false;          ///< Memory is allocated exactly, and never poisoned.
    bool exact = false;                  ///< No result goes through the screen.
    delays::Delayer* delayer = nullptr;  ///< Trials with delays need one.
  };
  Instrument(Device& device, const AttnKernel& kernel, const Abilities& abilities, Listener& listener,
             Settings settings);

  /// Throws DeviceFault, and Inconclusive when memory is full.
  Observation run(const Trial& trial);
  /// Writes the trial's inputs, and its results if it was the last to run.
  Dump dump(const Trial& trial, const DumpRequest& request);

 private:
  /// Results that a later call must leave alone.
  struct Earlier {
    Tensors results;
    PerRole<uint64_t> hashes;
  };
  Earlier run_earlier(const Trial& trial);
  /// The trial's own call, or one of its steps.
  Observation run_call(const Trial& trial, Earlier earlier);
  /// Returns whether the call stays in the very tensors of the one before.
  bool set_stage(const Trial& call, Stage::Variation variation);
  bool reuses_result(const Trial& trial);
  bool read_dropout(const Trial& trial, Observation& observation);
  PerRole<uint64_t> hash(const Tensors& tensors, std::span<const Role> roles);
  /// The problem as far as the kernel took it, and its tensors with the dropout mask.
  std::pair<Problem, Tensors> last_call(const Trial& trial) const;
  Assessment assess(const Trial& trial, bool replay = false);
  /// These four are defined in verdict.cpp.
  void judge(const Trial& trial, const Assessment& assessment, Observation& observation);
  std::optional<Assessment> replay(const Trial& trial, Observation& observation);
  bool is_unwritten(const Trial& trial, const Assessment& assessment);
  void read_mask(const Trial& trial, Observation& observation);
  /// These two are defined in reruns.cpp.
  void rerun_delayed(const Trial& trial, const Assessment& first, Observation& observation);
  void rerun(const Trial& trial, const Assessment& first, Observation& observation);

  Device& device_;
  Abilities abilities_;
  bool exact_;
  delays::Delayer* delayer_;
  Stage stage_;
  Caller caller_;
  Assessor assessor_;

  std::optional<Trial> staged_;  ///< The latest call of the trial that is running.
  std::optional<Trial> last_;    ///< Whose results are on the stage.
  uint64_t inputs_hash_ = 0;
  std::vector<PerRole<uint64_t>> earlier_hashes_;  ///< Of the results of the trial's calls so far.
  Tensor dropout_keep_;
  Tensor unrounded_lse_;
  /// Beside the bad run on the stage.
  struct Race {
    Role role;
    Dims index;
    PerRole<Tensor> others;
    const char* quality;  ///< Of the others: "good_", or "other_" if no run was right.
  };
  std::optional<Race> race_;
};

}  // namespace attn
