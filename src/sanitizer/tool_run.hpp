#pragma once

// One run of a program under one of compute-sanitizer's tools.

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace attn::sanitizer {

/// Parts of kernels' mangled names.
struct KernelFilter {
  std::vector<std::string> include;  ///< Empty for all.
  std::vector<std::string> exclude;

  bool empty() const { return include.empty() && exclude.empty(); }
  bool admits(const std::string& name) const;
};

struct Options {
  std::string sanitizer;  ///< The path of compute-sanitizer.
  KernelFilter filter;
  double timeout = 1800;
  int64_t max_records = 10000;
  bool leak_check = false;
  bool require_launch = true;
  /// Inside the large blocks of PyTorch's cache, an overrun is a valid access and a reused tensor is
  /// initialised.
  bool cache_off = true;
};

/// Who has described tensors to TMA. The libraries are cuBLAS and cuDNN.
enum class TmaUse { none, in_libraries, own };

struct Outcome {
  enum class End { finished, timed_out, interrupted };
  End end = End::finished;
  std::optional<int> program_exit;  ///< As a shell gives it. Nothing if it did not end by itself.
  std::filesystem::path xml;        ///< Empty if none was written.
  std::string last_words;           ///< The sanitizer's own, for when it wrote no XML.
  std::set<std::string> kernels;    ///< Those launched. Without a filter their names are not looked up.
  bool recorded_graph = false;
  TmaUse tma = TmaUse::none;
};

inline constexpr const char* kNoCache = "PYTORCH_NO_CUDA_MEMORY_CACHING";

/// The program's output goes to stderr. Files are left in `folder`.
Outcome run_tool(const std::string& tool, const std::vector<std::string>& program, const Options& options,
                 const std::filesystem::path& folder);

/// Whether the tool is told of the filter. initcheck is not: it must see every write to know what is written.
inline bool takes_filter(const std::string& tool) { return tool != "initcheck"; }

}  // namespace attn::sanitizer
