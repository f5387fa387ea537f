#pragma once

#include <filesystem>
#include <memory>

#include "attention/read_options.hpp"
#include "core/error.hpp"

namespace attn {

/// Where a tensor came from, and how it lay in memory when it was saved.
struct Origin {
  std::string name;    ///< For messages: "fwd_Q.pt", "dump.pt: layer.query".
  Dims stride{};       ///< Equal to the view's, unless the file keeps the elements apart from their strides.
  int64_t offset = 0;  ///< Elements from the start of its storage.
  int storage = -1;    ///< Tensors with the same number, if not -1, share a storage.
};

/// A tensor that has the shape of a result, and a name that does not make it one.
struct OtherResult {
  std::string name;
  Tensors views;                 ///< As each result that it could be.
  bool named_as_result = false;  ///< A word of its name says which: "out_ref".
  bool named_otherwise = false;  ///< A word of its name speaks against it: "q_before_rope".
  std::shared_ptr<const void> keep_alive;
  std::optional<Role> role;  ///< What it was judged as.
};

/// Saved tensors, understood as one attention call.
struct SavedCase {
  Problem problem;  ///< Validated. `backward` is set when dout is there, unless a flag says otherwise.
  /// Views of the problem's shapes, broadcast with stride 0 where needed. Their dtypes are those stored,
  /// which may be wider than the problem's. Results are absent where none were stored; index tables always
  /// are.
  Tensors tensors;
  Tensors backward_inputs;  ///< Q, K, V and others as the backward pass saw them, when dumped apart.
  Tensors caches_after;     ///< K and V as a call that appends left them, where they were saved.
  PerRole<Origin> origins;
  std::vector<OtherResult> other_results;
  std::vector<std::string> unknown_options;  ///< Entries that are set, and could change the right result.
  Layout layout = Layout::bhsd;
  bool align_stated = false;         ///< By the file or by a flag.
  std::vector<std::string> assumed;  ///< Sentences for the report: precision, ignored entries, defaults.
  std::vector<std::string> doubts;   ///< What the files hold and cannot be judged: no verdict is a pass then.
  std::string trial;                 ///< From a case file: the JSON of how the kernel was called.
  std::string kernel;                ///< From a case file: the kernel that was called.
  bool recipe_only = false;          ///< From a case file that was too large to hold its tensors.
  std::shared_ptr<const void> keep_alive;
};

/// A tensor of any rank, in the axis order in which it was saved.
struct NamedTensor {
  std::string name;
  TensorView view;  ///< Axes of size 1 are put in front of fewer than four; further leading ones are merged.
  std::vector<int64_t> shape;
  std::optional<Role> role;
  std::shared_ptr<const void> keep_alive;
};

/// One call's tensors, with each layout that their shapes allow.
struct SavedCall {
  std::string label;                ///< Empty unless the files hold several calls.
  std::vector<SavedCase> readings;  ///< At least one. Layouts that mean the same are listed once.
  /// Why the shapes rule out the other layout, where that leaves a reading with more heads than rows: such
  /// shapes are more often a mistake.
  std::string objection;
  std::string source = label;  ///< Begins each message about it.
};

/// The files can be read, but lack Q, K or V.
struct IncompleteCall : InputError {
  using InputError::InputError;
};

/// Reads files and folders of any supported format; large tensors stay mapped. Throws InputError, naming the
/// file and the cause, or Inconclusive for a stored option that is not modelled.
std::vector<SavedCall> read_calls(const std::vector<std::filesystem::path>& paths,
                                  const ReadOptions& options);

/// Every tensor in the files, whether or not they make an attention call.
std::vector<NamedTensor> read_tensors(const std::vector<std::filesystem::path>& paths,
                                      const ReadOptions& options);

/// The readable floating-point tensors whose names mean nothing to read_calls.
std::vector<NamedTensor> read_unused_tensors(const std::vector<std::filesystem::path>& paths,
                                             const ReadOptions& options);

}  // namespace attn
