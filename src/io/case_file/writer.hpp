#pragma once

#include <functional>

#include "io/saved_case.hpp"

namespace attn {

/// What goes into one of our own HDF5 case files. read_calls reads it back.
struct CaseContents {
  Problem problem;
  Tensors tensors;  ///< Host views with any strides. An axis of stride 0 is stored once. May all be absent.
  PerRole<Origin> origins;                   ///< How each lay in memory during the call.
  std::map<std::string, TensorView> extras;  ///< Further evidence, such as the output of a good run.
  std::string trial;                         ///< JSON, or empty.
  std::string kernel;
  std::string note;  ///< Why the file was written, and what was left out of it.
  std::map<std::string, std::string> environment;
  bool align_stated = true;  ///< False if nobody said which alignment is meant, so that either will do.
};

/// Writes `folder`/`stem`-N.h5 for the first N from 1 that is free, making the folder if needed. The file
/// appears whole or not at all, and never replaces another. Throws InputError.
std::filesystem::path write_new_case(const std::filesystem::path& folder, const std::string& stem,
                                     const CaseContents& contents);
/// The same for a given path. Throws InputError if it exists.
void write_case(const std::filesystem::path& path, const CaseContents& contents);

}  // namespace attn
