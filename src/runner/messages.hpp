#pragma once

// What the supervisor and its workers say to each other.

#include "delays/tools.hpp"
#include "judge/instrument.hpp"

namespace attn {

/// Which kernel, and how to call it.
struct KernelOptions {
  std::string kernel;
  std::string device;  ///< Empty: a GPU if there is one and the kernel runs on it.
  std::string layout;  ///< From here to `lists_launches`: for Python functions.
  std::string axes;
  std::string call;
  std::vector<std::string> args;
  std::map<std::string, std::string> names;  ///< --map
  bool shares_names = false;                 ///< With files, for whose entries some may be meant.
  std::string framework;
  bool scaled = false;          ///< The user asks for fp8, whether or not the function takes factors for it.
  bool latent = false;          ///< Likewise for a V within K, so the function need not take one.
  std::string task;             ///< A benchmark's, which says how its solutions are called.
  bool lists_launches = false;  ///< Each call remarks on the GPU kernels that it launches.
  std::vector<std::string> requirements;
  bool exact = false;
  std::string sanitizer_log;  ///< If set, memory is as a sanitizer needs it, and each call is logged here.
  bool no_delays = false;
  std::optional<delays::Tools> patches_with;  ///< Only for the worker that runs the delayed trials.

  /// Notes what the binding must know of a call that the user asks for.
  void expect(const Problem& problem) {
    scaled = scaled || is_scaled(problem.dtype);
    latent = latent || problem.latent > 0;
  }
};

/// Of the libraries that a kernel runs on, by name.
using Versions = std::map<std::string, std::string>;

struct Loaded {
  Abilities abilities;
  std::string device;
  std::string device_description;
  int64_t free_memory = 0;
  Versions versions;
  std::vector<std::string> axes;  ///< Of a Python function: those in use, and then others that it may take.
  bool lacks_gpu = false;         ///< It runs on the CPU only because no GPU was found.
  std::vector<std::string> imports;  ///< Python's slow modules that it has, beside torch.
};

/// What AttnHostHooks::load says of a kernel, beyond its table.
struct LoadAnswer {
  Versions versions;
  std::vector<std::string> axes;
  std::vector<std::string> requirements;
  uint64_t guessed = 0;
  std::vector<std::string> imports;
};

struct DumpOrder {
  Trial trial;
  DumpRequest request;
};

/// For the three above, Trial, Observation and Dump.
template <class T>
std::string encode(const T& value);
template <class T>
T decode(const std::string& body);

/// The argument of AttnHostHooks::load.
std::string load_request(const KernelOptions& options);
LoadAnswer load_answer(const char* message);
/// One line of KernelOptions::sanitizer_log.
std::string sanitizer_log_line(const Problem& problem, const Tensors& tensors);

}  // namespace attn
